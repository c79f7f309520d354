"""Running a layer forward and backward, and comparing that with float64."""

import subprocess
import sys

import pytest
import torch

from tests.support.checks import assert_all_accurate

both_formats = pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])


def last(tensor):
    """Channels-last, where PyTorch has such a format."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.contiguous(memory_format=formats.get(tensor.ndim, torch.contiguous_format))


def in_float64(tensors):
    return [t.detach().double().contiguous().requires_grad_(t.requires_grad) for t in tensors]


def cotangent(y):
    """The same values in every type and layout."""
    generator = torch.Generator().manual_seed(1)
    return (torch.randint(-64, 65, y.shape, generator=generator) / 32).to(y.dtype)


def step(function, tensors):
    """The result, and the gradient of each tensor that requires one."""
    y = function(*tensors)
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    return y, *torch.autograd.grad(y, leaves, cotangent(y))


def penalty_step(function, tensors):
    """The gradients of a gradient penalty."""
    y = function(*tensors)
    gradients = torch.autograd.grad((y * y * cotangent(y)).sum(), tensors, create_graph=True)
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), tensors)


def assert_matches_float64(results, layer, tensors, run=step, **options):
    assert_all_accurate(results, run(layer.stock, in_float64(tensors)), **options)


def run_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout
