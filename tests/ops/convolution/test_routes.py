"""Each way through the direct forward, on a layer that takes it."""

import numpy as np
import pytest

from gradkernels._core.dtypes import DType
from gradkernels._cpu import pairs, product, target
from gradkernels._cpu.jit import fma
from tests.support.checks import assert_equal_values, same_bits, threads
from tests.support.data import BFLOAT16, small_integers, with_value
from tests.support.layers import Conv

ONE, TWO, SAME = (1, 1), (2, 2), (1,) * 4

# For each: a layer, its implementation, and what `explain` says of its channels-last forward.
ROUTES = {
    "taps apart": (Conv((2, 64, 7, 9), 32, (3, 3), ONE, (5,) * 4, (5, 5)), "direct", "9 runs"),
    "a tap that meets nothing": (
        Conv((1, 64, 2, 3), 16, (3, 3), (7, 1), (6, 6, 1, 1), (3, 1)),
        "direct",
        "runs",
    ),
    "windows of only padding": (
        Conv((2, 64, 3, 3), 16, TWO, ONE, (4, 3, 0, 5), ONE),
        "direct",
        "4 runs",
    ),
    "in place": (
        Conv((2, 48, 5, 7), 32, ONE, ONE, (0,) * 4, ONE),
        "direct",
        "read in place, written in place",
    ),
    "phases in place": (Conv((2, 32, 9, 11), 48, (3, 3), TWO, SAME, ONE), "direct", "written in"),
    "gaps": (Conv((2, 32, 11, 14), 16, TWO, (3, 4), (0,) * 4, ONE), "direct", "written in place"),
    "long gaps": (Conv((1, 20, 23, 25), 18, TWO, (9, 11), (0,) * 4, ONE), "direct", "bricks"),
    "a heavy filter": (
        Conv((1, 192, 5, 5), 136, (3, 3), TWO, SAME, ONE),
        "direct",
        "filter packed by each task",
    ),
    "many taps": (Conv((1, 96, 6, 6), 80, (5, 5), ONE, (2,) * 4, ONE), "direct", "25 runs"),
    "chunks of inputs": (Conv((1, 520, 6, 45), 18, (1, 3), ONE, SAME, ONE), "direct", "bricks"),
    "thin chunks": (Conv((2, 96, 9, 21), 3, (3, 3), ONE, SAME, ONE), "thin", "96 inputs"),
    "groups together": (
        Conv((2, 80, 6, 7), 80, (3, 3), ONE, SAME, ONE, groups=5),
        "direct",
        "5 groups",
    ),
    **{
        f"a window of {taps}": (
            Conv((2, 32, 5, width), 32, (2, taps), ONE, (1, 0, 0, taps - 1), ONE, groups=32),
            "depthwise",
            "read in place, written in place",
        )
        for taps, width in [(2, 16), (3, 5), (5, 19), (7, 16), (8, 16)]
    },
    "strided windows": (
        Conv((2, 21, 9, 33), 21, (3, 5), TWO, (1, 1, 2, 2), ONE, groups=21),
        "depthwise",
        "read in place, written in place",
    ),
    "dilated windows": (
        Conv((1, 40, 7, 31), 40, (2, 3), (1, 3), (0, 2, 4, 1), (3, 2), groups=40),
        "depthwise",
        "read in place",
    ),
    "more windows than one sum takes": (
        Conv((1, 18, 13, 17), 18, (12, 16), ONE, (6, 5, 8, 7), ONE, groups=18),
        "depthwise",
        "read in place",
    ),
    "dot products": (Conv((3, 2100, 1, 1), 21, ONE, ONE, (0,) * 4, ONE), "direct", "dot products"),
    "dot products in groups": (
        Conv((1, 15, 1, 2), 96, ONE, ONE, (0,) * 4, ONE, groups=3),
        "direct",
        "dot products",
    ),
    "dot products beside padding": (
        Conv((1, 1, 1, 2), 24, ONE, ONE, (0, 0, 1, 1), ONE),
        "direct",
        "bricks",
    ),
    "a short last block": (Conv((3, 530, 7, 9), 144, ONE, ONE, (0,) * 4, ONE), "direct", "read in"),
    **{
        f"every {stride} elements": (
            Conv((1, 4, 3, 37 * stride), 5, (1, 3), (1, stride), (0,) * 4, ONE),
            "thin",
            "bricks",
        )
        for stride in (3, 4, 5)
    },
}


@pytest.fixture(autouse=True)
def one_cache_size():
    with target.use(cache_bytes=512 << 10), threads(1):
        yield


@pytest.mark.parametrize("name", ROUTES)
def test_the_layer_takes_its_route(name):
    layer, implementation, words = ROUTES[name]
    assert words in layer.forward(layout="last").but(implementation=implementation).explain().tiling


@pytest.mark.parametrize("name", ROUTES)
def test_it_is_exact_on_small_integers(name, direction, layout):
    layer, implementation, _ = ROUTES[name]
    case = direction(layer, layout=layout, all=small_integers).but(implementation=implementation)
    assert_equal_values(*case.run_guarded(), case.reference()[0].astype(np.float32))


@pytest.mark.parametrize("name", ROUTES)
def test_it_has_the_same_bits_on_any_thread_count(name, direction, layout):
    layer, implementation, _ = ROUTES[name]
    case = direction(layer, layout=layout).but(implementation=implementation)
    alone = case.run()
    with threads(7):
        assert same_bits(case.run(), alone)


def test_the_end_of_a_short_tile_spreads_no_infinity(layout):
    layer = Conv((1, 16, 4, 11), 16, (3, 3), ONE, (0,) * 4, ONE, groups=16)
    case = layer.filter_gradient(layout=layout, x=with_value((0, 2, 1, -1), np.inf))
    (result,), (expected,) = case.run(), case.reference()
    assert np.array_equal(np.isfinite(result), np.isfinite(expected))


@pytest.fixture
def dot_instruction(monkeypatch):
    """bfloat16's dot instruction: the processor's own, or else two multiply-adds."""

    def add_products(a, b, sums):
        for half in (lambda bits: bits << 16), (lambda bits: bits >> 16 << 16):
            sums = fma(*(half(it.reinterpret("i32")).reinterpret("float") for it in (a, b)), sums)
        return sums

    if not pairs.pays_for(DType.BFLOAT16):
        monkeypatch.setattr(pairs, "pays_for", lambda dtype: dtype is DType.BFLOAT16)
        monkeypatch.setattr(product, "add_products", add_products)
    with target.use(lanes=16):
        yield


@pytest.mark.usefixtures("dot_instruction")
@pytest.mark.parametrize("name", ["in place", "phases in place", "a heavy filter", "thin chunks"])
def test_inputs_in_pairs_are_exact_on_small_integers(name, layout):
    layer, implementation, _ = ROUTES[name]
    for direction in Conv.forward, Conv.input_gradient:
        case = direction(layer, BFLOAT16, layout, all=small_integers)
        case = case.but(implementation=implementation)
        if direction is Conv.forward:
            assert "in pairs" in case.explain().tiling
        (result,) = case.run_guarded()
        assert_equal_values(result, case.reference()[0].astype(result.dtype))
