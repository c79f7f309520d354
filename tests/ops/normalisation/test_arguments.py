"""GroupNorm+Swish's argument rules."""

import itertools
import math

import numpy as np
import pytest

from tests.support.checks import assert_refused, check, same_bits
from tests.support.data import BFLOAT16, FLOAT16, FLOAT32
from tests.support.layers import Norm

LAYER = Norm((2, 6, 5, 7), 3)


@pytest.mark.parametrize("rank", range(2, 9))
def test_every_format_name_at_every_rank(rank, direction, layout):
    case = direction(Norm((2, 8, *(3, 2, 1, 2, 1, 2)[: rank - 2]), 2), layout=layout)
    check(case)
    names = ("NCL", "NCDHW", "ND", None) if layout == "first" else ("NLC", "NDHWC")
    for name in names:
        assert same_bits(case.but(data_format=name).run(), case.run())


@pytest.mark.parametrize("shape", [(6,), (2, 6, 1, 1, 1, 1, 1, 1, 1)], ids=str)
def test_x_has_two_to_eight_axes(shape, direction):
    assert_refused(direction(LAYER).but(x=np.ones(shape, FLOAT32)), "x", shape, "2 to 8")


def test_parameters_may_be_absent_and_their_gradients_unwanted(layout):
    case = LAYER.gradient(layout=layout)
    for gamma, beta, dgamma, dbeta in itertools.product([True, False], repeat=4):
        parameters = {"gamma": case["gamma"] if gamma else None}
        parameters |= {"beta": case["beta"] if beta else None}
        varied = case.but(**parameters, dgamma_is_require=dgamma, dbeta_is_require=dbeta)
        given = [result is not None for result in varied.run()]
        assert given == [True, gamma and dgamma, beta and dbeta]
        check(varied)
        check(LAYER.forward(layout=layout).but(**parameters))


@pytest.mark.parametrize("wide", [["gamma"], ["beta"], ["gamma", "beta"]], ids=str)
def test_each_parameters_gradient_takes_its_type(wide, layout):
    case = LAYER.gradient(BFLOAT16, layout).map(lambda array: array.astype(FLOAT32), wide)
    check(case)
    assert [r.dtype for r in case.run()] == [BFLOAT16, case["gamma"].dtype, case["beta"].dtype]


@pytest.mark.parametrize("names", [["mean"], ["rstd"], ["mean", "rstd"]], ids=str)
def test_statistics_may_be_flat_or_in_xs_type(names, layout):
    case = LAYER.gradient(FLOAT16, layout)
    assert same_bits(case.map(np.ravel, names).run(), case.run())
    check(case.map(lambda array: array.astype(FLOAT16), names))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_groups", 0),
        ("num_groups", -3),
        ("num_groups", 4),
        ("num_groups", 12),
        ("num_groups", 3.0),
        ("swish_scale", math.nan),
        ("swish_scale", math.inf),
        ("swish_scale", "1"),
        ("activate", None),
        ("gamma", np.ones(5, FLOAT32)),
        ("gamma", np.ones((1, 6), FLOAT32)),
        ("beta", np.ones(3, FLOAT32)),
    ],
)
def test_bad_arguments(name, value, direction):
    assert_refused(direction(LAYER).but(**{name: value}), name)


@pytest.mark.parametrize("eps", [-1e-5, math.nan, math.inf, None])
def test_bad_eps(eps):
    assert_refused(LAYER.forward().but(eps=eps), "eps", eps)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dy", np.ones((2, 6, 7, 5), FLOAT32)),
        ("mean", np.ones((3, 2), FLOAT32)),
        ("mean", None),
        ("rstd", np.ones(5, FLOAT32)),
        ("dgamma_is_require", "no"),
        ("dbeta_is_require", 2),
    ],
)
def test_bad_arguments_of_the_gradient(name, value):
    assert_refused(LAYER.gradient().but(**{name: value}), name)
