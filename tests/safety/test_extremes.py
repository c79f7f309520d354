"""Attributes up to 2^31 - 1 on small arrays: the right answer, from small tables and workspaces."""

import tracemalloc

import pytest

from gradkernels._core.call import Call
from tests.safety.layers import Maxima, Padded, Transposed, cases, plans, positive, takes
from tests.support.checks import assert_all_accurate, summary, threads
from tests.support.layers import Conv, Pool, Resize
from tests.support.resampling import MODES, Resampled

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

FURTHER = {
    "max kernel": Maxima(X, (MOST,) * 3, (1, 2, 1), MOST // 2),
    "max kernel, dilated elsewhere": Maxima(X, (2, 2, MOST), 1, (0, 0, MOST // 2), (2, 1, 1)),
    "max kernel and stride": Maxima(X, (MOST,) * 3, 2**30, MOST // 2, ceil_mode=True),
    "max overhanging kernel": Maxima(X, (MOST,) * 3, ceil_mode=True),
    "max stride": Maxima(X, (2, 2, 2), (MOST,) * 3, 1, ceil_mode=True),
    "max dilation of one tap": Maxima(X, (1, 1, 1), dilation=MOST),
    "max dilation": Maxima(X, (2, 2, 2), MOST, dilation=MOST - 1, ceil_mode=True),
    **{
        f"{mode} by {scales}, {antialias=}": Resampled(X, (3, 7, 3), mode, False, scales, antialias)
        for scales in [(2.0**-31, 3e38, 1e6), (1e-6, 2.0**-31, 3e38)]
        for mode in MODES
        for antialias in (False, True)[: 1 + (mode in ("linear", "cubic"))]
    },
    **{
        f"transposed, {name}": Transposed(layer)
        for name, layer in CONVOLUTIONS.items()
        if str(MOST) in name
    },
    **{
        f"{mode}, {name}": Padded(layer, (mode,) * 3, "swish")
        for name, layer in CONVOLUTIONS.items()
        for mode in ("replicate", "circular")
        if str(MOST) in name and not any(layer.pads)
    },
}


def check_cheap_and_right(case, most_bytes=8 << 20):
    expected = case.reference()
    case.implementation_names()  # Imports are not the plan's memory.
    with threads(1):
        tracemalloc.start()
        try:
            forced = plans(case)
            planning_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert planning_bytes < most_bytes, summary(case)
        for planned in forced:
            assert planned.explain().workspace_bytes < most_bytes, summary(planned)
            results = planned.run_guarded() if takes(case, "out") else planned.run()
            assert_all_accurate(results, expected, context=summary(planned))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[] if f"{MOST} along W" in n else pytest.mark.stress)
        for n in CONVOLUTIONS
    ],
)
def test_convolution(name, layout):
    for case in cases(CONVOLUTIONS[name], layout=layout, all=positive):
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
    for case in cases(LARGE_FILTERS[name], layout=layout, all=positive):
        check_cheap_and_right(case, most_bytes=256 << 20)


@pytest.mark.parametrize(
    "name", [*OTHERS, *(pytest.param(name, marks=pytest.mark.stress) for name in FURTHER)]
)
def test_other_layers(name, layout):
    for case in cases((OTHERS | FURTHER)[name], layout=layout, all=positive):
        check_cheap_and_right(case)
