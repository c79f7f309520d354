"""A repeated call skips its Python, and must still do what a first call would."""

import collections
import contextlib
import copy
import gc
import itertools
import sys
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradkernels as gk
import gradkernels.torch as gkt
from gradkernels._core import dispatch, recording, replay, workspace
from gradkernels._core.errors import UnavailableError
from gradkernels.torch._compile import stretches
from tests.support.checks import assert_accurate, assert_all_accurate, same_bits
from tests.torch.compiled import compiled, outcome
from tests.torch.helpers import assert_matches_float64, both_formats, last, step
from tests.torch.layers import LAYERS

pytestmark = pytest.mark.usefixtures("no_rules")


def test_a_first_call_that_passes_one_tensor_twice():
    x, w = torch.randn(2, 4, 4, 3, 3, 3)
    with gkt.enable():
        results = [functional.conv3d(x, weight, padding=1) for weight in (x, w) * 3]
    for result, weight in zip(results, (x, w) * 3, strict=True):
        assert_accurate(result, functional.conv3d(x.double(), weight.double(), padding=1))


def test_values_that_need_another_kernel_than_the_first_calls():
    x, w = torch.randn(2, 32, 12, 12, 12), torch.randn(32, 32, 3, 3, 3)
    with gkt.enable():
        functional.conv3d(x, w), functional.conv3d(x, w)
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
        functional.conv3d(x, w), functional.conv3d(x, w)
        flat.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="not allocated"):
            functional.conv3d(x, w)


@pytest.mark.parametrize("error", [UnavailableError("no compiler"), MemoryError()], ids=repr)
def test_a_call_that_cannot_run_goes_to_pytorch_only_for_now(monkeypatch, error):
    layer = LAYERS["conv3d"]
    tensors = layer.tensors()
    with gkt.enable():
        with monkeypatch.context() as patch:
            patch.setattr(dispatch.Binding, "run", Mock(side_effect=error))
            results = [step(layer.stock, tensors) for _ in range(2)]
        assert (gkt.report().count(), gkt.report().count(ran_on="PyTorch")) == (0, 4)
        step(layer.stock, tensors)
    assert gkt.report().count() == 2
    assert_matches_float64(results[-1], layer, tensors)


def test_a_replay_without_memory_for_its_workspace_goes_to_pytorch(monkeypatch):
    x, w = torch.randn(2, 4, 9, 9), torch.randn(5, 4, 3, 3)
    with gkt.enable():
        for _ in range(3):
            functional.conv2d(x, w)
        workspace.spare.clear()
        monkeypatch.setattr(workspace, "_mapped", Mock(side_effect=MemoryError))
        y = functional.conv2d(x, w)
    assert (gkt.report().count(), gkt.report().count(ran_on="PyTorch")) == (3, 1)
    assert_accurate(y, functional.conv2d(x.double(), w.double()))


@both_formats
@pytest.mark.parametrize("name", LAYERS)
def test_a_replay_on_other_values_gives_the_bits_and_strides_of_a_first_call(name, channels_last):
    layer = LAYERS[name]
    first, second = ([last(it) if channels_last else it for it in layer.tensors()] for _ in "12")
    with gkt.enable():
        expected = step(layer.stock, second)
        counted = gkt.report().count()
        replay.forget_routes()
        for _ in range(2):
            step(layer.stock, first)
        found = step(layer.stock, second)
    assert same_bits(found, expected)
    assert [it.stride() for it in found] == [it.stride() for it in expected]
    assert gkt.report().count() == 4 * counted


def _network(dtype):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.GroupNorm(2, 8)
    more = nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 1), nn.AvgPool2d(2), nn.LayerNorm(4)
    return nn.Sequential(*layers, *more).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_repeated_step_runs_no_python_of_ours_and_tracks_statistics(run_in_python, dtype):
    ours = _network(dtype)
    theirs = copy.deepcopy(ours).double()
    for _ in range(4):
        x = torch.randn(2, 3, 10, 10, dtype=dtype)
        run_in_python.clear()
        with gkt.enable():
            ours(x).square().sum().backward()
            with torch.no_grad():
                ours(x)
        theirs(x.double()), theirs(x.double())
    assert not run_in_python
    for found, wanted in zip(ours.buffers(), theirs.buffers(), strict=True):
        torch.testing.assert_close(found.double(), wanted.double(), rtol=4e-3, atol=4e-4)


def test_strides_along_axes_of_one_element_still_choose_the_layout():
    plain = torch.randn(2, 8, 1, 1)
    both = plain, plain.as_strided(plain.shape, (8, 1, 8, 8))
    wanted = [functional.interpolate(x, (3, 3), mode="bilinear").stride() for x in both]
    with gkt.enable():
        found = [functional.interpolate(x, (3, 3), mode="bilinear").stride() for x in both * 3]
    assert found == wanted * 3
    assert wanted[0] != wanted[1]


def test_a_lazily_negated_tensor_is_not_taken_for_a_plain_one():
    x = torch.randn(2, 3, 8, 8)
    for _ in range(3):
        y = torch.ops.gradkernels.avg_pool2d(x, [2, 2])
    assert torch.equal(torch.ops.gradkernels.avg_pool2d(torch._neg_view(x), [2, 2]), -y)
    for _ in range(3):
        gk.avg_pool2d(x, 2)
    with pytest.raises(gk.InvalidArgumentError, match="negated"):
        gk.avg_pool2d(torch._neg_view(x), 2)


def test_max_pooling_gets_a_history_whenever_it_needs_one():
    x = torch.randn(2, 3, 8, 8)
    with gkt.enable():
        for needs, is_on in [*itertools.product([False, True], repeat=2)] * 3:
            with torch.set_grad_enabled(is_on):
                y = functional.max_pool2d(x.requires_grad_(needs), 2)
            assert y.requires_grad == (needs and is_on)


def test_a_replay_leaks_no_references():
    x, w = torch.randn(2, 4, 9, 9), torch.randn(5, 4, 3, 3)

    def run(count):
        for _ in range(count):
            (
                functional.max_pool2d(functional.conv2d(x, w), 2),
                functional.conv2d(x.double(), w.double()),
            )
        gc.collect()
        return sys.getallocatedblocks(), *map(sys.getrefcount, (x, w, None, True, False))

    with gkt.enable():
        run(5)
        before, after = run(5), run(1000)
    assert max(abs(a - b) for a, b in zip(before, after, strict=True)) < 100


class _Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(6))
        self.norm = nn.GroupNorm(4, 16)

    def forward(self, x):
        for convolution in self.convolutions:
            x = x + convolution(functional.silu(self.norm(x)))
        return x


@pytest.mark.parametrize("largest_shared", [0, 1 << 20], ids=["own arena", "in the workspace"])
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_a_compiled_graph_runs_its_kernels_natively(
    graphs, run_in_python, monkeypatch, trains, largest_shared
):
    monkeypatch.setattr(recording, "_LARGEST_SHARED_ARENA", largest_shared)
    model = _Blocks()
    ours = compiled(model)
    for _ in range(5):
        x = torch.randn(2, 16, 9, 9, requires_grad=trains)
        run_in_python.clear()
        found = outcome(ours, [x], trains)
        assert_all_accurate(found, outcome(copy.deepcopy(model).double(), [x.double()], trains))
    assert not run_in_python


def test_a_stretch_is_one_call_whose_arrays_share_an_arena(graphs, monkeypatch):
    sizes, packed = [], recording._packed
    monkeypatch.setattr(
        recording, "_packed", lambda it: sizes.append((len(it), packed(it)[1])) or packed(it)
    )
    ours, x = compiled(_Blocks()), torch.randn(2, 16, 9, 9)
    with torch.no_grad():
        for _ in range(4):
            ours(x)
    arrays, size = max(sizes)
    assert arrays > 10
    assert size < 4 * x.nbytes


def test_a_backward_pass_frees_large_saved_tensors_as_it_goes(graphs, monkeypatch):
    model, x = _Blocks(), torch.randn(2, 16, 9, 9, requires_grad=True)
    held, find = [], stretches._stretches

    def noting(graph):
        for members in find(graph):
            inputs = {source for it in members for source in it.all_input_nodes} - set(members)
            held.append(sum(it.meta["val"].shape == x.shape for it in inputs))
            yield members

    monkeypatch.setattr(stretches, "_stretches", noting)
    monkeypatch.setattr(stretches, "_MOST_HELD_BYTES", 2 * x.nbytes)
    ours, expected = compiled(model), outcome(copy.deepcopy(model).double(), [x.double()], True)
    for _ in range(5):
        assert_all_accurate(outcome(ours, [x], True), expected)
    assert 2 <= max(held) <= 5


@pytest.mark.parametrize("way", ["enable", "fuse", "compile"])
def test_a_profiler_sees_each_kernel_by_its_operators_name(graphs, way):
    model, x = _Blocks(), torch.randn(2, 16, 9, 9)
    model = {"enable": lambda it: it, "fuse": gkt.fuse, "compile": compiled}[way](model)
    with gkt.enable() if way != "compile" else contextlib.nullcontext(), torch.no_grad():
        for _ in range(3):
            model(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for _ in range(3):
                model(x)
    names = collections.Counter(event.name for event in profile.events())
    convolution = "gradkernels::convolution" if way == "compile" else "aten::convolution"
    norm = "aten::native_group_norm" if way == "enable" else "gradkernels::group_norm_swish"
    assert (names[convolution], names[norm]) == (18, 18)
