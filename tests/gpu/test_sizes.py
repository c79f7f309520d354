"""Batches and tensors past a GPU's limits on grids and on 32-bit offsets. They need a card."""

import math

import pytest
import torch

from tests.gpu import device
from tests.gpu.test_calls import every_kernel
from tests.support.checks import assert_accurate
from tests.support.data import BFLOAT16

pytestmark = pytest.mark.usefixtures("triton_back_end")

_BYTES = 40 << 30
"""Enough for any kernel's arrays and workspace at 2³¹ elements. Max pooling's indices are most."""

needs_a_card = pytest.mark.skipif(not device.HAS_GPU, reason="needs a GPU")


def check_repeated(case, times):
    """A batch of two, repeated: each repeat gives the same, and sums over the batch multiply."""
    problem, expected = case.describe().problem, case.reference()
    moved, changes = device.on_device(case), {}
    for port in problem.inputs:
        given = moved.arguments.get(port.name)
        if len(port.shape) > 1 and torch.is_tensor(given):
            changes[port.name] = given.repeat(times, *[1] * (given.ndim - 1))
        elif len(port.shape) > 1:
            changes[port.name] = (given[0] * times, *given[1:])
    results = moved.but(**changes).run()
    for port, result, wanted in zip(problem.results, results, expected, strict=True):
        if port and result.shape == wanted.shape:
            assert_accurate(result.cpu(), wanted * (times if port.name.startswith("d") else 1))
        elif port:
            for extreme in torch.aminmax(result.unflatten(0, (times, -1)), dim=0):
                assert_accurate(extreme.cpu(), wanted)


@pytest.mark.skipif(device.HAS_GPU, reason="the larger batches run")
@every_kernel
def test_a_repeated_batch(make):
    check_repeated(make(BFLOAT16, "last"), 2)


@needs_a_card
@every_kernel
def test_a_batch_of_70000(make, layout):
    check_repeated(make(BFLOAT16, layout), 35_000)


@needs_a_card
@every_kernel
def test_dense_tensors_past_2_to_the_31_elements(make, layout):
    module = getattr(torch, device.DEVICE)
    module.empty_cache()
    if module.mem_get_info()[0] < _BYTES:
        pytest.skip(f"needs {_BYTES >> 30} GiB of free memory on the card")
    case = make(BFLOAT16, layout)
    problem = case.describe().problem
    largest = max(math.prod(port.shape) for port in (*problem.inputs, *problem.results) if port)
    try:
        check_repeated(case, 2**31 // largest + 2)
    finally:
        module.empty_cache()
