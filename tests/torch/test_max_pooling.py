"""Max pooling through the functions and through `enable`."""

import contextlib
import functools
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import gradkernels.torch as gkt
from tests.support.checks import assert_all_accurate, refuses
from tests.torch.helpers import both_formats, cotangent, in_float64, last, penalty_step, step
from tests.torch.test_opinfo import of_tensors, opinfo

aten = torch.ops.aten
every_rank = pytest.mark.parametrize("rank", [1, 2, 3])
every_route = pytest.mark.parametrize("route", ["function", "enable"])


def stock(rank):
    return getattr(functional, f"max_pool{rank}d")


def ours(rank, route):
    return getattr(gkt, f"max_pool{rank}d") if route == "function" else stock(rank)


def switched(route):
    return gkt.enable() if route == "enable" else contextlib.nullcontext()


def maxima_of(pool):
    def maxima(*tensors):
        results = pool(*tensors)
        return results[0] if isinstance(results, tuple) else results

    return maxima


def described(tensors):
    return [
        (t.dtype, t.shape, [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1])
        for t in tensors
    ]


@pytest.mark.parametrize("every", [37, pytest.param(1, marks=pytest.mark.stress)])
@every_route
@every_rank
def test_samples(no_rules, rank, route, every):
    """PyTorch has 1,440 of them, which differ little."""
    info = opinfo(f"max_pool{rank}d")
    for sample in list(info.sample_inputs("cpu", torch.float32, requires_grad=True))[::every]:
        theirs, tensors = of_tensors(info.op, sample)
        pool = of_tensors(ours(rank, route), sample)[0]
        runs = step, penalty_step
        expected = [run(maxima_of(theirs), in_float64(tensors)) for run in runs]
        pooled = theirs(*tensors)
        with switched(route):
            torch.testing.assert_close(pool(*tensors), pooled, rtol=0, atol=0)
            for run, wanted in zip(runs, expected, strict=True):
                assert_all_accurate(run(maxima_of(pool), tensors), wanted, context=sample.summary())
        assert gkt.report().count() > gkt.report().count(ran_on="PyTorch") == 0


STORAGE = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "unbatched": lambda x: x[0],
    "unbatched, channels last": lambda x: x[0].movedim(0, -1).contiguous().movedim(-1, 0),
    "cropped, channels last": lambda x: last(x)[..., 1:],
    "transposed": lambda x: x.transpose(-1, -2).contiguous().transpose(-1, -2),
}


@pytest.mark.parametrize("kind", STORAGE)
@every_rank
def test_enable_gives_pytorchs_bits_types_and_strides(no_rules, rank, kind):
    x = STORAGE[kind](torch.randn(2, 19, *(4, 5, 37)[-rank:])).requires_grad_()

    def results():
        y, indices = stock(rank)(x, 3, 2, 1, return_indices=True)
        with torch.no_grad():
            plain = stock(rank)(x, 3, 2, 1)
        return y, indices, plain, *torch.autograd.grad(y, x, cotangent(y))

    expected = results()
    with gkt.enable():
        for found in results(), results():  # The second is a replay.
            assert described(found) == described(expected)
            assert all(map(torch.equal, found, expected))
    assert gkt.report().count() == 6


@both_formats
def test_either_pass_may_run_on_either_side(no_rules, channels_last):
    x = torch.randn(2, 19, 5, 37)
    x = (last(x) if channels_last else x).requires_grad_()
    y = functional.max_pool2d(x, 3, 2, 1)
    (expected,) = torch.autograd.grad(y, x, cotangent(y), retain_graph=True)
    with gkt.enable():
        assert torch.autograd.grad(y, x, cotangent(y))[0].equal(expected)
        y = functional.max_pool2d(x, 3, 2, 1)
    assert torch.autograd.grad(y, x, cotangent(y))[0].equal(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@every_route
@pytest.mark.parametrize("rank", [2, 3])
def test_windows_of_minus_infinity_in_a_small_channels_last_call(rank, route, dtype):
    x = torch.full((1, 19, *[4] * rank), -math.inf, dtype=dtype)
    x.flatten(2)[..., -1] = math.nan
    expected = torch.zeros_like(x)
    expected[(..., *[slice(None, None, 2)] * rank)] = 1
    expected[(..., *[2] * rank)], expected[(..., *[3] * rank)] = 0, 1
    x = last(x).requires_grad_()
    with switched(route):
        y = ours(rank, route)(x, 2)
        y.backward(torch.ones_like(y))
    assert x.grad.equal(expected)
    assert y.flatten(2)[..., -1].isnan().all()
    assert y.flatten(2)[..., :-1].isneginf().all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@every_rank
def test_inference_writes_no_indices(no_rules, rank, mode):
    x = torch.randn(2, 19, *(4, 5, 37)[-rank:], requires_grad=True)
    expected = stock(rank)(x, 3, 2, 1)
    with gkt.enable(), mode():
        assert stock(rank)(x, 3, 2, 1).equal(expected)
    assert gkt.report().count() == gkt.report().count(f"max_pool{rank}d") == 1


def test_modes_transforms_and_other_tensors_see_what_they_did_before(no_rules):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.last = operator
            return operator(*args, **kwargs or {})

    x, pool = torch.randn(2, 19, 5, 37), functools.partial(functional.max_pool2d, kernel_size=2)

    def outcomes():
        with Log() as log:
            pool(x)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(pool(forward_ad.make_dual(x, x + 1))).tangent
        quantised = pool(torch.quantize_per_tensor(x, 0.1, 128, torch.quint8)).dequantize()
        gradient = torch.func.grad(lambda x: pool(x).sum())(x)
        others = torch.vmap(pool)(x), pool(x.double()), pool(x.long()), pool(torch._neg_view(x))
        return log.last, [t.tolist() for t in (tangent, quantised, gradient, *others)]

    expected = outcomes()
    with gkt.enable():
        assert outcomes() == expected
    assert outcomes() == expected


@pytest.mark.parametrize("return_indices", [False, True])
@every_route
@every_rank
def test_autocast_gives_pytorchs_types(no_rules, rank, route, return_indices):
    x = torch.randn(2, 19, *(4, 5, 37)[-rank:]).bfloat16()
    with torch.autocast("cpu"):
        expected = stock(rank)(x, 3, 2, 1, return_indices=return_indices)
        with switched(route):
            found = ours(rank, route)(x, 3, 2, 1, return_indices=return_indices)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_callers_indices_under_enable(no_rules):
    x, dy = torch.zeros(2, 19, 5, 37), torch.randn(2, 19, 2, 18)
    backward = functools.partial(aten.max_pool2d_with_indices_backward, dy, x, 2, 2, 0, 1, False)
    indices = torch.randint(-1, 5 * 37, dy.shape)
    expected = backward(indices)
    with gkt.enable():
        assert backward(indices).equal(expected)
        with pytest.raises(IndexError, match="indices must be in"):
            backward(indices + 2**40)


def test_the_functions_save_only_indices_and_those_unpool():
    x, saved = torch.randn(2, 19, 4, 36, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = gkt.max_pool2d(x, 2)
    assert [tensor.dtype for tensor in saved] == [torch.int64]
    assert functional.max_unpool2d(y, saved[0], 2).equal(
        x * (x == functional.interpolate(y, (4, 36)))
    )


def test_the_functions_errors_and_hand_overs():
    x = torch.randn(2, 19, 5, 37)
    with refuses("input", "NCL"):
        gkt.max_pool1d(x, 2)
    with refuses("padding", "half of kernel_size"):
        gkt.max_pool2d(x, 3, padding=2, dilation=2)
    for other in x.double(), x.long():
        assert gkt.max_pool2d(other, 2).equal(functional.max_pool2d(other, 2))
    assert gkt.report().count("max_pool", "PyTorch") == 2


@pytest.mark.stress
@every_route
def test_compiles_and_exports(no_rules, route):
    class Pool(torch.nn.Module):
        def forward(self, x):
            return ours(2, route)(x, 3, 2, 1)

    x = torch.randn(2, 19, 5, 37, requires_grad=True)
    expected = step(lambda x: functional.max_pool2d(x, 3, 2, 1), [x])
    with switched(route):
        compiled = torch.compile(Pool(), fullgraph=True, backend="aot_eager", dynamic=True)
        assert_all_accurate(step(compiled, [x]), expected)
        exported = torch.export.export(Pool(), (x,)).run_decompositions().module()
        assert_all_accurate(step(exported, [x]), expected)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert compiled(x).equal(expected[0])
