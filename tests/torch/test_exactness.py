"""Programs whose answers stock PyTorch gets exactly, under `enable`."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradkernels.torch as gkt
from tests.support.checks import assert_equal_values, refuses, same_bits
from tests.torch.helpers import both_formats, step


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


SIDES = {1: 1728, 2: 42, 3: 12}
"""For each rank, so that a layer of 32 channels is large enough for Winograd's algorithm."""

every_rank = pytest.mark.parametrize("rank", SIDES)


@both_formats
@every_rank
@pytest.mark.parametrize("kind", ["conv", "conv_transpose"])
@pytest.mark.parametrize("background", [0, 1])
@pytest.mark.parametrize("value", [3, torch.inf])
def test_one_value_under_a_filter_of_ones(value, background, kind, rank, channels_last):
    convolve, w = getattr(functional, f"{kind}{rank}d"), torch.ones(32, 32, *[3] * rank)
    x = torch.full((2, 32, *[SIDES[rank]] * rank), float(background))
    x[0, 5, *[4] * rank] = value
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    y = on_the_kernels(lambda: convolve(x, w, padding=1))
    assert_equal_values(y, convolve(x.double(), w.double(), padding=1))


@every_rank
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_whole_numbers_forward_and_backward(rank, dtype):
    side = SIDES[rank]
    shapes = (2, 32, *[side] * rank), (32, 32, *[3] * rank), (32,)
    tensors = [torch.randint(-1, 2, shape).to(dtype).requires_grad_() for shape in shapes]
    convolve = getattr(functional, f"conv{rank}d")
    results = on_the_kernels(step, convolve, tensors)
    for result, exact in zip(results, step(convolve, [t.double() for t in tensors]), strict=True):
        assert_equal_values(result, exact.to(dtype))


@pytest.mark.parametrize(("rank", "side"), [(1, 4096), (2, 96), (3, 28)])
def test_bias_gradients_on_a_background_of_zeros(rank, side):
    """There a ReLU is at its kink, and rounding noise would open half of them."""
    layer = getattr(nn, f"Conv{rank}d")
    net = nn.Sequential(layer(16, 32, 3), nn.ReLU(), layer(32, 32, 3), nn.ReLU())
    biases = [nn.init.zeros_(layer.bias) for layer in net[::2]]
    offsets = torch.meshgrid([torch.arange(side) - (side - 1) / 2] * rank, indexing="ij")
    x = torch.randn(2, 16, *[side] * rank) * (torch.stack(offsets).norm(dim=0) < 6)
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
    x, w = torch.randn(2, 64, 12, 18, 18), torch.randn(64, 64, 3, 3, 3)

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
