"""Each operator, by each way into the library and on each device, against PyTorch in float64.

The GPU is a card if there is one. Otherwise Triton's interpreter stands in. Either way the kernels
win each trial in which they agree with PyTorch.
"""

import contextlib
import itertools
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import gradkernels.torch as gkt
from gradkernels._core import dispatch
from tests.support.checks import assert_all_accurate, same_bits
from tests.torch.card import KIND, scripted
from tests.torch.helpers import (
    assert_matches_float64,
    both_formats,
    in_float64,
    last,
    penalty_step,
    step,
)
from tests.torch.layers import LAYERS, Layer

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")


def enabled(layer):
    gkt.enable()
    return layer.stock


def fused(layer):
    model = gkt.fuse(nn.Sequential(*layer.modules()))
    shapes = {name: it.shape for name, it in model.named_parameters()}

    def call(x, *parameters):
        given = {name: it.view(shapes[name]) for name, it in zip(shapes, parameters, strict=True)}
        return torch.func.functional_call(model, given, x)

    return call


def compiled(layer):
    torch.compiler.reset()
    return torch.compile(layer.stock, backend="gradkernels", fullgraph=True)


WAYS = {"function": lambda layer: layer.ours, "enable": enabled, "fuse": fused, "compile": compiled}


def is_served(name, way, device):
    layer = LAYERS[name]
    if (way == "enable" and layer.is_written_out) or (way == "fuse" and not layer.modules):
        return False
    return device == "cpu" or not name.startswith("conv")


def cells(ways=WAYS, on_gpu=(), interpreted=()):
    """Parametrise the fixture `cell` over a part of the table.

    Of the ways to a GPU that is not there, only the `interpreted` ones are in each run.
    """

    def cell(name, way, device):
        is_slow = device == "gpu" and KIND == "cpu" and way not in interpreted
        marks = [pytest.mark.stress] * is_slow
        return pytest.param((name, way, device), id=f"{name}-{way}-{device}", marks=marks)

    table = *itertools.product(LAYERS, ways, ["cpu"]), *itertools.product(LAYERS, on_gpu, ["gpu"])
    served = [cell(*it) for it in table if is_served(*it)]
    return pytest.mark.parametrize("cell", served, indirect=True)


EAGER = "function", "enable", "fuse"
everywhere = cells(on_gpu=EAGER, interpreted=("enable", "fuse"))


class Cell(NamedTuple):
    layer: Layer
    run: object
    """The layer by the cell's way and on its device. It takes and gives CPU tensors."""
    stock: object
    """The same by PyTorch alone, once the kernels are disabled."""
    way: str


@pytest.fixture
def cell(request, no_rules, tmp_path):
    name, way, device = request.param

    layer = LAYERS[name]

    def placed(function):
        if device == "cpu" or KIND == "cpu":
            return function
        return lambda *tensors: function(*(it.to(KIND) for it in tensors)).cpu()

    with scripted(tmp_path) if device == "gpu" else contextlib.nullcontext():
        yield Cell(layer, placed(WAYS[way](layer)), placed(layer.stock), way)


def ran_on_kernels():
    return gkt.report().count() >= 2 and gkt.report().count(ran_on="PyTorch") == 0


def stock_step(cell, tensors):
    gkt.disable()
    return step(cell.stock, tensors)


def forms(tensors):
    return [(it.shape, it.stride(), it.dtype) for it in tensors]


@everywhere
@both_formats
def test_values_gradients_and_strides(cell, channels_last):
    """The second call has new tensors of the same form, and so is a replay."""
    first, tensors = (cell.layer.tensors(channels_last=channels_last) for _ in range(2))
    step(cell.run, first)
    replayed = step(cell.run, tensors)
    dispatch.forget_plans()
    results = step(cell.run, tensors)
    assert ran_on_kernels()
    assert same_bits(replayed, results)
    assert forms(replayed) == forms(results)
    expected = stock_step(cell, tensors)
    assert_matches_float64(results, cell.layer, tensors)
    if cell.way != "function" or cell.layer.modules:
        assert forms(results[:1]) == forms(expected[:1])
    else:  # It keeps the memory format even where PyTorch's own does not.
        assert results[0].stride() in (expected[0].stride(), last(results[0]).stride())
    if cell.way == "enable" and cell.layer is not LAYERS["rms_norm"]:
        assert forms(results) == forms(expected)
    assert results[0]._is_view() <= expected[0]._is_view()


@cells(["function"])
@both_formats
def test_a_functions_gradients_have_their_inputs_strides(cell, channels_last):
    tensors = cell.layer.tensors(channels_last=channels_last)
    gradients = step(cell.run, tensors)[1:]
    start = (
        cell.layer is LAYERS["layer_norm"] or cell.layer is LAYERS["layer_norm of a permuted input"]
    )
    start = start or cell.layer is LAYERS["instance_norm"]  # These copy x, as PyTorch does.
    assert forms(gradients[start:]) == forms(tensors[start:])


@cells(EAGER)
def test_every_other_channel_of_a_channels_last_tensor(cell):
    x, *rest = cell.layer.tensors()
    tensors = [last(x.detach().repeat_interleave(2, 1))[:, ::2].requires_grad_(), *rest]
    results = step(cell.run, tensors)
    expected = stock_step(cell, tensors)
    assert_matches_float64(results, cell.layer, tensors)
    assert cell.way == "function" or forms(results[:1]) == forms(expected[:1])


@cells(EAGER, on_gpu=("function", "fuse"))  # On a GPU, `enable` refuses what PyTorch does.
def test_bfloat16_even_where_pytorch_has_no_kernel(cell):
    """Under `enable`, PyTorch rounds once more before an activation, which is its own."""
    tensors = cell.layer.tensors(torch.bfloat16)
    results = step(cell.run, tensors)
    assert ran_on_kernels()
    assert {result.dtype for result in results} == {torch.bfloat16}
    if cell.way == "enable" and len(tensors) > 1 and tensors[1].ndim < 3:
        torch.testing.assert_close(results[0], stock_step(cell, tensors)[0], rtol=0.02, atol=0.02)
    else:
        assert_matches_float64(results, cell.layer, tensors)


@cells(EAGER)
def test_autocast_gives_pytorchs_types(cell):
    tensors = [it.detach().float().requires_grad_() for it in cell.layer.tensors(torch.bfloat16)]
    after_convolution = tensors[0].bfloat16(), *tensors[1:]
    with torch.autocast("cpu", torch.bfloat16):
        (y, *gradients), narrow = step(cell.run, tensors), cell.run(*after_convolution)
        gkt.disable()
        assert y.dtype == cell.layer.stock(*tensors).dtype
        if cell.layer is not LAYERS["antialiased"]:  # PyTorch has none in bfloat16.
            assert narrow.dtype == cell.layer.stock(*after_convolution).dtype
    assert {gradient.dtype for gradient in gradients} == {torch.float32}
    assert_matches_float64([y, *(g.to(y.dtype) for g in gradients)], cell.layer, tensors)


@cells(["function", "enable"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(cell, reentrant):
    tensors = cell.layer.tensors()
    expected = torch.autograd.grad(cell.run(*tensors).square().sum(), tensors)
    checkpoint(cell.run, *tensors, use_reentrant=reentrant).square().sum().backward()
    found = [tensor.grad for tensor in tensors]
    if (cell.way, cell.layer) == ("enable", LAYERS["rms_norm"]):  # It is left to PyTorch there.
        assert_all_accurate(found, expected)
    else:
        assert same_bits(found, expected)


@cells(EAGER)
def test_inference_and_deterministic_mode_change_no_bit(cell):
    tensors = cell.layer.tensors()
    expected = step(cell.run, tensors)
    with torch.inference_mode():
        assert same_bits([cell.run(*tensors)], expected[:1])
    torch.use_deterministic_algorithms(True)
    try:
        assert same_bits(step(cell.run, tensors), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@cells(EAGER)
@both_formats
def test_gradient_penalty(cell, channels_last):
    tensors = cell.layer.tensors(channels_last=channels_last)
    results = penalty_step(cell.run, tensors)
    assert_matches_float64(results, cell.layer, tensors, penalty_step)


@cells(EAGER)
def test_any_input_may_be_frozen(cell):
    for mask in list(itertools.product((False, True), repeat=len(cell.layer.shapes)))[1:]:
        tensors = cell.layer.tensors(channels_last=True)
        for tensor, trained in zip(tensors, mask, strict=True):
            tensor.requires_grad_(trained)
        assert_matches_float64(step(cell.run, tensors), cell.layer, tensors)


@cells(["function", "fuse"])
def test_a_result_may_be_changed_in_place(cell):
    tensors = cell.layer.tensors()
    results = step(lambda *it: cell.run(*it).mul_(3), tensors)
    assert_all_accurate(results, step(lambda *it: cell.layer.stock(*it) * 3, in_float64(tensors)))


@cells(["function", "fuse"])
def test_transforms_and_float64_go_to_pytorch(cell):
    x, *parameters = (tensor.detach() for tensor in cell.layer.tensors())

    def transformed(function):
        def of_x(x):
            return function(x, *parameters)

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(of_x(forward_ad.make_dual(x, x.cos()))).tangent
        per_sample = torch.func.vmap(torch.func.grad(lambda x: of_x(x[None]).square().sum()))(x)
        return tangent, per_sample, function(*in_float64([x, *parameters]))

    assert_all_accurate(transformed(cell.run), transformed(cell.layer.stock))
    assert gkt.report().count() == 0
    reasons = {row.reason for row in gkt.report().rows}
    assert cell.way == "fuse" or reasons == {
        "float64",
        "torch.func or forward-mode differentiation",
    }


@cells(["function", "fuse"])
def test_meta_tensors_give_the_shapes(cell):
    tensors = cell.layer.tensors()
    results = step(cell.run, tensors)
    y = cell.run(*(it.detach().to("meta") for it in tensors))
    assert forms([y]) == forms(results[:1])
