"""Fixtures for the PyTorch front end."""

import pytest
import torch

import gradkernels.torch as gkt
from gradkernels._core import replay
from gradkernels.torch import _report
from gradkernels.torch._devices.base import Device
from gradkernels.torch._devices.cpu import Cpu
from gradkernels.torch._fuse import chain
from gradkernels.torch._ops.norm.direct import Direct


@pytest.fixture(autouse=True)
def _clean_state():
    torch.manual_seed(0)
    _report.clear()
    replay.forget_routes()  # Tests change the rules.
    yield
    gkt.disable()


@pytest.fixture
def no_rules(monkeypatch):
    """Under `enable`, the kernels take every call that they can, however small."""
    for rule in [it for it in vars(Cpu) if it.startswith(("few_", "slower_", "lone_"))]:
        monkeypatch.setattr(Cpu, rule, getattr(Device, rule))


@pytest.fixture
def graphs(no_rules, monkeypatch):
    """See `noted_graphs`."""
    from tests.torch.compiled import noted_graphs

    return noted_graphs(monkeypatch)


@pytest.fixture
def calls(no_rules, monkeypatch):
    """The activation of each norm that a fused model runs on the kernels; None for none."""
    made, by_kernel, directly = [], chain._by_kernel, Direct.run

    def spy(layer, activation, input, *further):
        result = by_kernel(layer, activation, input, *further)
        if result is not None and not further:
            made.append(None if activation.is_identity else activation.name)
        return result

    def spy_on_direct(self, layer, activation, input, residual):
        result = directly(self, layer, activation, input, residual)
        if result is not None:
            name = None if activation.is_identity else activation.name
            made.append(name if residual is None else f"residual and {name}")
        return result

    monkeypatch.setattr(chain, "_by_kernel", spy)
    monkeypatch.setattr(Direct, "run", spy_on_direct)
    return made
