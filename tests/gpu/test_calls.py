"""The rules of every call, on the Triton back end: storage, `out`, errors and 64-bit offsets."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import triton.language as tl

import gradkernels as gk
from gradkernels._gpu import chips, program
from tests.gpu import catalogue, device
from tests.ops.normalisation import test_kinds as kinds
from tests.support import storage
from tests.support.checks import assert_accurate, assert_all_accurate, refuses, same_bits
from tests.support.data import BFLOAT16, FLOAT16, FLOAT32
from tests.support.examples import SMALL
from tests.support.layers import Conv, Norm, Pool, Resize
from tests.support.max_pooling import MaxPool


def _norm(kind, dtype=FLOAT32, layout="first"):
    return kinds.forward((2, 6, 3, 5), kind, "prelu", dtype, layout)


def _norm_gradient(kind, dtype=FLOAT32, layout="first"):
    return kinds.gradient(_norm(kind, dtype, layout))


TINY = {
    "filter gradient": Conv((2, 3, 2, 3, 5), 4, (1, 2, 2)).filter_gradient,
    "thin filter gradient": Conv((2, 3, 2, 3, 5), 3, (1, 2, 2), groups=3).filter_gradient,
    "pooling": Pool((2, 3, 4, 5), (3, 2), (1, 2), (1, 0)).forward,
    "global pooling": Pool((2, 3, 4, 5), (4, 5)).forward,
    "pooling gradient": Pool((2, 3, 2, 4, 6), (2, 2, 2)).gradient,
    "resizing gradient": Resize((2, 3, 4, 5), (3, 7)).gradient,
    "norm": Norm((2, 4, 3, 5), 2).forward,
    "norm gradient": Norm((2, 4, 3, 5), 2).gradient,
    "batch norm": partial(_norm, "batch"),
    "batch norm gradient": partial(_norm_gradient, "batch"),
    "layer norm": partial(_norm, "layer"),
    "layer norm gradient": partial(_norm_gradient, "layer"),
    "max pooling": MaxPool((2, 3, 4, 5), (3, 2), 2, 1).forward,
    "max pooling gradient": MaxPool((2, 3, 4, 5), (3, 2), 2, 1).gradient,
}
every_kernel = pytest.mark.parametrize("make", TINY.values(), ids=TINY)
on_device = pytest.mark.usefixtures("cases_on_device")


@on_device
@pytest.mark.parametrize("kind", ["fortran", "sliced", "cropped", "broadcast"])
@pytest.mark.parametrize("name", ["filter gradient", "resizing gradient", "norm gradient"])
def test_odd_strides_are_staged_on_the_device(name, kind):
    case = TINY[name](FLOAT16).map(storage.READABLE[kind])
    assert case.explain().copied
    assert_all_accurate(case.run_guarded(), case.reference())


@on_device
def test_strided_hifloat8_is_staged():
    def restored(array):
        return gk.hifloat8.from_bits(storage.sliced(gk.hifloat8.to_bits(array)))

    case = TINY["filter gradient"]("hifloat8").map(restored)
    assert_all_accurate(case.run_guarded(), case.reference())


@on_device
@every_kernel
def test_out_sets_the_type_and_may_have_any_strides(make):
    case = make(BFLOAT16, "last")
    outs = [
        port
        and storage.cropped(np.full(port.shape, -7, np.int64 if port.holds_indices else FLOAT32))
        for port in case.describe().problem.results
    ]
    assert_all_accurate(case.writing_to(outs).run(), case.reference())


@pytest.mark.parametrize("batch", [2, 0], ids=["copied back", "zeroed"])
def test_the_gaps_of_out_are_left_alone(batch, triton_back_end):
    case = Conv((batch, 3, 2, 3, 5), 4, (1, 2, 2)).filter_gradient()
    wide = torch.full((*case["filter_size"], 2), 7.0, device=device.DEVICE)
    device.on_device(case).but(out=wide[..., 0]).run()
    assert (wide[..., 1] == 7).all()
    assert_accurate(wide[..., 0].cpu(), *case.reference())


@every_kernel
def test_results_stay_on_the_device_in_the_inputs_layout(make, triton_back_end):
    case = device.on_device(make().stored("last"))
    results = case.run()
    for port, result in zip(case.describe().problem.results, results, strict=True):
        if port:
            assert result.device.type == device.DEVICE
            assert result.permute(port.order(channels_last=True)).is_contiguous()
    assert same_bits(map(device.to_host, case.run()), map(device.to_host, results))


@every_kernel
def test_tensors_off_any_vector_boundary(make, triton_back_end):
    def shifted(array):
        tensor = device.to_device(array)
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    case = make(FLOAT16)
    assert_all_accurate(map(device.to_host, case.map(shifted).run()), case.reference())


@on_device
@every_kernel
def test_kernels_with_64_bit_offsets(make, layout, retune):
    retune(program, _INT32_ELEMENTS=0)
    case = make(layout=layout)
    assert {launch.arguments["INDEX"] for launch in catalogue.launches(case.describe())} == {
        tl.int64
    }
    assert_all_accurate(case.run_guarded(), case.reference())


@on_device
@pytest.mark.parametrize("chip", ["sm_80", "gfx942", "910B"])
def test_the_plans_and_products_of_other_chips(chip, retune):
    """In the interpreter. A GPU runs its own."""
    retune(chips, H100=catalogue.CHIPS[chip])
    wide = Conv((1, 16, 2, 3, 8), 24, (1, 2, 3)).filter_gradient
    for case in (wide(FLOAT32), wide(BFLOAT16, "last"), TINY["resizing gradient"]()):
        assert_all_accurate(case.run_guarded(), case.reference())


def test_elements_past_2_to_the_31_are_reached(layout, triton_back_end):
    """Strides skip nearly all of a dense array, which in the interpreter is never touched."""
    shape, data_format = ((3, 2, 512, 1024, 1024), "NCDHW")
    x = torch.empty(shape, dtype=torch.bfloat16, device=device.DEVICE)
    if layout == "last":
        x = x.view(3, 512, 1024, 1024, 2).permute(0, 4, 1, 2, 3)
    read = torch.randn(3, 2, 3, 17, 17, generator=torch.manual_seed(0)).bfloat16().to(x.device)
    x[:, :, ::255, ::63, ::63] = read
    attributes = {"strides": (1, 1, 255, 63, 63), "pads": (0,) * 6, "data_format": data_format}
    squares = read.double().square().sum((0, 2, 3, 4)).cpu()
    for name in ("thin", "direct"):
        size, forced = (2, 1, 1, 1, 1), {"groups": 2, "implementation": name}
        dw = gk.conv3d_backprop_filter(x, size, read, **attributes, **forced)
        assert_accurate(dw.ravel().cpu(), squares)
    assert torch.equal(gk.avg_pool3d(x, 1, (255, 63, 63)), read)


@pytest.mark.parametrize(
    ("operator", "name"), [("conv3d", "x"), ("conv3d_backprop_input", "out_backprop")]
)
def test_the_other_convolutions_are_refused(operator, name, triton_back_end):
    with refuses(name, "no GPU kernel", "PyTorch"):
        device.on_device(SMALL[operator]()).run()


@on_device
def test_an_implementation_of_the_cpus_is_refused_with_the_gpus():
    with refuses("implementation", "'winograd'", "thin, direct"):
        TINY["filter gradient"]().but(implementation="winograd").run()


def run_python(code):
    setup = """
import sys, torch, gradkernels as gk
from gradkernels._core.dispatch import TRITON_DEVICES
TRITON_DEVICES.add('cpu')
x = torch.ones(1, 2, 2)
"""
    command = [sys.executable, "-c", setup + code]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_without_triton_the_error_says_where_to_get_it():
    done = run_python("sys.modules['triton'] = None\ngk.avg_pool2d(x, 2)")
    assert "need Triton. PyTorch's CUDA and ROCm builds" in done.stderr.splitlines()[-1]


def test_runs_under_triton_interpret_and_without_the_cpus_compiler():
    """In the interpreter as Triton ships it. The second pooling has one row in a tile."""
    done = run_python("""
import os
os.environ["TRITON_INTERPRET"] = "1"
from tests.gpu.interpreter import on_the_host
with on_the_host():
    wide = torch.ones(1, 3, 64, 64).permute(0, 3, 1, 2)
    found = gk.avg_pool2d(x, 2), gk.avg_pool2d(wide, (3, 1), implementation="direct")
    found += gk.max_pool(wide, (3, 1)), gk.norm(x, None, None, "rms", eps=0, activation="relu")[0]
    print({it.mean().item() for it in found}, {"llvmlite", "gradkernels._cpu"} & set(sys.modules))
""")
    assert done.stdout.strip() == "{1.0} set()", done.stderr
