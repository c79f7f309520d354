"""Operations across lanes, partial vectors and the sigmoid."""

import numpy as np

from gradkernels._cpu import lanes as across
from gradkernels._cpu.indexing import vectors
from gradkernels._cpu.sigmoid import TO_POWER, sigmoid_of_power


def square(lanes):
    return np.random.default_rng(0).permutation(lanes**2).reshape(lanes, -1).astype(np.float32)


def rows_of(memory, lanes):
    return [memory.load(row * lanes) for row in range(lanes)]


def test_transpose(lanes, run):
    def body(source, result):
        for row, vector in enumerate(across.transpose(rows_of(source, lanes))):
            result.store(row * lanes, vector)

    run(body, values := square(lanes), result := np.zeros_like(values))
    np.testing.assert_array_equal(result, values.T)


def test_totals(lanes, run):
    def body(source, one_by_one, together):
        for row, vector in enumerate(rows_of(source, lanes)):
            one_by_one[row] = across.total(vector)
        together.store(0, across.totals(rows_of(source, lanes)))

    run(body, values := square(lanes), *(results := np.zeros((2, lanes), np.float32)))
    np.testing.assert_array_equal(results, [values.sum(axis=1)] * 2)


def test_permute(lanes, run):
    def body(source, picks, result):
        result.store(0, across.permute(source.load(0), picks.load(0)))

    picks = np.random.default_rng(1).integers(0, lanes, lanes, np.int32)
    run(body, values := square(lanes)[0], picks, result := np.zeros(lanes, np.float32))
    np.testing.assert_array_equal(result, values[picks])


def test_a_partial_vector_touches_only_its_first_lanes(lanes, dtype, run):
    def body(source, loaded, stored, count):
        loaded.store(0, source.load(0, count))
        stored.store(0, source.load(0), count)

    values = np.arange(1, lanes + 1).astype(dtype)
    for count in range(lanes + 1):
        loaded, stored = np.full((2, lanes), -1, dtype)
        run(body, values, loaded, stored, count)
        assert loaded.tolist() == [*range(1, count + 1), *[0] * (lanes - count)]
        assert stored.tolist() == [*range(1, count + 1), *[-1] * (lanes - count)]


def _sigmoids(powers, result, size):
    for offset, count in vectors(size):
        result.store(offset, sigmoid_of_power(powers.load(offset, count)), count)


def test_the_sigmoid_is_accurate_far_into_its_tail(lanes, run):
    powers = (np.linspace(-80, 80, 100_003) * TO_POWER).astype(np.float32)
    run(_sigmoids, powers, result := np.zeros_like(powers), powers.size)
    np.testing.assert_allclose(result, 1 / (1 + np.exp2(powers.astype(np.float64))), rtol=2e-6)


def test_the_sigmoid_saturates_and_keeps_nan(lanes, run):
    large = np.geomspace(200, 3e38, 1001)
    powers = np.array([*large, *-large, np.nan], np.float32)
    run(_sigmoids, powers, result := np.zeros_like(powers), powers.size)
    np.testing.assert_array_equal(result, [0] * 1001 + [1] * 1001 + [np.nan])
