"""No kernel reads or writes outside its buffers: each lies against a page that cannot be touched.

A fault ends the process, and the traceback then names the test.
"""

import itertools
import math
import mmap

import numpy as np
import pytest

import gradkernels as gk
from gradkernels._core import signature
from gradkernels._cpu import target
from gradkernels._ops.activations import activation_of
from gradkernels._ops.convolution import calls, graphed
from tests.safety.layers import (
    ACTIVATIONS,
    DECLARED,
    KINDS,
    Maxima,
    Normalised,
    Padded,
    Plain,
    Transposed,
    cases,
    plans,
)
from tests.safety.walls import protect, walled
from tests.support.checks import assert_accurate, assert_all_accurate, summary, threads
from tests.support.data import BFLOAT16, FLOAT16, FLOAT32, HIFLOAT8, LAYOUTS, TYPES, make
from tests.support.examples import SMALL
from tests.support.layers import Conv, Norm, Pool, Resize
from tests.support.resampling import MODES, Resampled

TARGETS = {
    "4 lanes": {"lanes": 4},
    "8 lanes": {"lanes": 8},
    "16 lanes": {"lanes": 16},
    "avx2": {"isa": "avx2"},
    "generic": {"isa": "generic"},
}
_STRESS = pytest.mark.stress


def _walled_input(array, at_end):
    """It is read-only too."""
    if isinstance(array, gk.hifloat8.Array):
        return gk.hifloat8.from_bits(_walled_input(gk.hifloat8.to_bits(array), at_end))
    memory = walled(array.nbytes, at_end)
    copy = np.ndarray(array.shape, array.dtype, memory, 0, array.strides)
    copy[...] = array
    protect(memory, mmap.PROT_READ)
    return copy


def _run_into_walls(call, at_end):
    """With the results and the workspace against walls."""
    binding, addresses, results = call.bind(), call.addresses(), []
    assert not binding.stages, "a copy would stand between the kernels and the walls"
    forms = signature.result_forms(call.problem, call.forms()[0])
    for slot, form in enumerate(forms, len(call.inputs)):
        memory = form and walled(math.prod(form.shape) * form.dtype.size, at_end)
        results.append(form and np.ndarray(form.shape, form.dtype.numpy, memory, 0, form.strides))
        addresses[slot] = memory.ctypes.data if form else 0
    workspace = walled(binding.workspace_bytes, at_end)
    binding.run_in(addresses, workspace.ctypes.data)
    return results


def run_walled(case, at_end):
    names = [*case.arrays, *{"indices"} & set(case.arguments)]
    case = case.map(lambda array: _walled_input(array, at_end), names)
    return _run_into_walls(case.describe(), at_end)


def check_walled(case):
    expected = case.reference()
    for planned in plans(case):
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


_NORMS = (2, 3, 5), (2, 18, 33), (1, 35, 3, 23), (19, 7), (3, 66, 1, 2)
_RESAMPLED = [
    ((1, 1, 3), (5,)),
    ((2, 3, 7, 19), (14, 38)),
    ((1, 17, 3, 9, 33), (4, 4, 7)),
    ((2, 35, 67), (1,)),
]
FAMILIES = {
    "convolution": CONVOLUTIONS,
    "pooling, bicubic and group norm": OTHERS,
    "plain": [Plain(x) for x in [(1, 1, 1), (2, 3, 5), (2, 17, 33), (1, 35, 1025), (1, 9, 3, 7)]],
    "padding modes": [
        Padded(CONVOLUTIONS[1], ("replicate", "reflect", "circular"), "gelu"),
        Padded(CONVOLUTIONS[2].of_rank(2), ("circular", "replicate"), "relu"),
        Padded(CONVOLUTIONS[3].of_rank(1), ("reflect",), "swish"),
        Padded(Conv((2, 19, 3, 7, 9), 19, pads=(2, 0, 1, 1, 0, 2), groups=19), ("reflect",) * 3),
    ],
    "transposed": [Transposed(CONVOLUTIONS[3].of_rank(rank)) for rank in (1, 2, 3)],
    "norm": [
        Normalised(x, kind, ACTIVATIONS[(i + j) % len(ACTIVATIONS)], math.gcd(x[1], 15))
        for i, kind in enumerate(KINDS)
        for j, x in enumerate(_NORMS)
        if kind != "instance" or math.prod(x[2:]) > 2  # Else dx cancels to zero.
    ],
    "resizing": [Resampled(x, size, mode) for x, size in _RESAMPLED for mode in (None, *MODES)],
    "max pooling": [
        Maxima((1, 1, 3), (2,)),
        Maxima((2, 3, 4, 6, 34), (2, 2, 2)),
        Maxima((1, 17, 7, 19), (3, 3), 2, 1, ceil_mode=True),
        Maxima((2, 35, 9, 67), (2, 33), (1, 5), dilation=(3, 1)),
    ],
}
_EVERY_RUN = {
    (family, *how)
    for family in list(FAMILIES)[:3]
    for how in [("16 lanes", FLOAT16, "last"), ("8 lanes", FLOAT32, "first")]
}


@pytest.mark.parametrize(
    ("family", "name", "dtype", "layout"),
    [
        pytest.param(*it, id="-".join(map(str, it)), marks=() if it in _EVERY_RUN else _STRESS)
        for it in itertools.product(FAMILIES, TARGETS, TYPES, LAYOUTS)
    ],
)
def test_every_tail(family, name, dtype, layout):
    with target.use(**TARGETS[name]), threads(1):
        for layer in FAMILIES[family]:
            for case in cases(layer, dtype, layout):
                check_walled(case)


def test_the_families_have_every_private_operator():
    called = {case.function for family in FAMILIES.values() for it in family for case in cases(it)}
    assert {name for name in DECLARED if DECLARED[name] not in called} <= set(SMALL)


@pytest.mark.parametrize("operator", SMALL)
def test_each_public_operators_example(operator, layout):
    check_walled(SMALL[operator](layout=layout))


@pytest.mark.stress
@pytest.mark.parametrize("name", TARGETS)
def test_hifloat8(name, layout):
    with target.use(**TARGETS[name]), threads(1):
        for layer in CONVOLUTIONS:
            if layer.groups == 1:
                check_walled(layer.filter_gradient(HIFLOAT8, layout))


@pytest.mark.stress
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("axis", [1, 2, 3])
def test_a_convolution_of_two_joined_parts(axis, name, layout):
    """Only graphs make these calls. The oracle is given the parts as one array."""
    layer = Conv((2, 19, 1, 7, 21), 18, pads=(1,) * 6).of_rank(2)
    x, w, bias = layer.forward().stored(layout).arrays.values()
    dy = layer.filter_gradient().stored(layout)["out_backprop"]
    scale, shift = make("affine", (2, 18), FLOAT32, {})
    window = (1,) * 4, layer.pads, (1,) * 4, 1, "NCHW"
    given, relu = calls.attributes(2, *window, None), activation_of("relu")
    y = gk.reference.conv2d(x, w, *window, bias=bias) * scale[:, None, None] + shift[:, None, None]
    expected = np.maximum(y + dy, 0), gk.reference.conv2d_backprop_filter(x, w.shape, dy, *window)
    parts = [part.copy(order="K") for part in np.split(x, [3], axis)]
    with target.use(**TARGETS[name]), threads(1):
        for at_end, way in itertools.product([False, True], ["winograd", "thin", "direct"]):
            arrays = [_walled_input(it, at_end) for it in (*parts, w, bias, dy, scale, shift)]
            both = (
                graphed.forward(arrays[:2], axis, arrays[2], given, relu, *arrays[3:]),
                graphed.filter_gradient(arrays[:2], axis, w.shape, arrays[4], given),
            )
            for call, wanted in zip(both, expected, strict=True):
                call.implementation = way
                assert_accurate(*_run_into_walls(call, at_end), wanted, context=way)


RANDOM = {
    kind.__name__: kind.random
    for kind in (Conv, Pool, Resize, Norm, Padded, Transposed, Plain, Normalised, Maxima)
} | {"Resampled": lambda seed: Resampled.random(seed, (None, *MODES))}


@pytest.mark.stress
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("kind", RANDOM)
def test_random_layers_on_several_threads(kind, name):
    with target.use(**TARGETS[name]), threads(3):
        for seed in range(1000, 1030):
            for case in cases(RANDOM[kind](seed), TYPES[seed // 2 % 3], LAYOUTS[seed % 2]):
                check_walled(case)


@pytest.mark.stress
@pytest.mark.parametrize(
    ("name", "dtype"),
    list(zip(TARGETS, (FLOAT32, FLOAT16, BFLOAT16, FLOAT32, FLOAT16), strict=True)),
)
def test_results_that_are_large_enough_to_bypass_the_cache(name, dtype, layout):
    """Such stores need alignment, which the guarded run's results lack."""
    x = (1, 32, 512, 544)
    layers = Pool(x, (2, 2)), Pool(x, (3, 3), (2, 2), 1), Resize(x, (64, 68)), Norm(x, 8)
    makers = [layer.gradient for layer in (*layers, Maxima(x, (2, 2)))]
    makers += [Resampled((1, 32, 256, 272), x[2:], mode).forward for mode in ("nearest", "linear")]
    for norm in Normalised(x, "batch", "swish"), Normalised(x, "rms"), Normalised(x, "running"):
        makers += norm.forward, norm.gradient
    with target.use(**TARGETS[name]), threads(2):
        for case in (make_case(dtype, layout) for make_case in [*makers, Plain(x).contiguous]):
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
