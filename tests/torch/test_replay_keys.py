"""What PyTorch's settings, modes and tracer do to a call that would otherwise be replayed."""

import contextlib
import gc
import sys
import warnings
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import gradkernels as gk
import gradkernels.torch as gkt
from gradkernels._core import dispatch
from gradkernels.torch import _pool
from gradkernels.torch._compile import stretches
from tests.support.examples import THREADED, every_operator
from tests.torch.compiled import check, compiled, leaves
from tests.torch.helpers import last

pytestmark = pytest.mark.usefixtures("no_rules", "run_in_python")


def test_a_shape_in_a_tensor_is_read_again():
    dy = torch.randn(2, 3, 4, 4)
    for side in (8, 9) * 3:
        shape = torch.tensor([2, 3, side, side])
        assert torch.ops.gradkernels.avg_pool2d_grad(dy, shape, [2, 2]).shape[-1] == side


def test_a_convolutions_layout_follows_the_libraries_that_pytorch_may_use():
    x, w = last(torch.randn(16, 4, 8, 8)), torch.randn(4, 4, 3, 3)
    for has_onednn, has_nnpack in (True, True), (False, True), (False, False):
        onednn = torch.backends.mkldnn.flags(has_onednn, allow_tf32=None)
        with onednn, torch.backends.nnpack.flags(has_nnpack):
            wanted = functional.conv2d(x, w).stride()
            with gkt.enable():
                assert {functional.conv2d(x, w).stride() for _ in range(3)} == {wanted}


def test_results_follow_inference_mode_and_not_the_default_device():
    x = torch.randn(1, 2, 4, 4)
    with gkt.enable():
        for infers in (True, True, False) * 2:
            with torch.inference_mode(infers), torch.device("meta"):
                for y in functional.avg_pool2d(x, 2), gk.avg_pool2d(x, 2):
                    assert (y.is_inference(), y.is_cpu) == (infers, True)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_mode_whose_results_have_no_memory_is_refused():
    x = torch.randn(1, 2, 4, 4)
    for _ in range(3):
        with pytest.raises(RuntimeError), FakeTensorMode(allow_non_fake_inputs=True):
            gk.avg_pool2d(x, 2)
        gk.avg_pool2d(x, 2)


def test_ctrl_c_within_a_mode_that_the_key_asks_is_not_lost():
    class Interrupting(torch.overrides.TorchFunctionMode):
        is_armed = True

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if self.is_armed:
                self.is_armed = False
                raise KeyboardInterrupt
            return function(*args, **kwargs or {})

    x = torch.randn(1, 2, 4, 4)
    with pytest.raises(KeyboardInterrupt), Interrupting():
        gk.avg_pool2d(x, 2)


def test_an_operator_in_a_compiled_function_only_breaks_the_graph():
    def function(x):
        return gk.avg_pool2d(x.sin(), 2).cos()

    torch.compiler.reset()
    graphs = []
    ours = torch.compile(function, backend=lambda it, _: graphs.append(it) or it, dynamic=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for side in 12, 12, 14, 14:
            assert torch.equal(ours(x := torch.randn(2, 3, side, side)), function(x))
    assert len(graphs) == 2


def test_a_fallback_that_does_not_fit_leaves_a_replayed_call_to_pytorch(monkeypatch):
    def refuse(_):
        raise gk.InvalidArgumentError("the workspace must fit in memory")

    x, w = torch.randn(2, 32, 12, 12, 12), torch.randn(32, 32, 3, 3, 3)
    wanted = functional.conv3d(x.round(), w.round())
    with gkt.enable():
        functional.conv3d(x, w), functional.conv3d(x, w)
        monkeypatch.setattr(dispatch.Binding, "fallback", property(refuse))
        assert torch.equal(functional.conv3d(x.round(), w.round()), wanted)
    assert gkt.report().count(ran_on="PyTorch") == 1


@pytest.mark.parametrize("most", [1, 2])
def test_a_full_stretch_leaves_no_kernel_outside_the_next(graphs, monkeypatch, most):
    left, join = [], stretches.join

    def joining(graph):
        join(graph)
        left.extend(it for it in graph.nodes if isinstance(it.target, stretches.Bound))

    monkeypatch.setattr(stretches, "_MOST_NODES", most)
    monkeypatch.setattr(stretches, "join", joining)
    check(functional.conv2d, *leaves((2, 4, 9, 9), (5, 4, 3, 3), (5,)), trains=True)
    assert not left


def test_a_compiled_model_leaves_no_memory_behind():
    torch.compiler.reset()
    model = nn.Sequential(*[nn.Conv2d(80, 80, 3) for _ in range(2)])
    ours = compiled(model)
    with torch.no_grad():
        for _ in range(4):
            ours(torch.randn(1, 80, 7, 7))
    filters = [it for pool in _pool.Pools.shared()._spare for it in pool.filters._items.values()]
    assert filters
    held = list(map(weakref.ref, [model[0].weight, *filters]))
    del model, ours, filters
    torch.compiler.reset()
    gc.collect()
    assert all(it() is None for it in held)


@every_operator
def test_every_operator_is_replayed(operator, run_in_python):
    case = THREADED[operator]()
    case.run(), case.run()
    run_in_python.clear()
    case.run()
    assert not run_in_python


def test_a_call_on_a_device_is_never_replayed(run_in_python, monkeypatch):
    bind, x = dispatch.bind, torch.randn(1, 2, 4, 4)
    monkeypatch.setattr(dispatch, "bind", lambda *given: replace(bind(*given), gpu="cpu"))
    for _ in range(4):
        torch.ops.gradkernels.avg_pool2d(x, [2, 2])
    assert len(run_in_python) == 4


def test_calls_that_fail_or_have_no_key_leak_no_references():
    x = torch.randn(1, 2, 4, 4)
    dy, indices = gk.max_pool(x, 2, return_indices=True)
    wrong, sparse = indices + 99, x.to_sparse()

    def run(count):
        for _ in range(count):
            gk.max_pool_grad(dy, indices, x.shape, 2), gk.avg_pool2d(x, np.int64(2))
            with contextlib.suppress(IndexError):
                gk.max_pool_grad(dy, wrong, x.shape, 2)
            with contextlib.suppress(gk.InvalidArgumentError):
                gk.avg_pool2d(sparse, kernel_size=2)
        gc.collect()
        return sys.getallocatedblocks(), *map(sys.getrefcount, (x, dy, wrong, sparse, None, True))

    run(5)
    before, after = run(5), run(500)
    assert max(abs(a - b) for a, b in zip(before, after, strict=True)) < 100
