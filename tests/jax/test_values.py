"""Values and gradients beside those of JAX's and Flax's own functions."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import linen
from jax import lax

import gradkernels.jax as gkj
from tests.jax.helpers import assert_close, assert_same, random, runs_kernels
from tests.support.checks import refuses


def pair(ours, theirs, *options, **named):
    return [lambda *arrays, f=f: f(*arrays, *options, **named) for f in (ours, theirs)]


@pytest.mark.parametrize("seed", range(16))
def test_any_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, groups = seed % 3 + 1, int(rng.choice([1, 1, 2, 3]))
    specs = [tuple(map(int, rng.permutation(rank + 2))) for _ in range(3)]
    x = [2, 2 * groups, *rng.integers(7, 10, rank)]
    filter = [3 * groups, 2, *rng.integers(1, 4, rank)]
    strides, spacing, dilations = rng.integers(1, 3, (3, rank)).tolist()
    padding = rng.integers(-1, 6, (rank, 2)).tolist()
    if seed % 4 < 2:
        spacing, padding = None, [padding, "SAME", "VALID", "SAME_LOWER"][seed // 4]
    elif seed % 4 == 2:
        strides, spacing[0] = [1] * rank, 3
    shapes = [np.take(it, np.argsort(spec)) for it, spec in zip((x, filter), specs, strict=False)]
    options = strides, padding, spacing, dilations, lax.ConvDimensionNumbers(*specs), groups
    assert_same(
        *pair(gkj.conv_general_dilated, lax.conv_general_dilated, *options), random(*shapes)
    )


def test_flaxs_conv_takes_it():
    (x,) = random((2, 5, 6, 7, 3))
    ours, theirs = (
        linen.Conv(4, (3, 3, 3), conv_general_dilated=it) for it in (gkj.conv_general_dilated, None)
    )
    assert_same(ours.apply, theirs.apply, (theirs.init(jax.random.key(0), x), x))


def test_half_operands_can_give_float32():
    options = {"preferred_element_type": np.float32}
    ours, theirs = pair(gkj.conv_general_dilated, lax.conv_general_dilated, (1,), "SAME", **options)
    arrays = random((2, 3, 9), (4, 3, 3), dtype=np.float16)
    assert runs_kernels(ours, *arrays)
    assert_close(ours(*arrays), theirs(*arrays))


@pytest.mark.parametrize(
    ("shapes", "dtype", "options"),
    [
        ([(4, 3, 5), (4, 3, 2)], np.float32, {"batch_group_count": 2}),
        ([(1, 2, 3, 3, 3, 3), (2, 2, 1, 1, 2, 2)], np.float32, {}),
        ([(2, 3, 5), (4, 3, 2)], np.int32, {}),
        ([(2, 3, 5), (4, 3, 2)], np.complex64, {}),
        ([(0, 3, 5), (4, 3, 2)], np.float32, {}),
    ],
)
def test_other_convolutions_go_to_jax(shapes, dtype, options):
    window = (1,) * (len(shapes[0]) - 2), "VALID"
    ours, theirs = pair(gkj.conv_general_dilated, lax.conv_general_dilated, *window, **options)
    arrays = random(*shapes, dtype=dtype)
    assert not runs_kernels(ours, *arrays)
    np.testing.assert_array_equal(ours(*arrays), theirs(*arrays))


def test_bad_arguments_get_jaxs_errors():
    with pytest.raises(ValueError, match="feature dimension"):
        gkj.conv_general_dilated(*random((2, 3, 5), (4, 2, 2)), (1,), "VALID")
    with pytest.raises(ValueError, match="Unknown resize method"):
        gkj.resize(*random((4, 4)), (5, 5), "smooth")


@pytest.mark.parametrize(
    ("before", "after", "method", "antialias", "by_kernels"),
    [
        ((2, 5, 6, 3), (2, 11, 9, 3), "cubic", True, True),
        ((2, 5, 6, 3), (2, 11, 9, 3), "cubic", False, True),
        ((2, 3, 17, 6), (2, 3, 5, 13), "bicubic", True, True),
        ((2, 3, 17, 6), (2, 3, 5, 13), "cubic-pytorch", False, True),
        ((9, 4, 7), (4, 4, 12), "linear", True, True),
        ((9, 4, 7), (4, 9, 12), "trilinear", False, True),
        ((2, 3, 4, 5, 2), (2, 6, 8, 15, 2), "nearest", True, True),
        ((2, 12, 3), (2, 6, 3), "nearest", True, False),
        ((2, 17, 3), (2, 5, 3), "cubic", False, False),
        ((2, 5, 3), (2, 9, 3), "lanczos3", True, False),
        ((2, 3, 4, 5), (3, 3, 4, 6), "linear", True, False),
    ],
)
def test_resize(before, after, method, antialias, by_kernels):
    functions = pair(gkj.resize, jax.image.resize, after, method, antialias)
    assert_same(*functions, random(before), by_kernels)


WINDOWS = [
    ((2, 6, 7, 8, 3), (2, 2, 2), (2, 2, 2), "VALID"),
    ((2, 8, 10, 3), (3, 3), (2, 2), "SAME"),
    ((9, 3), (3,), None, "SAME"),
    ((2, 2, 7, 6, 3), (2, 4), (1, 2), "SAME"),
    ((2, 7, 6, 3), (3, 2), (2, 1), [(2, 0), (0, 1)]),
]


@pytest.mark.parametrize("name", ["avg_pool", "max_pool"])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_pooling(name, window):
    shape, *options = window
    assert_same(*pair(getattr(gkj, name), getattr(linen, name), *options), random(shape))


@pytest.mark.parametrize("number", [1, 2, 4])
def test_averages_that_do_not_count_the_padding(number):
    shape, *options = WINDOWS[number]
    assert_same(*pair(gkj.avg_pool, linen.avg_pool, *options, False), random(shape), number < 3)


def test_the_first_of_equal_maxima_wins():
    functions = pair(gkj.max_pool, linen.max_pool, (3, 3), (2, 2), "SAME")
    assert_same(*functions, [random((2, 8, 9, 3))[0].round()])


@pytest.mark.parametrize("shape", [(3, 8), (2, 5, 6, 8), (2, 3, 4, 5, 8)], ids=str)
def test_group_norm(shape):
    def flaxs(x, scale, bias):
        layer = linen.GroupNorm(2, use_fast_variance=False)
        return layer.apply({"params": {"scale": scale, "bias": bias}}, x)

    arrays = random(shape, (8,), (8,))
    assert_same(lambda x, *rest: gkj.group_norm(x, 2, *rest), flaxs, arrays)
    swish = lambda x, *rest: gkj.group_norm_swish(x, 2, *rest)  # noqa: E731
    assert_same(swish, lambda *given: jax.nn.swish(flaxs(*given)), arrays)
    plain = linen.GroupNorm(2, use_bias=False, use_scale=False, use_fast_variance=False)
    assert_same(partial(gkj.group_norm, num_groups=2), partial(plain.apply, {}), arrays[:1])


def test_group_norm_refuses_what_the_operator_does():
    with refuses("num_groups"):
        gkj.group_norm(*random((2, 5, 8)), 3)
    x, scale = random((2, 5, 8), (4,))
    with refuses("scale", "shape"):
        gkj.group_norm(x, 2, scale)
