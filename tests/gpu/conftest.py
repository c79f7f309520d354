"""Fixtures for the Triton back end's tests."""

import contextlib

import pytest
import torch

from gradkernels._core import dispatch
from tests.gpu import device
from tests.gpu.interpreter import interpreting
from tests.support.case import Case


@pytest.fixture
def triton_back_end(monkeypatch):
    """Tensors on `device.DEVICE` go to Triton, which keeps all of float32's accuracy."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with contextlib.nullcontext() if device.HAS_GPU else interpreting():
        yield


@pytest.fixture
def cases_on_device(triton_back_end, monkeypatch):
    """Every `Case`, and so every check of the shared suite, runs on the Triton back end."""
    for method in device.STAND_INS:
        monkeypatch.setattr(Case, method.__name__, method)


@pytest.fixture
def retune(monkeypatch):
    """Change a planner's constants, so that small shapes take the paths of large ones."""

    def change(planner, **constants):
        for name, value in constants.items():
            monkeypatch.setattr(planner, name, value)
        dispatch.forget_plans()

    yield change
    dispatch.forget_plans()
