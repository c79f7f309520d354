"""GroupNorm+Swish of kinds that other libraries have got wrong."""

import numpy as np
import pytest

from tests.support import storage
from tests.support.checks import assert_accurate, assert_all_accurate, assert_refused, check
from tests.support.data import BFLOAT16, FLOAT32, constant, normal, with_value
from tests.support.layers import Norm


def check_chain(layer, vary=lambda case: case, **options):
    """Each direction alone, then the gradient on the forward's own statistics."""
    forward, gradient = vary(layer.forward(**options)), vary(layer.gradient(**options))
    check(forward)
    check(gradient)
    (_, mean, rstd), (_, true_mean, true_rstd) = forward.run(), forward.reference()
    results = gradient.but(mean=mean, rstd=rstd).run()
    expected = gradient.but(mean=true_mean, rstd=true_rstd).reference()
    rounded_mean = 2e-7 * np.max(np.abs(true_mean) * true_rstd, initial=0)
    assert_all_accurate(results, expected, further=rounded_mean)
    return results


@pytest.mark.parametrize(("mean", "side"), [(100, 16), (1000, 16), (1000, 48), (10_000, 16)])
def test_a_large_mean(mean, side, layout):
    layer = Norm((2, 8, side, side), 2)
    check_chain(layer, lambda case: case.stored(layout), x=normal(mean, 1))


def test_zero_variance(layout):
    check_chain(Norm((2, 8, 9, 9), 2), layout=layout, x=constant(37.3))


def test_parameter_gradients_wanted_or_not(layout):
    case = Norm((2, 8, 5, 5), 2).gradient(x=normal()).stored(layout)
    check(case)
    check(case.but(dgamma_is_require=False, dbeta_is_require=False))


def test_no_parameters():
    check_chain(Norm((2, 8, 3, 4, 5), 4), lambda c: c.stored("last").but(gamma=None, beta=None))


def test_beta_alone():
    check_chain(Norm((2, 8, 5, 5), 4), lambda case: case.but(gamma=None))


def test_one_element_a_group_has_exactly_no_gradient(layout):
    dx, dgamma, _ = check_chain(Norm((3, 6, 1, 1), 6), layout=layout, x=normal(0, 10))
    assert not dx.any()
    assert not dgamma.any()


@pytest.mark.parametrize("gamma", [300, 1e6])
def test_a_saturated_sigmoid_stays_finite(gamma, layout):
    check_chain(Norm((2, 8, 5, 5), 2), layout=layout, gamma=constant(gamma))


def test_swish_at_minus_infinity_is_nan_or_its_limit():
    layer, beta = Norm((2, 4, 3, 3), 2), with_value(0, -np.inf)
    forward, gradient = layer.forward(beta=beta), layer.gradient(beta=beta)
    y, dx = forward.run()[0], gradient.run()[0]
    assert (np.isnan(y[:, 0]) | (y[:, 0] == 0)).all()
    assert_accurate(y[:, 1:], forward.reference()[0][:, 1:])
    assert_accurate(dx[:, 2:], gradient.reference()[0][:, 2:])


def test_a_variance_beyond_float32s_range(layout):
    check_chain(Norm((2, 4, 5, 5), 2), layout=layout, x=normal(0, 1e20))


@pytest.mark.parametrize("parameter_type", [BFLOAT16, FLOAT32], ids=str)
def test_bfloat16_keeps_its_statistics_in_float32(parameter_type, layout):
    def with_parameters(case):
        return case.map(lambda array: array.astype(parameter_type), ["gamma", "beta"])

    layer = Norm((2, 8, 16, 16), 2)
    check_chain(layer, with_parameters, dtype=BFLOAT16, layout=layout, x=normal(30, 1))


def test_x_and_dy_in_different_layouts():
    check_chain(Norm((2, 6, 3, 4, 5), 3), lambda case: case.stored("last", ["x"]))


@pytest.mark.parametrize("swish_scale", [1.702, 0.0])
def test_other_swish_scales(swish_scale):
    check_chain(Norm((2, 6, 7), 3, swish_scale))


@pytest.mark.parametrize("x", [(0, 4, 3, 3), (2, 4, 0, 3)], ids=str)
def test_no_elements_give_zero_parameter_gradients(x, layout):
    layer = Norm(x, 2)
    assert layer.forward(layout=layout).run()[0].size == 0
    dx, dgamma, dbeta = layer.gradient(layout=layout).run_guarded()
    assert (dx.size, dgamma.tolist(), dbeta.tolist()) == (0, [0] * 4, [0] * 4)


def test_a_batch_stride_beyond_int32():
    check_chain(Norm((2, 4, 4, 4), 2), lambda c: c.map(storage.far_batch, ["x"]), dtype=BFLOAT16)


@pytest.mark.parametrize(("channels", "groups"), [(4, 0), (6, 4)])
def test_groups_that_do_not_divide_the_channels(channels, groups, direction):
    case = direction(Norm((2, channels, 3), 2))
    assert_refused(case.but(num_groups=groups), "num_groups", groups)


def test_an_outlier_as_a_groups_first_element(layout):
    fill = with_value((0, 0, 0), 1e5, normal(0.0015, 0.001))
    check(Norm((1, 2, 2**21), 1).forward(layout=layout, x=fill))
