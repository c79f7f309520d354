"""No kernel reads or writes outside its buffers: each lies against a page that cannot be touched.

A fault ends the process, and the traceback then names the test.
"""

import math
import mmap

import numpy as np
import pytest

import gradkernels as gk
from gradkernels._core import signature
from gradkernels._cpu import target
from gradkernels._ops.convolution.bias import _channel_sum
from tests.safety.walls import protect, walled
from tests.support.case import Case
from tests.support.checks import assert_accurate, assert_all_accurate, summary, threads
from tests.support.data import BFLOAT16, FLOAT16, FLOAT32, HIFLOAT8, LAYOUTS, TYPES, make, widened
from tests.support.layers import Conv, Norm, Pool, Resize

TARGETS = {
    "4 lanes": {"lanes": 4},
    "8 lanes": {"lanes": 8},
    "16 lanes": {"lanes": 16},
    "avx2": {"isa": "avx2"},
    "generic": {"isa": "generic"},
}
_EVERY_RUN = {("16 lanes", FLOAT16, "last"), ("8 lanes", FLOAT32, "first")}


def _walled_input(array, at_end):
    """It is read-only too."""
    if isinstance(array, gk.hifloat8.Array):
        return gk.hifloat8.from_bits(_walled_input(gk.hifloat8.to_bits(array), at_end))
    memory = walled(array.nbytes, at_end)
    copy = np.ndarray(array.shape, array.dtype, memory, 0, array.strides)
    copy[...] = array
    protect(memory, mmap.PROT_READ)
    return copy


def run_walled(case, at_end):
    case = case.map(lambda array: _walled_input(array, at_end))
    call, outs = case.describe(), []
    for form in signature.result_forms(call.problem, call.forms()[0]):
        memory = form and walled(math.prod(form.shape) * form.dtype.size, at_end)
        outs.append(form and np.ndarray(form.shape, form.dtype.numpy, memory, 0, form.strides))
    call = case.writing_to(outs).describe()
    binding = call.bind()
    assert not binding.stages, "a copy would stand between the kernels and the walls"
    workspace = walled(binding.workspace_bytes, at_end)
    binding.run_in(call.addresses(), workspace.ctypes.data)
    return outs


def check_walled(case):
    expected = case.reference()
    for planned in case.plans():
        for at_end in False, True:
            assert_all_accurate(run_walled(planned, at_end), expected, context=summary(planned))


# Channels and widths of 1, under a vector, and just over one or two, so that every tail is met.
CONVOLUTIONS = [
    Conv((1, 1, 3, 4, 5), 1),
    Conv((2, 3, 4, 5, 19), 5, pads=(1,) * 6),
    Conv((1, 17, 5, 4, 7), 35, pads=(1, 0, 2, 1, 0, 1)),
    Conv((1, 5, 4, 5, 33), 18, (2, 3, 3), (2, 2, 2), (0, 0, 1, 1, 1, 1)),
    Conv((2, 19, 3, 7, 9), 19, (1, 3, 2), (1, 1, 3), dilations=(1, 2, 2), groups=19),
    Conv((1, 33, 2, 3, 17), 7, (1, 1, 1), filter_format="DHWCN"),
]
OTHERS = [
    Pool((1, 1, 3, 5), (2, 2)),
    Pool((2, 3, 4, 6, 34), (2, 2, 2)),
    Pool((1, 17, 5, 7, 19), (3, 3, 3), (2, 2, 2), 1, ceil_mode=True),
    Pool((1, 5, 9, 67), (3, 3), (1, 1), 1),
    Pool((2, 35, 3, 3), (3, 3)),
    Pool((1, 3, 2, 131), (2, 131)),
    Resize((1, 1, 2, 3), (3, 5)),
    Resize((2, 3, 7, 19), (13, 35)),
    Resize((1, 17, 9, 33), (4, 7), antialias=True),
    Norm((1, 7), 1),
    Norm((2, 3, 5), 1),
    Norm((2, 18, 33), 3),
    Norm((1, 35, 3, 23), 7, activate=False),
]


def _each_target(types, layouts):
    return [
        pytest.param(
            name,
            dtype,
            layout,
            id=f"{name}-{dtype}-{layout}",
            marks=[] if (name, dtype, layout) in _EVERY_RUN else pytest.mark.stress,
        )
        for name in TARGETS
        for dtype in types
        for layout in layouts
    ]


every_target = pytest.mark.parametrize(("name", "dtype", "layout"), _each_target(TYPES, LAYOUTS))


@every_target
def test_convolution(name, dtype, layout):
    with target.use(**TARGETS[name]), threads(1):
        for layer in CONVOLUTIONS:
            for direction in layer.forward, layer.input_gradient, layer.filter_gradient:
                check_walled(direction(dtype, layout))


@pytest.mark.stress
@pytest.mark.parametrize("name", TARGETS)
def test_hifloat8(name, layout):
    with target.use(**TARGETS[name]), threads(1):
        for layer in CONVOLUTIONS:
            if layer.groups == 1:
                check_walled(layer.filter_gradient(HIFLOAT8, layout))


@every_target
def test_pooling_resizing_and_group_norm(name, dtype, layout):
    with target.use(**TARGETS[name]), threads(1):
        for layer in OTHERS:
            check_walled(layer.forward(dtype, layout))
            check_walled(layer.gradient(dtype, layout))


@every_target
def test_channel_sum(name, dtype, layout):
    data_format, axis = ("NCDHW", 1) if layout == "first" else ("NDHWC", 2)
    with target.use(**TARGETS[name]):
        for shape in (1, 1, 1), (2, 3, 5), (2, 17, 33), (1, 35, 1025):
            dy = make("dy", shape, dtype, {}, (0, axis, 3 - axis))
            case = Case(_channel_sum, {"dy": dy, "data_format": data_format})
            for at_end in False, True:
                assert_accurate(*run_walled(case, at_end), widened(dy).sum(axis=(0, 3 - axis)))


@pytest.mark.stress
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("kind", [Conv, Pool, Resize, Norm])
def test_random_layers_on_several_threads(kind, name):
    directions = ("forward", "input_gradient", "filter_gradient", "gradient")
    with target.use(**TARGETS[name]), threads(3):
        for seed in range(1000, 1030):
            layer = kind.random(seed)
            for direction in filter(lambda direction: hasattr(layer, direction), directions):
                check_walled(getattr(layer, direction)(TYPES[seed // 2 % 3], LAYOUTS[seed % 2]))


@pytest.mark.stress
@pytest.mark.parametrize(
    ("name", "dtype"),
    list(zip(TARGETS, (FLOAT32, FLOAT16, BFLOAT16, FLOAT32, FLOAT16), strict=True)),
)
def test_results_that_are_large_enough_to_bypass_the_cache(name, dtype, layout):
    """Such stores need alignment, which the guarded run's results lack."""
    x = (1, 32, 512, 544)
    layers = Pool(x, (2, 2)), Pool(x, (3, 3), (2, 2), 1), Resize(x, (64, 68)), Norm(x, 8)
    with target.use(**TARGETS[name]), threads(2):
        for case in (layer.gradient(dtype, layout) for layer in layers):
            expected = case.reference()
            for results in run_walled(case, False), run_walled(case, True), case.run_guarded():
                assert_all_accurate(results, expected, context=summary(case))


@pytest.mark.parametrize(("at_end", "offset"), [(False, -1), (True, 100)])
def test_the_walls_stop_a_read_of_one_byte(python, at_end, offset):
    code = f"""
    import ctypes, resource
    from tests.safety.walls import walled
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    memory = walled(100, {at_end})
    ctypes.string_at(memory.ctypes.data + {offset}, 1)
    """
    process = python.start(code)
    assert "Fatal Python error" in process.communicate()[1]
