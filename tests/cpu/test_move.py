"""Copying a box between strided arrays, in each of the ways that the strides can call for."""

import itertools

import numpy as np
import pytest

from gradkernels._cpu.move import move
from gradkernels._cpu.view import View
from tests.support.data import BFLOAT16, FLOAT16, FLOAT32
from tests.support.storage import in_order

STORAGE = {
    "points": lambda sizes, dtype: np.full(sizes, -1, dtype),
    "lines": lambda sizes, dtype: in_order(np.full(sizes, -1, dtype), (0, 4, 1, 2, 3)),
}


def box_within(storage, sizes, margin, step, dtype):
    """A box with every `step`th position along the width, and the array that it is part of."""
    spans = [*sizes[:3], sizes[3] * step, sizes[4]]
    whole = STORAGE[storage]([span + 2 * margin for span in spans], dtype)
    return whole[tuple(slice(margin, margin + span) for span in spans)][:, :, :, ::step], whole


def view(box):
    return View(box, tuple(stride // box.itemsize for stride in box.strides))


@pytest.mark.parametrize("types", [(FLOAT32, FLOAT32), (BFLOAT16, FLOAT32), (FLOAT32, FLOAT16)])
def test_a_box_arrives_and_nothing_around_it_changes(lanes, types, run):
    edges = 1, 3, lanes, 2 * lanes + 1
    shapes = [(2, 2, 3, *sizes) for sizes in itertools.product(edges, edges)] + [(1, 1, 2, 515, 5)]
    for sizes, old, new, margin, step in itertools.product(
        shapes, STORAGE, STORAGE, (0, 1), (1, 2, 3, 4, 5)
    ):
        source, _ = box_within(old, sizes, margin, step, types[0])
        result, around = box_within(new, sizes, margin, 1, types[1])
        source[...] = np.random.default_rng(0).integers(0, 256, sizes)
        run(move, view(source), view(result), sizes)
        context = sizes, old, new, margin, step
        assert (result == source.astype(FLOAT32)).all(), context
        assert (around >= 0).sum() == result.size, context
