"""What depends on the chip: Ascend's plans, TF32, Hopper's copies, and the way to a device."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import gradkernels as gk
from gradkernels._core.operator import describer
from gradkernels._gpu import chips, queue
from gradkernels._ops.convolution.gpu import transposing
from gradkernels._ops.normalisation.gpu import plans as norm_plans
from gradkernels._ops.resampling.gpu import plans as resampling_plans
from tests.gpu import catalogue, device
from tests.gpu import test_normalisation as norms
from tests.gpu.test_calls import every_kernel
from tests.gpu.test_convolution import WIDE, check_exact, check_planned
from tests.support.checks import assert_all_accurate, check
from tests.support.data import (
    BFLOAT16,
    FLOAT16,
    HIFLOAT8,
    TYPES,
    constant,
    normal,
    small_integers,
    with_value,
)
from tests.support.layers import Conv, Norm, Pool

on_device = pytest.mark.usefixtures("cases_on_device")


@pytest.fixture
def as_ascend(cases_on_device, retune):
    """In the interpreter, with so small a grid that most launches are cut. A card runs its own."""
    if not device.HAS_GPU:
        retune(chips, H100=chips.ASCEND_910B._replace(most_programs=2))


@every_kernel
def test_ascends_plans(make, layout, as_ascend):
    check_planned(make(BFLOAT16, layout))


@pytest.mark.parametrize("is_split", [False, True])
def test_a_norm_keeps_its_accuracy_in_ascends_tiles(is_split, layout, as_ascend, retune):
    if is_split:
        retune(norm_plans, _FUSED_BYTES=0)
    outlier = with_value((0, 0, 0, 0), 0, normal(10_000, 1))
    check(Norm((1, 2, 40, 40), 1).forward(layout=layout, x=outlier))
    check(Norm((3, 4, 9), 2).forward(layout=layout, x=with_value((1, 2, 4), np.inf, normal(2, 1))))
    norms.test_constant_data_has_no_variance(layout)


def test_a_grid_for_hip_has_fewer_than_2_to_the_32_threads(monkeypatch):
    """Together, the programs here have more."""
    x = torch.empty(2**23, 64, 2048, dtype=torch.bfloat16, device="meta")
    call = describer(gk.group_norm_swish)(x, None, None, 32)
    (launch,), grids = catalogue.launches(call, "gfx942"), []
    monkeypatch.setattr(chips, "of", lambda _: chips.MI300)
    monkeypatch.setattr(queue, "_launched", lambda _, n, given: grids.append((given, n)))
    queue.Queue("cuda:0", [launch])._by_triton([0] * 8, False)
    threads = [programs * launch.warps * 64 for _, programs in grids]
    assert max(threads) < 2**32 <= sum(threads) == launch.programs * launch.warps * 64
    ends = np.cumsum([programs for _, programs in grids]).tolist()
    assert [given["first_program"] for given, _ in grids] == [0, *ends[:-1]]


@on_device
def test_a_long_sum_keeps_an_infinity():
    check(Pool((1, 1, 1, 140), (1, 135), (1, 1)).forward(x=with_value((0, 0, 0, 2), np.inf)))


@on_device
def test_a_whole_volume_is_added_up_by_many_programs(layout, retune):
    large = Pool((1, 32, 64, 64, 64), (64, 64, 64)).forward(layout=layout, x=constant(0))
    assert catalogue.launches(large.describe())[0].programs >= 256
    retune(resampling_plans, _TILE=128, SHORT_SUM=4)
    case = Pool((2, 9, 5, 61), (5, 61)).forward(layout=layout)
    assert len(catalogue.launches(case.describe())) > 1
    check(case.but(implementation="whole"))


@pytest.mark.parametrize("last", [False, True])
def test_images_of_all_sizes_take_few_compilations(last):
    draw, found = random.Random(0), set()
    for _ in range(200):
        before, after = ([draw.randint(16, 300) for _ in range(2)] for _ in range(2))
        dy = np.empty((2, *after, 3), np.float32).transpose(0, 3, 1, 2)
        call = describer(gk.resize_bicubic_grad)(dy if last else dy.copy(), (2, 3, *before))
        for launch in catalogue.launches(call):
            ones = [
                count == 1 for name, count in launch.arguments.items() if name.endswith("_loops")
            ]
            found.add((catalogue.identity(launch), *ones))
    assert len(found) <= 12


@pytest.mark.skipif(device.DEVICE == "npu" or bool(torch.version.hip), reason="TF32 is NVIDIA's")
def test_the_filter_gradient_follows_cudnns_switch_for_tf32(cases_on_device):
    case, errors = WIDE.filter_gradient(layout="last"), []
    for torch.backends.cudnn.allow_tf32 in False, True, False:
        (dw,), (expected,) = case.run(), case.reference()
        errors.append(np.linalg.norm(dw - expected) / np.linalg.norm(expected))
    assert errors[0] == errors[2] < 1e-5 < errors[1] < 2**-9


def test_nvidias_override_switches_tf32_off(cases_on_device, monkeypatch):
    case = WIDE.filter_gradient(layout="last")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert_all_accurate(case.run(), case.reference())


@on_device
@pytest.mark.parametrize("dtype", [FLOAT16, HIFLOAT8, TYPES[0]], ids=str)
def test_hopper_multiplies_channels_last_copies(dtype, layout, retune):
    retune(transposing, _FEWEST_FLOPS=0)
    case = Conv((2, 72, 1, 5, 14), 8, (1, 1, 2)).filter_gradient(dtype, layout, all=small_integers)
    names = [launch.kernel.fn.__name__ for launch in catalogue.launches(case.describe())]
    is_copied = dtype is HIFLOAT8 or (dtype is FLOAT16 and layout == "first")
    assert names.count("to_channels_last") == 2 * is_copied
    check_exact(case)


@pytest.mark.skipif(device.HAS_GPU, reason="the other tests meet a real device")
@pytest.mark.parametrize("scene", ["reaching_the_kernels", "repeating_launches"])
def test_on_a_pretended_device(scene, pytestconfig):
    command = [sys.executable, "-m", "tests.gpu.pretend", scene]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
