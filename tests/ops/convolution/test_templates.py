"""A plan that is filled in from a template is the one that its planner would have made."""

import random

import numpy as np
import pytest

import gradkernels as gk
from gradkernels._core import dispatch
from gradkernels._core.operator import describer
from gradkernels._cpu.program import Program
from gradkernels._cpu.templates import Notes
from gradkernels._ops.convolution.cpu.recipes import Recipe
from tests.support.checks import assert_accurate


def test_notes_give_other_sizes_their_values_while_the_comparisons_hold():
    notes = Notes([10, 3])
    height, width = notes.sizes
    result = min(2 * height - width, 100) // 4 + 50 % 7
    assert notes.values_for([20, 8])[result.place] == 9
    assert notes.values_for([60, 8]) is None


@pytest.mark.parametrize("use", [hash, range, float, str, np.sqrt, lambda it: np.ones(2) * it])
def test_no_use_of_a_size_goes_unnoted(use):
    with pytest.raises(TypeError):
        use(Notes([5]).sizes[0])


def calls(seed):
    """The three directions of one random layer, at several sizes of one class."""
    draw = random.Random(seed)
    inputs, outputs, groups = draw.choice([(32, 32, 1), (3, 20, 1), (24, 24, 24), (48, 2, 1)])
    taps, stride, is_last = draw.choice([1, 3, 3]), draw.choice([1, 1, 2]), draw.random() < 0.5
    form = "NHWC" if is_last else "NCHW"

    def arranged(*sizes):
        return tuple(sizes["NCHW".index(axis)] for axis in form)

    def values(shape):
        return np.random.default_rng(seed).standard_normal(shape, np.float32)

    window = arranged(1, 1, stride, stride), (draw.choice([0, taps // 2]),) * 4
    options = {"groups": groups, "data_format": form, "filter_format": "NCHW"}
    w = values((outputs, inputs // groups, taps, taps))
    for _ in range(6):
        x = values(arranged(2, inputs, draw.randint(42, 46), draw.randint(42, 46)))
        dy = values(describer(gk.conv2d)(x, w, *window, **options).problem.results[0].shape)
        yield "conv2d", (x, w, *window), options
        yield "conv2d_backprop_input", (x.shape, w, dy, *window), options
        yield "conv2d_backprop_filter", (x, w.shape, dy, *window), options


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.stress) for n in range(6, 60))]
)
def test_a_filled_template_has_the_planners_own_bits(seed, monkeypatch):
    def results():
        dispatch.forget_plans()
        return [getattr(gk, name)(*given, **options) for name, given, options in calls(seed)]

    used, filled = [], Program.filled
    monkeypatch.setattr(Program, "filled", lambda *given: used.append(given[0]) or filled(*given))
    found = results()
    assert len(set(used)) < len(used)
    monkeypatch.setattr(Recipe, "_from_template", lambda *_: None)
    assert all(map(np.array_equal, found, results()))
    for result, (name, given, options) in list(zip(found, calls(seed), strict=True))[-3:]:
        assert_accurate(result, getattr(gk.reference, name)(*given, **options))
    dispatch.forget_plans()
