"""What max pooling refuses, and what it makes of indices that it did not give."""

import numpy as np
import pytest

import gradkernels as gk
from gradkernels._ops.resampling.maxima.operators import _max_pool_lookup
from tests.support import storage
from tests.support.case import Case
from tests.support.checks import assert_equal_values, assert_refused, check, refuses, same_bits
from tests.support.data import BFLOAT16, FLOAT32, to_numpy, to_torch
from tests.support.max_pooling import MaxPool

LAYER = MaxPool((2, 19, 5, 37), (2, 2))
OF_MANY_TILES = MaxPool((1, 19, 150, 137), (3, 3), 2, 1)


@pytest.mark.parametrize(
    ("name", "value", "mention"),
    [
        ("kernel_size", (6, 2), "at least one window"),
        ("kernel_size", (2, 2, 2), "1 or 2"),
        ("stride", 0, "[1, "),
        ("padding", 2, "half of kernel_size"),
        ("dilation", 0, "[1, "),
        ("ceil_mode", 2, "True or False"),
    ],
)
def test_a_bad_window_is_refused(name, value, mention):
    for case in LAYER.forward(), LAYER.gradient():
        assert_refused(case.but(**{name: value}), name, mention)


def test_without_a_format_x_has_a_batch_and_its_channels_first():
    for rank in 1, 2, 3:
        x = np.ones((2, 3, *[4] * rank), FLOAT32)
        assert gk.reference.max_pool(x, 2).shape == (2, 3, *[2] * rank)
    for shape in (4, 4), (2,) * 6:
        assert_refused(
            LAYER.forward().but(x=np.ones(shape, FLOAT32), data_format=None), "x", "3 to"
        )
    assert_refused(LAYER.forward().but(x=np.ones((2, 3, 0, 4), FLOAT32)), "x", "empty")


def test_indices_are_int64_with_the_gradients_shape_and_kind():
    case = LAYER.gradient()
    for dtype in "int32", "float32":
        assert_refused(case.but(indices=case["indices"].astype(dtype)), "indices", "int64", dtype)
    assert_refused(case.but(indices=case["indices"][:1]), "indices", "shape")
    assert_refused(case.map(to_torch, ["indices"]), "indices", "NumPy")


@pytest.mark.parametrize("kind", storage.READABLE)
def test_indices_may_have_any_strides(kind):
    check(LAYER.gradient().map(storage.READABLE[kind], ["indices"]))


@pytest.mark.parametrize("kind", [to_numpy, to_torch])
def test_indices_go_to_out(kind):
    case = LAYER.forward().map(kind)
    expected = case.run()
    for attempt in Case.run, Case.reference:
        out = kind(storage.sliced(np.zeros(expected[1].shape, np.int64)))
        assert attempt(case.writing_to([None, out]))[1] is out
        assert_equal_values(out, expected[1])
    assert_refused(case.writing_to([None, expected[0]]), "out[1]", "int64")
    assert_refused(case.writing_to([expected[1], None]), "out[0]", "int64")


@pytest.mark.parametrize("layer", [LAYER, OF_MANY_TILES], ids=["small", "large"])
def test_any_cell_or_none_may_be_named(layer, layout):
    case = layer.gradient(layout=layout)
    cells, indices = np.prod(layer.x[2:]), case["indices"]
    check(case.but(indices=np.random.default_rng(0).integers(-1, cells, indices.shape)))
    for index in -1, cells - 1:
        indices.flat[0] = index
        check(case)


@pytest.mark.parametrize("index", [-2, 5 * 37, 2**31, 2**32, 2**63 - 1, -(2**63)])
def test_an_index_outside_x_is_refused(index, layout):
    gradient = LAYER.gradient(layout=layout)
    gradient["indices"].flat[gradient["indices"].argmin()] = index
    arguments = gradient.arguments | {"x": LAYER.forward(layout=layout)["x"]}
    del arguments["grad_output"]
    for case in *gradient.plans(), Case(_max_pool_lookup, arguments):
        for attempt in case.run_guarded, case.reference:
            with refuses("indices", "[0, 185)") as refusal:
                attempt()
            assert isinstance(refusal.value, IndexError)


def test_a_window_of_nothing_but_padding_has_no_winner_and_no_gradient(layout):
    case = MaxPool((2, 3, 2, 4), (2, 2), 1, (1, 0), (3, 1)).forward(layout=layout)
    check(case)
    y, indices = case.run()
    assert np.isneginf(y).all()
    assert (indices == -1).all()
    window = {key: it for key, it in case.arguments.items() if key != "return_indices"}
    assert not gk.max_pool_grad(np.ones_like(y), indices, **window).any()


def test_indices_past_2_to_the_31():
    x = storage.untouched((1, 1, 2**16 + 1, 2**15), BFLOAT16)
    x[0, 0, -1, 2**14 + 1] = 3
    for case in Case(gk.max_pool, {"x": x, "kernel_size": (1, 2)}).but(stride=2**14).plans():
        y, indices = case.but(return_indices=True).run()
        assert same_bits([y[0, 0, -1]], [np.array([0, 3], BFLOAT16)])
        assert indices[0, 0, -1].tolist() == [2**31, 2**31 + 2**14 + 1]
