"""A repeated call under `enable` skips its Python, and must still do what a first call would."""

from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional

import gradkernels.torch as gkt
from gradkernels._core import dispatch
from gradkernels._core.errors import UnavailableError
from tests.support.checks import assert_accurate
from tests.torch.helpers import assert_matches_float64, step
from tests.torch.layers import LAYERS

pytestmark = pytest.mark.usefixtures("no_rules")


def test_a_first_call_that_passes_one_tensor_twice():
    x, w = torch.randn(2, 4, 4, 3, 3, 3)
    with gkt.enable():
        results = [functional.conv3d(x, weight, padding=1) for weight in (x, w, x)]
    for result, weight in zip(results, (x, w, x), strict=True):
        assert_accurate(result, functional.conv3d(x.double(), weight.double(), padding=1))


def test_values_that_need_another_kernel_than_the_first_calls():
    x, w = torch.randn(2, 32, 12, 12, 12), torch.randn(32, 32, 3, 3, 3)
    with gkt.enable():
        functional.conv3d(x, w)
        y = functional.conv3d(x.round(), w.round())
    assert torch.equal(y, functional.conv3d(x.round(), w.round()))


def test_an_input_that_starts_anywhere_in_its_storage():
    layer, flat = LAYERS["avg_pool2d"], torch.randn(500)
    with gkt.enable():
        for start in range(4):
            x = flat[start : start + 432].view(2, 3, 8, 9)
            assert_accurate(layer.stock(x), layer.stock(x.double()))


def test_a_view_of_freed_storage_gets_pytorchs_error():
    x, flat = torch.randn(2, 4, 5, 5, 5), torch.randn(64 + 432)
    w = flat[64:].view(4, 4, 3, 3, 3)
    with gkt.enable():
        functional.conv3d(x, w)
        flat.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="not allocated"):
            functional.conv3d(x, w)


@pytest.mark.parametrize("error", [UnavailableError("no compiler"), MemoryError()], ids=repr)
def test_a_replay_that_cannot_run_goes_to_pytorch(monkeypatch, error):
    layer = LAYERS["conv3d"]
    tensors = layer.tensors()
    with gkt.enable():
        step(layer.stock, tensors)
        monkeypatch.setattr(dispatch.Binding, "run", Mock(side_effect=error))
        results = step(layer.stock, tensors)
    assert gkt.report().count(ran_on="PyTorch") == 2
    assert_matches_float64(results, layer, tensors)
