"""The convolutions that `enable()` leaves to PyTorch on the cost model's advice."""

import pytest
import torch
from torch.nn import functional

import gradkernels.torch as gkt
from gradkernels._core.dtypes import DType
from gradkernels._cpu import pairs, target
from gradkernels._ops.convolution.problem import Forward, InputGradient
from gradkernels.torch._devices import cpu as rules
from tests.support.layers import Conv
from tests.torch.helpers import last

MODELLED = "modelled to be faster in PyTorch"

DEPTHWISE = Conv((2, 512, 40, 40), 512, (2, 2), (1, 1), (3,) * 4, (6, 6), groups=512)
GROUPED = Conv((2, 384, 40, 40), 384, (2, 2), (1, 1), (3,) * 4, (6, 6), groups=128)
POINTWISE = Conv((2, 1024, 4, 8, 8), 2048, (1, 1, 1))
WINOGRAD = Conv((2, 128, 16, 16, 16), 128, pads=(1,) * 6)

X86 = {"triple": "x86_64-unknown-linux-gnu", "lanes": 16, "cache_bytes": 1 << 20}
ICE_LAKE, ZEN_4 = frozenset({"avx512f"}), frozenset({"avx512f", "avx512bf16", "sse4a"})


@pytest.mark.parametrize(
    ("features", "dtype", "layer", "kind", "is_last", "expected"),
    [
        (ICE_LAKE, torch.float32, DEPTHWISE, Forward, True, None),
        (ICE_LAKE, torch.float32, GROUPED, Forward, True, MODELLED),
        (ICE_LAKE, torch.float32, GROUPED, Forward, False, None),
        (ICE_LAKE, torch.float32, GROUPED, InputGradient, True, None),
        (ICE_LAKE, torch.float32, POINTWISE, Forward, True, None),
        (ICE_LAKE, torch.float32, WINOGRAD, Forward, True, None),
        (ICE_LAKE, torch.bfloat16, POINTWISE, Forward, True, None),
        (ZEN_4, torch.bfloat16, GROUPED, Forward, True, None),
        (ZEN_4, torch.bfloat16, POINTWISE, InputGradient, True, None),
        (ZEN_4, torch.float16, POINTWISE, Forward, True, None),
    ],
)
def test_the_rule(features, dtype, layer, kind, is_last, expected, monkeypatch):
    monkeypatch.delenv("GRADKERNELS_WINOGRAD", raising=False)
    case = layer.forward() if kind is Forward else layer.input_gradient()
    call = case.describe().problem, torch.empty(0, dtype=dtype), is_last
    with target.use(**X86, features=features):
        assert rules.Cpu().slower_by_model(*call, lambda: True) == expected
        assert rules.Cpu().slower_by_model(*call, lambda: False) is None


def test_a_forward_in_pytorch_has_its_backward_here(monkeypatch):
    monkeypatch.setattr(rules, "MOST_HANDICAP", 0)
    x = last(torch.randn(GROUPED.x)).requires_grad_()
    w = last(torch.randn(GROUPED.filter))

    def step():
        y = functional.conv2d(x, w, None, 1, 3, 6, 128)
        return y, *torch.autograd.grad(y, x, torch.ones_like(y))

    expected = step()
    with gkt.enable():
        torch.testing.assert_close(step(), expected)
        report = gkt.report()
    assert (MODELLED in str(report)) == target.current().is_x86
    assert report.count("convolution_backward") == 1


@pytest.mark.parametrize("inputs", [3, 4])
def test_bfloat16_with_odd_inputs_goes_to_pytorch_where_it_has_dot_instructions(inputs):
    x, w = last(torch.randn(1, inputs, 64, 64).bfloat16()), torch.randn(32, inputs, 3, 3).bfloat16()
    with gkt.enable():
        functional.conv2d(x, w)
        assert (MODELLED in str(gkt.report())) == (inputs == 3 and pairs.pays_for(DType.BFLOAT16))
