"""Max pooling and its gradient, against PyTorch in float64."""

import numpy as np
import pytest

from gradkernels._cpu import target
from gradkernels._ops.resampling.maxima.operators import _max_pool_lookup
from tests.safety.test_pages import TARGETS, run_walled
from tests.support.case import Case
from tests.support.checks import (
    assert_accurate,
    assert_adjoint,
    assert_equal_values,
    check,
    same_bits,
    summary,
    threads,
)
from tests.support.data import BFLOAT16, EDGES, FLOAT16, FLOAT32, LAYOUTS, TYPES, constant, widened
from tests.support.max_pooling import MaxPool, awkward

LAYERS = {
    "2/2": MaxPool((2, 19, 4, 6, 38), (2, 2, 2)),
    "2/2 with a remainder": MaxPool((2, 19, 5, 37), (2, 2)),
    "3/2": MaxPool((1, 19, 5, 8, 37), (3, 3, 3), 2, 1, ceil_mode=True),
    "3/1": MaxPool((2, 3, 7, 7), (3, 3), 1, 1),
    "7/1": MaxPool((1, 19, 9, 21), (7, 7), 1, 3),
    "dilated, unbatched": MaxPool((19, 9, 23), (3, 2), 1, 1, (2, 3)),
    "gaps": MaxPool((2, 3, 201), (2,), 11),
    "global": MaxPool((3, 19, 4, 7, 7), (4, 7, 7)),
}
MORE_LAYERS = {
    "1x2x2": MaxPool((1, 64, 3, 6, 34), (1, 2, 2)),
    "identity": MaxPool((2, 5, 3, 4, 9), (1, 1, 1)),
    "one column": MaxPool((2, 8, 40, 1), (3, 1), 2, (1, 0), 2),
    "whole rows": MaxPool((2, 70, 9, 5), (3, 5), (2, 1), (1, 0)),
    "kernel past the input": MaxPool((2, 9, 2, 3, 4), (5, 4, 9), (1, 2, 1), (2, 2, 4)),
    "long windows": MaxPool((1, 2, 3001), (160,), 100, 7),
    **{f"{n}/{n}": MaxPool((2, 4, n + 1, 18 * n), (n, n)) for n in range(3, 10)},
}


def check_against_pytorch(layer, dtype=FLOAT32, layout="first", run=Case.run_guarded, x=awkward):
    y, indices, dx = layer.in_pytorch(dtype, layout, x=x)
    forward = layer.forward(dtype, layout, x=x)
    for planned in forward.plans() + forward.but(return_indices=False).plans():
        found, *where = run(planned)
        assert_equal_values(found, y, summary(planned))
        assert (np.signbit(widened(found)) == np.signbit(y))[y == 0].all()
        assert all(np.array_equal(array, indices) for array in where), summary(planned)
    gradient = layer.gradient(dtype, layout, x=x)
    results = [run(planned)[0] for planned in gradient.plans()]
    assert_accurate(results[0], dx, context=summary(gradient))
    assert all(same_bits([result], results[:1]) for result in results)


@pytest.mark.parametrize("name", LAYERS)
def test_matches_pytorch(name, layout):
    check_against_pytorch(LAYERS[name], layout=layout)


@pytest.mark.parametrize(
    ("choice", "dtype"), [({}, BFLOAT16), ({"lanes": 4}, FLOAT16)], ids=["native", "4 lanes"]
)
def test_half_types_and_narrow_vectors(choice, dtype, layout):
    with target.use(**choice):
        for name in "3/2", "global":
            check_against_pytorch(LAYERS[name], dtype, layout)


@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_outside_the_arrays_is_touched(at_end, layout):
    for layer in LAYERS.values():
        check_against_pytorch(layer, layout=layout, run=lambda case: run_walled(case, at_end))


@pytest.mark.parametrize("seed", range(12))
def test_random_layers(seed):
    check_against_pytorch(MaxPool.random(seed), layout=LAYOUTS[seed % 2])


@pytest.mark.parametrize("seed", range(100, 130))
def test_the_reference_matches_pytorch(seed):
    layer, layout = MaxPool.random(seed), LAYOUTS[seed % 2]
    y, indices, dx = layer.in_pytorch(layout=layout, x=awkward)
    found, where = layer.forward(layout=layout, x=awkward).reference()
    assert_equal_values(found, y)
    np.testing.assert_array_equal(where, indices, strict=True)
    assert_accurate(*layer.gradient(layout=layout, x=awkward).reference(), dx)


@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_is_adjoint_to_the_forward_and_to_the_lookup(name, layout):
    forward, gradient = LAYERS[name].forward(layout=layout), LAYERS[name].gradient(layout=layout)
    y, indices = forward.run()
    assert_adjoint(forward["x"], y, gradient["grad_output"], *gradient.run())
    arguments = {key: it for key, it in forward.arguments.items() if key != "return_indices"}
    assert same_bits(Case(_max_pool_lookup, arguments | {"indices": indices}).run_guarded(), [y])


@pytest.mark.parametrize(
    "x",
    [(1, 19, 2, 3, 9001), (1, 19, 2, 1001, 37), (1, 19, 301, 3, 37), (1, 1030, 4, 5, 37)],
    ids=str,
)
def test_more_than_one_task(x, layout):
    check_against_pytorch(MaxPool(x, (3, 3, 3), 2, 1), layout=layout)


def test_the_gradient_is_accurate_where_thousands_of_windows_share_a_winner(layout):
    layer = MaxPool((1, 2, 4000), (4001,), 1, 2000)
    check(layer.gradient(layout=layout, x=constant(1), grad_output=constant(0.1)))


@pytest.mark.stress
@pytest.mark.parametrize("name", TARGETS)
def test_every_target_and_type(name, dtype, layout):
    with target.use(**TARGETS[name]):
        for layer in (LAYERS | MORE_LAYERS).values():
            for at_end in False, True:
                check_against_pytorch(layer, dtype, layout, lambda case: run_walled(case, at_end))  # noqa: B023


@pytest.mark.stress
def test_sizes_around_every_vector_edge(variant):
    for size, other in zip(EDGES, np.roll(EDGES, 9).tolist(), strict=True):
        check_against_pytorch(MaxPool((2, other, 4, 2 * size), (2, 2)), **variant)
        check_against_pytorch(MaxPool((2, other, 3, size), (3, 3), 1, 1), **variant)
        check_against_pytorch(MaxPool((4, other, size), (size,)), **variant)


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(1000, 1200))
def test_many_random_layers(seed):
    with threads(3):
        check_against_pytorch(MaxPool.random(seed), TYPES[seed % 3], LAYOUTS[seed % 2])


@pytest.mark.stress
@pytest.mark.parametrize("window", [((2, 2),), ((3, 3), 2, 1), ((3, 3), 1, 1)], ids=str)
def test_results_that_are_large_enough_to_bypass_the_cache(window, layout):
    layer = MaxPool((1, 32, 512, 544), *window)
    for run in Case.run, Case.run_guarded:
        check_against_pytorch(layer, layout=layout, run=run)
