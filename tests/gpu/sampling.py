"""How much of the shared suite runs where. The interpreter takes milliseconds for each program."""

import itertools

import pytest

from tests.gpu.device import HAS_GPU
from tests.support.data import LAYOUTS, TYPES


def seeds(quick, count):
    """Parametrise over `seed`. A GPU and `make stress` run all, and others the `quick` first."""
    marks = () if HAS_GPU else pytest.mark.stress
    further = [pytest.param(seed, marks=marks) for seed in range(quick, count)]
    return pytest.mark.parametrize("seed", [*range(quick), *further])


def variants(names):
    """Parametrise over `name`, `dtype` and `layout`.

    A GPU runs the whole product, and so does `make stress`. Otherwise each name gets one pair of
    type and layout, in rotation.
    """
    pairs = [(TYPES[index % 3], LAYOUTS[index % 2]) for index in range(6)]
    parameters = [
        pytest.param(
            name,
            *pair,
            id=f"{name}-{pair[0]}-{pair[1]}",
            marks=() if HAS_GPU or pair is pairs[index % 6] else pytest.mark.stress,
        )
        for (index, name), pair in itertools.product(enumerate(names), pairs)
    ]
    return pytest.mark.parametrize(("name", "dtype", "layout"), parameters)
