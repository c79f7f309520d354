"""Programs whose answers stock PyTorch gets exactly, under `enable`."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradkernels.torch as gkt
from gradkernels.torch import _internals
from tests.support.checks import assert_equal_values, refuses, same_bits
from tests.torch.helpers import both_formats, last, step


def on_the_kernels(program, *arguments):
    with gkt.enable():
        results = program(*arguments)
    assert gkt.report().count() > 0 == gkt.report().count(ran_on="PyTorch")
    return results


def test_monais_erosion_and_dilation_count_the_right_voxels():
    morphology = pytest.importorskip("monai.transforms.utils_morphological_ops")
    mask = torch.zeros(1, 8, 32, 32, 32)
    mask[..., 9:22, 9:22, 9:22] = 1
    for operation, side in (morphology.erode, 11), (morphology.dilate, 15):
        assert on_the_kernels(operation, mask, 3)[0, 0].sum() == side**3


@both_formats
@pytest.mark.parametrize("convolve", [functional.conv3d, functional.conv_transpose3d])
@pytest.mark.parametrize("background", [0, 1])
@pytest.mark.parametrize("value", [3, torch.inf])
def test_one_value_under_a_filter_of_ones(value, background, convolve, channels_last):
    x, w = torch.full((2, 32, 12, 12, 12), float(background)), torch.ones(32, 32, 3, 3, 3)
    x[0, 5, 4, 4, 4] = value
    x = last(x) if channels_last else x
    y = on_the_kernels(lambda: convolve(x, w, padding=1))
    assert_equal_values(y, convolve(x.double(), w.double(), padding=1))


@pytest.mark.parametrize("rank", [2, 3])
def test_whole_numbers_forward_and_backward(monkeypatch, rank):
    monkeypatch.setattr(_internals, "onednn_takes", lambda dtype: dtype == torch.float32)
    dtype, side = (torch.float32, 12) if rank == 3 else (torch.float16, 24)
    shapes = (2, 32, *[side] * rank), (32, 32, *[3] * rank), (32,)
    tensors = [torch.randint(-1, 2, shape).to(dtype).requires_grad_() for shape in shapes]
    convolve = getattr(functional, f"conv{rank}d")
    results = on_the_kernels(step, convolve, tensors)
    for result, exact in zip(results, step(convolve, [t.double() for t in tensors]), strict=True):
        assert_equal_values(result, exact.to(dtype))


def test_bias_gradients_on_a_background_of_zeros():
    """There a ReLU is at its kink, and rounding noise would open half of them."""
    net = nn.Sequential(nn.Conv3d(16, 32, 3), nn.ReLU(), nn.Conv3d(32, 32, 3), nn.ReLU())
    biases = [nn.init.zeros_(layer.bias) for layer in net[::2]]
    distances = (torch.cartesian_prod(*[torch.arange(28.0)] * 3) - 13.5).norm(dim=1)
    x = torch.randn(2, 16, 28, 28, 28) * (distances < 6).reshape(28, 28, 28)
    results = on_the_kernels(lambda: torch.autograd.grad(net(x).sum(), biases))
    expected = torch.autograd.grad(net.double()(x.double()).sum(), biases)
    for result, wanted in zip(results, expected, strict=True):
        assert (result - wanted).norm() < 1e-3 * wanted.norm()


@pytest.mark.parametrize("kernel", [3, 5, 7])
def test_pooling_a_mask_gives_exactly_one_inside_it(no_rules, kernel):
    mask = (torch.rand(2, 4, 16, 16, 16) < 0.995).float()
    y = on_the_kernels(functional.avg_pool3d, mask, kernel, 1)
    assert (y == 1).any()
    assert same_bits([y], [functional.avg_pool3d(mask, kernel, 1)])


def test_winograd_false_holds_for_its_block(monkeypatch):
    x, w = torch.randn(2, 32, 12, 12, 12), torch.randn(32, 32, 3, 3, 3)

    def is_causal():
        y, frames = functional.conv3d(x, w), torch.arange(12).reshape(-1, 1, 1)
        changed = {n: functional.conv3d(x * (1 + 999 * (frames >= n)), w) for n in range(3, 7)}
        return all(torch.equal(y[:, :, : n - 2], z[:, :, : n - 2]) for n, z in changed.items())

    with gkt.enable():
        assert not is_causal()
        with gkt.enable(winograd=False), gkt.enable():
            assert is_causal()
        assert not is_causal()
        first, second = gkt.enable(winograd=False), gkt.enable(winograd=False)
        first.__exit__()  # As two threads may.
        assert is_causal()
        second.__exit__()
        assert not is_causal()
    monkeypatch.setenv("GRADKERNELS_WINOGRAD", "0")
    with gkt.enable():
        assert is_causal()
    with gkt.enable(winograd=True):
        assert not is_causal()
    with refuses("winograd", "True or False"):
        gkt.enable(winograd="no")


@pytest.mark.parametrize("antialias", [False, True])
def test_resizing_to_the_same_size_copies(no_rules, antialias):
    x = torch.randn(1, 2, 9, 9)
    x[0, 1, 4, 4] = torch.inf
    resize = functools.partial(functional.interpolate, mode="bicubic", antialias=antialias)
    y = on_the_kernels(resize, x.requires_grad_(), 9)
    assert same_bits([y, *on_the_kernels(torch.autograd.grad, y, x, x)], [x, x])
