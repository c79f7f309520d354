"""PyTorch's own functions on the kernels."""

import asyncio
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import gradkernels.torch as gkt
from gradkernels.torch._devices import cpu as rules
from tests.support.checks import assert_accurate, assert_adjoint, refuses, same_bits
from tests.support.data import to_numpy
from tests.torch.helpers import assert_matches_float64, last, run_python, step
from tests.torch.layers import LAYERS, Layer


def reasons():
    return {row.reason for row in gkt.report().rows}


def described(tensors):
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d"])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("stored_last", [0, 1], ids=["input", "weight"])
def test_mixed_formats_give_pytorchs_strides(no_rules, name, batch, stored_last):
    layer = LAYERS[name]
    tensors = layer.tensors()
    tensors[0] = tensors[0][:batch]
    tensors[stored_last] = last(tensors[stored_last])
    with gkt.enable():
        results = step(layer.stock, tensors)
    assert reasons() == {""}
    assert_matches_float64(results, layer, tensors)
    assert described(results) == described(step(layer.stock, tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("stored_last", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d", "conv2d", "conv_transpose2d"])
def test_fewer_axes_in_any_storage_are_read_in_place(
    no_rules, run_in_python, name, batch, stored_last, dtype
):
    layer = LAYERS[name]
    tensors = layer.tensors(dtype)
    tensors[0] = tensors[0][:batch]
    for index in stored_last:
        tensors[index] = tensors[index].movedim(1, -1).contiguous().movedim(-1, 1)
    with gkt.enable():
        results = step(layer.stock, tensors)
        bindings = [*run_in_python]
        replayed = step(layer.stock, tensors)
    assert reasons() == {""}
    assert bindings == run_in_python
    assert not any(binding.stages for binding in bindings)
    assert_matches_float64(results, layer, tensors)
    assert same_bits(replayed, results)
    assert described(results) == described(replayed) == described(step(layer.stock, tensors))
    assert results[0]._base is None


@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16, None], ids=str)
def test_group_norms_statistics_have_pytorchs_type(parameters):
    x = torch.randn(2, 4, 5, dtype=torch.bfloat16)
    weight = parameters and torch.ones(4, dtype=parameters)
    expected = torch.native_group_norm(x, weight, weight, 2, 4, 5, 2, 1e-5)
    with gkt.enable():
        results = torch.native_group_norm(x, weight, weight, 2, 4, 5, 2, 1e-5)
    assert reasons() == {""}
    assert described(results) == described(expected)


@pytest.mark.parametrize("name", [it for it in LAYERS if "rms" not in it and "channel" not in it])
def test_the_two_passes_may_run_on_different_sides(no_rules, name):
    layer = LAYERS[name]
    tensors = layer.tensors()

    def forward_only(*tensors):
        with gkt.enable():
            return layer.stock(*tensors)

    def backward_only(*tensors):
        y = layer.stock(*tensors)
        gkt.enable()
        return y

    for function in forward_only, backward_only:
        results = step(function, tensors)
        gkt.disable()
        assert gkt.report().count() == 1
        assert_matches_float64(results, layer, tensors)


def test_group_norm_with_only_a_bias(no_rules):
    layer = Layer(lambda f, x, b: f.group_norm(x, 2, None, b), ((2, 4, 5), (4,)))
    x, bias = layer.tensors()
    with gkt.enable():
        y, _, dbias = step(layer.stock, [x, bias])
    explicit = Layer(lambda f, x, b: f.group_norm(x, 2) + b[:, None], layer.shapes)
    assert_matches_float64([y, _, dbias], explicit, [x, bias])


def test_small_calls_that_pytorch_gets_wrong_stay_on_the_kernels():
    frozen = LAYERS["group_norm"].tensors(channels_last=True)
    frozen[0].requires_grad_(False)  # PyTorch's gradient crashes on this.
    x = torch.randn(1, 1, 8, 8, requires_grad=True)
    with gkt.enable():
        results = step(LAYERS["group_norm"].stock, frozen)
        y = functional.interpolate(x, scale_factor=1.1, mode="bicubic")
        dy = torch.randn_like(y)
        (dx,) = torch.autograd.grad(y, x, dy)
    assert_matches_float64(results, LAYERS["group_norm"], frozen)
    assert_adjoint(*map(to_numpy, (x, y, dy, dx)))


def test_the_report_says_why_a_call_went_to_pytorch(monkeypatch):
    x, w = torch.randn(2, 2, 4, 4, 4), torch.randn(2, 2, 3, 3, 3)
    calls = {
        "float64": lambda: functional.conv3d(x.double(), w.double()),
        "one small image": lambda: functional.interpolate(x[:, :, 0], (5, 5), mode="bilinear"),
        "too few rows to gain": lambda: torch.ops.aten.avg_pool2d_backward(
            torch.ones(1, 1, 500), torch.ones(1, 1, 50_000), (1, 100), (), 0, False, True, None
        ),
        "empty": lambda: functional.avg_pool3d(x[:0], 2),
        "output padding beyond the stride": lambda: functional.conv_transpose3d(
            x, w, output_padding=1, dilation=2
        ),
        "this processor has matrix units for the type": lambda: functional.conv3d(
            x.bfloat16(), w.bfloat16()
        ),
    }
    with_matrix_units = SimpleNamespace(current=lambda: SimpleNamespace(features={"amx-bf16"}))
    monkeypatch.setattr(rules, "target", with_matrix_units)
    for reason, call in calls.items():
        with gkt.enable():
            result = call()
        assert reasons() == {reason}
        assert reason in str(gkt.report())
        assert same_bits([result], [call()])


def test_real_sizes_pass_the_rules():
    x = torch.randn(2, 16, 32, 32, 32)
    with gkt.enable():
        y = functional.conv3d(functional.group_norm(x, 4), torch.randn(16, 16, 3, 3, 3), padding=1)
        functional.interpolate(functional.avg_pool3d(y, 2)[0], scale_factor=2, mode="bicubic")
    assert (gkt.report().count(), reasons()) == (4, {""})


X = torch.ones(1, 2, 4, 4, 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda: functional.conv3d(X, torch.ones(2, 3, 1, 1, 1)),
        lambda: functional.conv3d(X, torch.ones(2, 2, 1, 1, 1, dtype=torch.float64)),
        lambda: functional.conv_transpose3d(X, torch.ones(2, 2, 1, 1, 1), torch.ones(1)),
        lambda: functional.avg_pool3d(X, 2, padding=2),
        lambda: functional.avg_pool2d(X[0], 2, divisor_override=0),
    ],
)
def test_bad_arguments_get_pytorchs_own_errors(no_rules, call):
    with pytest.raises(RuntimeError) as stock:
        call()
    with gkt.enable(), pytest.raises(RuntimeError) as ours:
        call()
    assert str(ours.value) == str(stock.value)


def is_enabled():
    before = gkt.report().count()
    functional.avg_pool2d(torch.ones(8, 8, 64, 64), 2)
    return gkt.report().count() > before


def test_enable_nests_and_disable_undoes_every_call():
    with gkt.enable():
        with gkt.enable():
            assert is_enabled()
        assert is_enabled()
    assert not is_enabled()
    gkt.enable(), gkt.enable()
    with gkt.enable():
        pass
    assert is_enabled()
    gkt.disable()
    assert not is_enabled()
    gkt.disable()
    with pytest.raises(KeyError), gkt.enable():
        raise KeyError
    assert not is_enabled()


def test_enable_as_a_decorator():
    @gkt.enable()
    def function(argument):
        """Its docstring."""
        return argument, is_enabled()

    assert not is_enabled()
    assert function(1) == function(argument=1) == (1, True)
    assert not is_enabled()
    assert function.__doc__ == "Its docstring."
    with refuses("function", "async"):
        gkt.enable()(asyncio.sleep)
    assert not is_enabled()


def test_the_report_refuses_a_misspelt_name():
    assert gkt.report().count("convolution") == gkt.report().count("group_norm", "PyTorch") == 0
    with refuses("operator", "'conv'", "convolution_backward"):
        gkt.report().count("conv")
    with refuses("ran_on", "'pytorch'"):
        gkt.report().count(ran_on="pytorch")


def test_disable_restores_the_dispatcher():
    def tables():
        names = "convolution", "avg_pool3d_backward", "native_group_norm", "upsample_bicubic2d"
        return [torch._C._dispatch_dump(f"aten::{name}") for name in names]

    before = tables()
    with warnings.catch_warnings(action="error"), gkt.enable():
        assert all(a != b for a, b in zip(tables(), before, strict=True))
    assert tables() == before


def test_other_threads_get_the_kernels_too():
    x, results = torch.randn(8, 8, 64, 64), []
    thread = threading.Thread(target=lambda: results.append(functional.avg_pool2d(x, 2)))
    with gkt.enable():
        thread.start(), thread.join()
    assert gkt.report().count("avg_pool2d") == 1
    assert_accurate(results[0], functional.avg_pool2d(x.double(), 2))


def test_a_process_starts_and_ends_enabled_without_a_word():
    code = """
import os, torch, gradkernels.torch as gkt
os.dup2(1, 2)
gkt.enable()
print(torch.nn.functional.avg_pool2d(torch.ones(8, 8, 64, 64), 2).mean().item())
"""
    assert run_python("-c", code) == "1.0\n"
