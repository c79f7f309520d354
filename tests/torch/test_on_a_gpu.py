"""Where calls on a GPU go, and their types. The tensors have no memory, so this needs no card."""

import contextlib
import re

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import gradkernels as gk
import gradkernels.torch as gkt
from gradkernels._ops.activations import Activation
from gradkernels.torch._devices.cuda import Cuda
from gradkernels.torch._ops.norm.call import KINDS
from gradkernels.torch._ops.spellings import OVERRIDES
from tests.torch.helpers import both_formats, last, run_python
from tests.torch.layers import LAYERS

aten = torch.ops.aten


@pytest.fixture
def x():
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        yield torch.empty(2, 8, 6, 6, dtype=torch.float16, device="cuda")


def runs_kernels(function, x):
    return "gradkernels" in make_fx(lambda x: function(x))(x).code


def test_a_function_runs_the_kernels_and_a_module_that_cannot_have_a_trial_does_not(x, monkeypatch):
    model = gkt.fuse(nn.Sequential(nn.GroupNorm(2, 8, affine=False), nn.SiLU()))
    assert runs_kernels(lambda x: gkt.group_norm_swish(x, 2), x)
    assert runs_kernels(lambda x: gkt.interpolate_bicubic(x, 9), x)
    assert not runs_kernels(lambda x: gkt.interpolate(x, 9), x)
    monkeypatch.setenv("GRADKERNELS_GPU", "1")
    assert not runs_kernels(model, x)
    assert "can have no trial" in str(gkt.report())


def test_a_bad_wish_is_refused_at_once(monkeypatch):
    monkeypatch.setenv("GRADKERNELS_GPU", "yes")
    with pytest.raises(gk.InvalidArgumentError, match="GRADKERNELS_GPU must be 0 or 1"):
        gkt.enable()


@pytest.mark.parametrize(("wish", "is_built"), [("0", True), ("1", False), ("1", True)])
def test_enable_meets_cuda_only_by_the_users_wish(wish, is_built, monkeypatch):
    def overridden():
        dumps = {name: torch._C._dispatch_dump(f"aten::{name}") for name in OVERRIDES}
        return {name for name, it in dumps.items() if re.search("CUDA: .*gradkernels", it)}

    def absent(name, key, find=torch.library.get_kernel):
        return find(name, key if torch.version.cuda else key.replace("CUDA", "CPU"))

    monkeypatch.setenv("GRADKERNELS_GPU", wish)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    monkeypatch.setattr(torch.library, "get_kernel", absent)
    with gkt.enable():
        names = overridden()
    assert not overridden()
    assert bool(names) == (wish == "1" and is_built)
    assert not names or names >= {"batch_norm", "avg_pool3d_backward", "native_group_norm"}
    assert not names & {"convolution", "convolution_backward", "native_batch_norm"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch wants one accelerator at a time")
def test_a_device_with_a_dispatch_key_of_its_own(tmp_path):
    run_python("-m", "tests.torch.pretend_gpu", tmp_path)


@pytest.mark.parametrize("wish", ["0", "1"])
def test_a_function_that_is_being_compiled_needs_the_users_wish(x, wish, monkeypatch):
    monkeypatch.setenv("GRADKERNELS_GPU", wish)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert runs_kernels(lambda x: gkt.avg_pool2d(x, 2), x) == (wish == "1")


@contextlib.contextmanager
def autocast(is_on):
    """PyTorch's own context manager wants a card."""
    torch.set_autocast_enabled("cuda", is_on)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.fixture(autouse=True)
def _copies_without_a_card(monkeypatch):
    """The method would make the tensor's card the current one. The operator does not."""
    monkeypatch.setattr(FakeTensor, "contiguous", lambda it, **how: aten.contiguous(it, **how))


def on_cuda(tensors, dtypes):
    pairs = zip(tensors, dtypes, strict=False)
    return [torch.empty_strided(it.shape, it.stride(), dtype=t, device="cuda") for it, t in pairs]


@pytest.mark.parametrize("name", [it for it in LAYERS if not it.startswith("conv")])
@pytest.mark.parametrize("is_on", [False, True])
def test_a_function_has_pytorchs_type(name, is_on, monkeypatch):
    monkeypatch.setattr(Cuda, "needs_trial", lambda *_: False)
    layer, dtypes = LAYERS[name], [torch.half, *[torch.float if is_on else torch.half] * 2]
    tensors = layer.tensors()
    with FakeTensorMode(), autocast(is_on):
        tensors = on_cuda(tensors, dtypes)
        assert layer.ours(*tensors).dtype == layer.stock(*tensors).dtype
        assert is_on or runs_kernels(lambda x: layer.ours(x, *tensors[1:]), tensors[0])


MODULES = {
    "group_norm": (nn.GroupNorm, 3, 6),
    "instance_norm": (nn.InstanceNorm2d, 6),
    "batch_norm": (nn.BatchNorm2d, 6, 1e-5, 0.1, True, False),
    "layer_norm": (nn.LayerNorm, 6),
    "rms_norm": (nn.RMSNorm, 6),
}


@both_formats
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("is_on", [False, True])
def test_a_fused_norm_has_pytorchs_type_and_strides(kind, is_on, channels_last):
    x, (make, *sizes) = torch.empty(2, 6, 5, 6), MODULES[kind.name]
    x = last(x) if channels_last else x
    with FakeTensorMode(), autocast(is_on), torch.no_grad():
        module = make(*sizes, device="cuda", dtype=None if is_on else torch.half)
        (x,) = on_cuda([x], [torch.half])
        ours, stock = kind.of_module(module, x).run(Activation("relu")), module(x).relu()
    assert (ours.dtype, ours.stride()) == (stock.dtype, stock.stride())


def test_hifloat8_is_converted_without_the_host_reading_a_value():
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(2, 8, 6, 6, dtype=torch.float16, memory_format=torch.channels_last)
        decoded = gk.hifloat8.decode(gk.hifloat8.encode(x))
    assert (decoded.dtype, decoded.stride()) == (torch.float32, x.stride())
