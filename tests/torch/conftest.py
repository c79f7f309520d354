"""Fixtures for the PyTorch front end."""

import functools

import pytest
import torch

import gradkernels.torch as gkt
from gradkernels._core import dispatch
from gradkernels.torch import _functional, _report, _rules


@pytest.fixture(autouse=True)
def _clean_state():
    torch.manual_seed(0)
    _report.clear()
    dispatch.prepared.clear()  # Tests change the rules.
    yield
    gkt.disable()


@pytest.fixture
def no_rules(monkeypatch):
    """Under `enable`, the kernels take every call that they can, however small."""
    monkeypatch.setattr(_rules, "convolution", lambda *_: None)
    monkeypatch.setattr(_rules, "modelled", lambda *_: None)
    monkeypatch.setattr(_rules, "memory_bound", lambda *_: None)
    monkeypatch.setattr(_rules, "max_pooling", lambda *_: None)
    monkeypatch.setattr(_rules, "long_axes", lambda *_: None)


@pytest.fixture
def graphs(no_rules, monkeypatch):
    """See `noted_graphs`."""
    from tests.torch.compiled import noted_graphs

    return noted_graphs(monkeypatch)


@pytest.fixture
def calls(no_rules, monkeypatch):
    """The activation of each call that a fused model makes to the library's functions."""
    made = []

    def spy(function, *arguments, **options):
        made.append(options["activation"])
        return function(*arguments, **options)

    for kind in "group", "instance", "batch", "rms", "channel_rms":
        function = getattr(_functional, f"{kind}_norm")
        monkeypatch.setattr(_functional, f"{kind}_norm", functools.partial(spy, function))
    return made
