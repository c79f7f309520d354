"""Attributes up to 2^31 - 1 on small arrays: the right answer, from small tables and workspaces."""

import tracemalloc

import pytest

from gradkernels._core.call import Call
from tests.safety.tiny import positive
from tests.support.checks import assert_all_accurate, summary, threads
from tests.support.layers import Conv, Pool, Resize

MOST = 2**31 - 1
X = (2, 3, 4, 5, 6)


@pytest.fixture(autouse=True)
def _without_upper_limits(monkeypatch):
    """As the front ends call the filter gradient."""
    monkeypatch.setattr(Call, "within_limits", lambda call: call)


def along(axis, value, others):
    return tuple(value if i == axis else others for i in range(3))


def pads(axis, before, after):
    return (0, 0) * axis + (before, after) + (0, 0) * (2 - axis)


def convolutions(axis, far):
    kernel = (2, 3, 3)
    yield "stride", Conv(X, 4, kernel, along(axis, far, 1))
    yield "stride over pads", Conv(X, 4, kernel, along(axis, far, 1), pads(axis, far, far))
    yield "only pads", Conv(X, 4, kernel, along(axis, far, 1), pads(axis, far // 2, far))
    dilations = along(axis, far, 1)
    yield "dilation", Conv(X, 4, (3, 3, 3), pads=pads(axis, far, far), dilations=dilations)
    yield "dilation of one tap", Conv(X, 4, along(axis, 1, 3), dilations=dilations)
    strides = along(axis, far - 1, 1)
    yield "all three", Conv(X, 4, (2, 2, 2), strides, pads(axis, far, far), dilations)


CONVOLUTIONS = {
    f"{name} of {far} along {'DHW'[axis]}": layer
    for far in (100_003, MOST)
    for axis in range(3)
    for name, layer in convolutions(axis, far)
} | {"every stride": Conv(X, 4, (3, 3, 3), (MOST,) * 3, (MOST,) * 6)}

OTHERS = {
    "kernel": Pool(X, (MOST,) * 3, (1, 2, 1), MOST // 2),
    "kernel, uncounted": Pool(X, (MOST,) * 3, None, MOST // 2, count_include_pad=False),
    "overhanging kernel": Pool(X, (MOST,) * 3, ceil_mode=True),
    "stride": Pool(X, (2, 2, 2), (MOST,) * 3, 1, ceil_mode=True),
    "divisor": Pool(X, (2, 2, 2), divisor_override=-(2**63)),
    **{
        f"scales {scales}, {antialias=}": Resize(X[:4], (7, 3), False, scales, antialias)
        for scales in [(2.0**-31, 3e38), (1e6, 1e-6), (3e38, 2.0**-31)]
        for antialias in (False, True)
    },
}


def check_cheap_and_right(case, most_bytes=8 << 20):
    expected = case.reference()
    case.implementation_names()  # Imports are not the plan's memory.
    with threads(1):
        tracemalloc.start()
        try:
            plans = case.plans()
            planning_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert planning_bytes < most_bytes, summary(case)
        for planned in plans:
            assert planned.explain().workspace_bytes < most_bytes, summary(planned)
            assert_all_accurate(planned.run_guarded(), expected, context=summary(planned))


def convolution_cases(layer, layout):
    yield layer.forward(layout=layout, all=positive)
    yield layer.input_gradient(layout=layout, all=positive)
    yield layer.filter_gradient(layout=layout, all=positive)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[] if f"{MOST} along W" in n else pytest.mark.stress)
        for n in CONVOLUTIONS
    ],
)
def test_convolution(name, layout):
    for case in convolution_cases(CONVOLUTIONS[name], layout):
        check_cheap_and_right(case)


LARGE_FILTERS = {
    "511 by 511": Conv((1, 2, 1, 512, 513), 2, (1, 511, 511)),
    "long": Conv((1, 2, 1, 1, 20_003), 17, (1, 1, 20_000)),
    "deep": Conv((1, 17, 5003, 1, 1), 2, (5000, 1, 1)),
    "patches": Conv((1, 3, 32, 64, 64), 18, (32, 32, 32), (32, 32, 32)),
    "far apart": Conv(
        (1, 2, 2, 3, 4), 3, (1, 63, 63), (1, 63, 63), (0, 0, *[1000] * 4), (1, 31, 31)
    ),
    "groups": Conv((1, 70_001, 2, 2, 3), 70_001, (2, 2, 2), groups=70_001),
}


@pytest.mark.stress
@pytest.mark.parametrize("name", LARGE_FILTERS)
def test_large_filters(name, layout):
    for case in convolution_cases(LARGE_FILTERS[name], layout):
        check_cheap_and_right(case, most_bytes=256 << 20)


@pytest.mark.parametrize("name", OTHERS)
def test_pooling_and_resizing(name, layout):
    check_cheap_and_right(OTHERS[name].forward(layout=layout, all=positive))
    check_cheap_and_right(OTHERS[name].gradient(layout=layout, all=positive))
