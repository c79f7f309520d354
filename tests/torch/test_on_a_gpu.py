"""Where calls on a GPU go, and their types. The tensors have no memory, so this needs no card."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import gradkernels as gk
import gradkernels.torch as gkt


@pytest.fixture
def x():
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        yield torch.empty(2, 8, 6, 6, dtype=torch.float16, device="cuda")


def runs_kernels(function, x):
    return "gradkernels" in make_fx(lambda x: function(x))(x).code


def test_a_module_needs_the_users_wish_and_a_function_does_not(x, monkeypatch):
    model = gkt.fuse(nn.Sequential(nn.GroupNorm(2, 8, affine=False), nn.SiLU()))
    assert not runs_kernels(model, x)
    assert "GRADKERNELS_GPU=1" in str(gkt.report())
    assert runs_kernels(lambda x: gkt.group_norm_swish(x, 2), x)
    monkeypatch.setenv("GRADKERNELS_GPU", "1")
    assert runs_kernels(model, x)
    monkeypatch.setenv("GRADKERNELS_GPU", "yes")
    with pytest.raises(gk.InvalidArgumentError, match="GRADKERNELS_GPU must be 0 or 1"):
        model(x)


@pytest.mark.parametrize("wish", ["0", "1"])
def test_so_does_a_function_that_is_being_compiled(x, wish, monkeypatch):
    monkeypatch.setenv("GRADKERNELS_GPU", wish)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert runs_kernels(lambda x: gkt.avg_pool2d(x, 2), x) == (wish == "1")


def test_autocast_gives_float32_where_pytorchs_does(x):
    def types(f):
        results = f.group_norm(x, 2), f.interpolate(x, 9, mode="bicubic"), f.avg_pool2d(x, 2)
        return [y.dtype for y in results]

    torch.set_autocast_enabled("cuda", True)  # The context manager wants a card.
    try:
        assert types(gkt) == types(nn.functional) == [torch.float32, torch.float32, torch.float16]
        assert (
            gkt.group_norm_swish(x, 2).dtype == gkt.interpolate_bicubic(x, 9).dtype == torch.float32
        )
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert gkt.group_norm(x, 2).dtype == gkt.interpolate_bicubic(x, 9).dtype == torch.float16


def test_hifloat8_is_converted_without_the_host_reading_a_value():
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(2, 8, 6, 6, dtype=torch.float16, memory_format=torch.channels_last)
        decoded = gk.hifloat8.decode(gk.hifloat8.encode(x))
    assert (decoded.dtype, decoded.stride()) == (torch.float32, x.stride())
