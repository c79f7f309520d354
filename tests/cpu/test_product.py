"""The matrix product, exactly on small integers, around the edges of its register tiles."""

import itertools

import numpy as np
import pytest

from gradkernels._cpu.ahead import Ahead
from gradkernels._cpu.indexing import ceil_div, outer_sum, round_up
from gradkernels._cpu.product import (
    ROW_MULTIPLE,
    SHORT_SUM,
    Arithmetic,
    Gathered,
    Lanes,
    Panels,
    Product,
    multiply,
    panel_width,
)


def in_panels(matrix, width):
    """A matrix of (rows, columns, lanes) as (panels, rows, width, lanes), padded with NaN."""
    rows, columns, lanes = matrix.shape
    padded = np.full((rows, ceil_div(columns, width) * width, lanes), np.nan, np.float32)
    padded[:, :columns] = matrix
    return padded.reshape(rows, -1, width, lanes).swapaxes(0, 1).copy()


def panels(array):
    return Panels(array, *(stride // array.itemsize for stride in array.strides[:3]))


@pytest.mark.parametrize("fresh", [True, False])
@pytest.mark.parametrize("along", Lanes)
def test_the_product_overwrites_or_adds_to_its_result(lanes, along, fresh, run):
    rng = np.random.default_rng(0)

    def integers(*shape):
        return rng.integers(-3, 4, shape).astype(np.float32)

    addresses = np.arange(150 + SHORT_SUM)
    left_lanes, right_lanes = (1 if along is s else lanes for s in (Lanes.COLUMNS, Lanes.ROWS))
    for rows, columns, depth in itertools.product(
        (1, 2, 4, 6, 8, 10, 19), (1, 2, 3, 4, 5, 9), (1, 7, SHORT_SUM, 2 * SHORT_SUM + 1)
    ):
        memory, starts, steps = integers(800), *(rng.integers(0, 290, n) for n in (rows, depth))
        left = memory[outer_sum([starts, steps, np.zeros(columns, int), np.arange(left_lanes)])]
        left = left.reshape(rows, depth, columns, left_lanes)
        right = integers(depth, columns, right_lanes)
        before = integers(round_up(rows, ROW_MULTIPLE), columns, lanes)
        expected = np.einsum("rkcl,kcl->rcl", left, right) + (0 if fresh else before[:rows])

        width = panel_width(along, columns)
        result = in_panels(before, width)
        factors = Gathered.of(memory, starts, steps), panels(in_panels(right, width))
        product = Product(Arithmetic(along), *factors, panels(result), width, columns=columns)
        run(multiply, product, fresh, Ahead(addresses, 150, memory.ctypes.data, 70))
        np.testing.assert_array_equal(
            result[:, :rows], in_panels(expected, width), str((rows, columns, depth))
        )
