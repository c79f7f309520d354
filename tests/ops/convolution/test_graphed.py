"""The calls that only graphs make, and kept filters, against PyTorch's steps in float64."""

import random

import pytest
import torch
from torch.nn import functional

from gradkernels._core import filter_cache, replay
from gradkernels._core.errors import InvalidArgumentError
from gradkernels._ops.activations import Activation, activation_of
from gradkernels._ops.convolution import calls, graphed
from gradkernels._ops.convolution.cpu import choice, plans
from tests.support.checks import assert_accurate
from tests.torch.helpers import last


def every_result(call):
    """That of each implementation that takes the call."""
    results = []
    for call.implementation in choice.IMPLEMENTATIONS:
        try:
            results.append(call.run())
        except InvalidArgumentError as error:
            if "declines" not in str(error):
                raise
    assert results
    return results


@pytest.mark.parametrize("seed", range(24))
def test_joined_parts_with_a_scale_and_a_shift(seed):
    draw, rank = random.Random(seed), 2 + seed % 2
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if seed % 6 == 5 else torch.float32
    groups, inputs, outputs = draw.choice([(1, 21, 19), (1, 40, 32), (3, 4, 2), (18, 1, 1)])
    stride, taps = draw.choice([(1, 3), (1, 3), (2, 3), (1, 1)])
    x = torch.randn(2, groups * inputs, *[draw.randint(5, 11) for _ in range(rank)]).to(dtype)
    w = torch.randn(groups * outputs, inputs, *[taps] * rank).to(dtype)
    axis = 1 if seed % 4 < 2 else draw.randrange(2, x.ndim)
    parts = x.tensor_split([draw.randrange(1, x.shape[axis])], axis)
    parts = [draw.choice([last, torch.Tensor.contiguous])(part) for part in parts]
    window = (1, 1, *[stride] * rank), (1,) * 2 * rank, (1,) * x.ndim
    given = calls.attributes(rank, *window, groups, f"NC{'DHW'[-rank:]}", None)

    wide = w.double().requires_grad_()
    bias, scale, shift = vectors = torch.randn(3, groups * outputs)
    y = getattr(functional, f"conv{rank}d")(x.double(), wide, bias.double(), stride, 1, 1, groups)
    residual, dy = (torch.randn(y.shape).to(dtype) for _ in range(2))
    _, factor, addend = vectors.view(3, -1, *[1] * rank)
    expected = functional.silu(y * factor + addend + residual).detach()
    swish = activation_of("swish")
    call = graphed.forward(parts, axis, w, given, swish, bias, residual, scale, shift)
    for result in every_result(call):
        assert_accurate(result, expected)
    (expected,) = torch.autograd.grad(y, wide, dy.double())
    for result in every_result(graphed.filter_gradient(parts, axis, tuple(w.shape), dy, given)):
        assert_accurate(result, expected)


def test_whole_numbers_in_both_parts_give_an_exact_filter_gradient():
    x, dy = (torch.randint(-3, 4, (1, 32, 12, 16, 16)).float() for _ in range(2))
    given = calls.attributes(3, (1,) * 5, (1,) * 6, (1,) * 5, 1, "NCDHW", None)
    dw = graphed.filter_gradient(list(x.chunk(2, 1)), 1, (32, 32, 3, 3, 3), dy, given).run()
    assert torch.equal(dw, torch.nn.grad.conv3d_weight(x, dw.shape, dy, padding=1))


@pytest.mark.parametrize("implementation", ["winograd", "direct"])
def test_a_kept_filter_is_used_again_and_never_stale(implementation, monkeypatch):
    monkeypatch.setattr(plans, "_KEPT_SHARE", 0)
    own = filter_cache.FilterCache()
    x, w = torch.randn(1, 17, 33, 39), torch.randn(19, 17, 3, 3)
    given = calls.attributes(2, (1,) * 4, (0,) * 4, (1,) * 4, 1, "NCHW", None)

    def convolve(recorder, x, w):
        call = graphed.forward([x], 1, w, given, Activation())
        call.implementation, recorder.keep = implementation, own.item
        return recorder.run_as_it_is(call)

    replayed = replay.replayer(convolve)
    for _ in range(4):
        w.numpy()[-1, -1, -1, -1] += 1
        assert_accurate(first := replayed(x, w), functional.conv2d(x.double(), w.double()))
        assert torch.equal(replayed(x, w), first)
    (item,) = own._items.values()
    item[: -w.nbytes] = 0  # All but the copy that tells whether the filter has changed.
    assert not replayed(x, w).any()


def test_a_full_cache_keeps_what_it_has_while_that_is_in_use():
    own, half = filter_cache.FilterCache(), filter_cache._MOST_BYTES // 2
    first = own.item("first", half + 1)
    assert (own.item("second", half), own.item("first", half + 1) is first) == (None, True)
    del first
    assert len(own.item("second", half)) == half
