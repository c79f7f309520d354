"""Honest implementations pass, and broken ones are caught and named."""

import functools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import gradkernels as gk
from gradkernels import reference, testing
from gradkernels._conformance import judging
from gradkernels._conformance.case import GRADIENTS, operators, widened
from gradkernels._core.dtypes import DType
from gradkernels._ops.resampling import reference as resampling
from tests.support.checks import refuses

FILTER, POOL, BICUBIC, NORM = GRADIENTS


def complaint(function, case):
    try:
        testing.check(function, case)
    except AssertionError as error:
        return str(error)
    return None


@pytest.mark.parametrize("count", [2, pytest.param(50, marks=pytest.mark.stress)])
@pytest.mark.parametrize("operator", operators())
def test_our_kernels_raise_no_alarm(operator, count):
    for case in testing.cases(operator, count, seed=1):
        testing.check(getattr(gk, operator), case)


@pytest.mark.parametrize("operator", GRADIENTS)
def test_one_wrong_element_one_nan_and_three_percent_fail(operator):
    random = np.random.default_rng(0)
    for case in testing.cases(operator, 30):
        standards = judging.standards(case)
        for name, right in case.expected.items():
            finite = np.flatnonzero(np.isfinite(right))
            at, typical = random.choice(finite), np.sqrt(np.mean(right.flat[finite] ** 2))
            one, nan = right.copy(), right.copy()
            one.flat[at] += 0.1 * max(typical, abs(right.flat[at]))
            nan.flat[at] = np.nan
            assert not standards[name].admits(right * 1.03), case
            for wrong in one, nan:
                assert np.flatnonzero(standards[name].wrong(wrong)).tolist() == [at], case
        answer = tuple((case.expected | {name: one}).values())
        assert "one element" in complaint(mock.Mock(return_value=answer), case), case


def filter_gradient(add, x, out_backprop, filter_size, strides, pads, dilations, **formats):
    """Channels first, with `add` to sum each element's products along the last axis."""
    x, dy = (widened(it).astype(np.float32) for it in (x, out_backprop))
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[::2], pads[1::2], strict=True)])
    order = [formats["filter_format"].index(axis) for axis in "NCDHW"]
    dw = np.empty([filter_size[axis] for axis in order], np.float32)
    for output, channel, *taps in np.ndindex(dw.shape):
        along = zip(taps, strides[2:], dilations[2:], dy.shape[2:], strict=True)
        cells = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, s, d, n in along]
        first = output // (len(dw) // formats["groups"]) * dw.shape[1]
        dw[output, channel, *taps] = add((x[:, first + channel, *cells] * dy[:, output]).ravel())
    return dw.transpose(np.argsort(order))


ORDERS = {
    "forwards": lambda terms: terms.cumsum()[-1],
    "backwards": lambda terms: terms[::-1].cumsum()[-1],
    "pairwise": np.sum,
    "shuffled": lambda terms: np.random.default_rng(0).permutation(terms).cumsum()[-1],
    "largest first": lambda terms: terms[np.argsort(-abs(terms))].cumsum()[-1],
}


@pytest.mark.parametrize("order", ORDERS)
def test_an_honest_float32_sum_passes_in_any_order(order):
    options = {"layouts": ["first"], "dtypes": ["float32"], "kinds": ["random", "hard", "integer"]}
    small = testing.cases(FILTER, 6, **options)
    long = testing.cases(FILTER, 9, shape=[2, 1, 24, 24, 24], **options)
    for case in (*small, *long):
        testing.check(functools.partial(filter_gradient, ORDERS[order]), case)


def altered(**changes):
    """Each change is a function of the argument."""

    def broken(right, **given):
        return right(**given | {key: change(given.get(key)) for key, change in changes.items()})

    return broken


def afterwards(change):
    """Of the first output."""

    def broken(right, **given):
        results = right(**given)
        first, *others = results if isinstance(results, tuple) else [results]
        return change(first.astype(np.float64)), *others

    return broken


def at(index, change):
    def changed(array):
        array[index] = change(array[index])
        return array

    return afterwards(changed)


def as_last(array):
    return np.moveaxis(array, 1, -1).reshape(array.shape)


def taken_for_last(array):
    return np.moveaxis(array.reshape(np.moveaxis(array, 1, -1).shape), -1, 1)


def flipped(right, **given):
    return np.flip(right(**given), [given["filter_format"].index(axis) for axis in "DHW"])


def other_cubic(right, **given):
    terms = functools.partial(resampling.terms_of, cubics=(-0.5, -0.75))
    with mock.patch.object(resampling.resample, "__defaults__", (terms, True)):
        return right(**given)


def in_half(right, **given):
    return filter_gradient(lambda terms: terms.astype(np.float16).cumsum()[-1], **given)


def with_short_operands(right, **given):
    short = {key: given[key].astype(np.float16).astype(np.float32) for key in ("x", "out_backprop")}
    return right(**given | short)


def without_the_sums(right, **given):
    dx, *sums = right(**given)
    return dx, *(None if it is None else np.zeros_like(it) for it in sums)


def with_the_sums_swapped(right, **given):
    dx, dgamma, dbeta = right(**given)
    return dx, dbeta, dgamma


BROKEN = {
    "flipped filter gradient": (FILTER, flipped, "a flipped filter"),
    "swapped pads": (FILTER, altered(pads=lambda p: [p[i ^ 1] for i in range(6)]), "swapped pads"),
    "float16 sums": (FILTER, in_half, "half-precision accumulation"),
    "short operands": (FILTER, with_short_operands, "as in TF32"),
    "x read channels last": (FILTER, altered(x=taken_for_last), "x is read in the order"),
    "a mean for a sum": (FILTER, afterwards(lambda dw: dw / 2), "a constant factor of 0.5"),
    "zeros": (FILTER, afterwards(np.zeros_like), "perhaps never written: its elements are all 0"),
    "no bias": ("conv3d", altered(bias=lambda _: None), "bias is ignored"),
    "count_include_pad": (POOL, altered(count_include_pad=lambda it: not it), "count_include_pad"),
    "no divisor": (POOL, altered(divisor_override=lambda _: None), "divisor_override is ignored"),
    "written channels last": (POOL, afterwards(as_last), "a wrong layout"),
    "a channel tail": (POOL, at(np.s_[:, -1], lambda it: it + 1), "the channel tail"),
    "a border": (POOL, at(np.s_[..., 0], lambda it: it + 1), "width 0 of"),
    "poison": (POOL, afterwards(lambda dx: dx + np.nan), "or the arithmetic gives NaN"),
    "align_corners": (BICUBIC, altered(align_corners=lambda it: not it), "other align_corners"),
    "the other cubic": (BICUBIC, other_cubic, "the other cubic coefficient"),
    "antialias": (BICUBIC, altered(antialias=lambda it: not it), "the other antialias"),
    "three percent": (BICUBIC, afterwards(lambda dx: dx * 1.03), "a constant factor of 1.03"),
    "a last row left out": (BICUBIC, at(np.s_[:, :, -1], np.zeros_like), "never written there"),
    "a sign": (NORM, afterwards(np.negative), "a constant factor of -1"),
    "no Swish": (NORM, altered(activate=lambda _: False), "the other activate"),
    "swish_scale": (NORM, altered(swish_scale=lambda _: 1.0), "swish_scale is ignored"),
    "no beta": (NORM, altered(beta=lambda it: None if it is None else 0 * it), "beta is ignored"),
    "the first sample": (NORM, at(np.s_[:1], lambda it: it + 1), "one sample, number 0"),
    "swapped sums": (NORM, with_the_sums_swapped, "swapped outputs"),
    "an offset": (POOL, afterwards(lambda dx: dx + 0.5), "a constant offset of 0.5"),
    "a fill pattern": (BICUBIC, at(np.s_[:, -1], lambda it: 0 * it + 7), "never written there"),
    "big-endian": (POOL, afterwards(lambda dx: np.float32(dx).byteswap()), "big-endian"),
    "dgamma left out": (NORM, without_the_sums, "never written"),
}


@pytest.mark.parametrize(("operator", "broken", "words"), BROKEN.values(), ids=BROKEN)
def test_a_broken_implementation_is_caught_and_named(operator, broken, words):
    """A mistake need not show in every case, as swapped pads do not where they are equal."""
    function = functools.partial(broken, getattr(reference, operator))
    kinds = ["random", "edges", "tiles", "hard", "integer"]
    cases = testing.cases(operator, 10, dtypes=["float32"], layouts=["first"], kinds=kinds)
    complaints = list(filter(None, (complaint(function, case) for case in cases)))
    assert 2 * sum(words in it for it in complaints) > len(complaints), complaints


def test_precision_is_blamed_only_for_errors_of_its_size():
    attributes = {"pads": [0] * 6, "groups": 1}
    case = next(
        testing.cases(FILTER, dtypes=["float32"], shape=[600, 2, 2, 2, 2], attributes=attributes)
    )
    case = replace(case, inputs={name: np.ones_like(it) for name, it in case.inputs.items()})
    right = case.expected["dw"]
    gapped = np.where(np.arange(right.size).reshape(right.shape) % 3, right, 0)
    assert "precision" not in complaint(lambda **_: gapped, case)
    assert "sums stop at 256" in complaint(lambda **_: np.minimum(right, 256), case)


def test_precision_is_not_blamed_for_noise_that_spares_a_row():
    case = next(testing.cases(BICUBIC, dtypes=["float32"], layouts=["first"], shape=[2, 8, 9, 9]))
    right = case.expected["dx"]
    noisy = right + 0.003 * np.random.default_rng(0).standard_normal(right.shape)
    assert "precision" in complaint(lambda **_: noisy, case)
    noisy[:, :, 4] = right[:, :, 4]
    assert "precision" not in complaint(lambda **_: noisy, case)


def test_a_truncated_result_is_named():
    case = next(testing.cases(FILTER, dtypes=["bfloat16"]))
    case = replace(case, _outputs={"dw": case._outputs["dw"]._replace(dtype=DType.BFLOAT16)})
    cut = (np.float32(case.expected["dw"]).view(np.uint32) & 0xFFFF0000).view(np.float32)
    assert "truncated to bfloat16" in complaint(lambda **_: cut, case)


@pytest.mark.parametrize(
    ("operator", "shape"), [("conv2d_backprop_filter", [32, 1, 128, 128]), (NORM, [2, 4, 256, 256])]
)
def test_very_long_sums_still_tell_right_from_wrong(operator, shape):
    case = next(testing.cases(operator, dtypes=["float32"], shape=shape))
    testing.check(getattr(gk, operator), case)
    for name, standard in judging.standards(case).items():
        assert not standard.admits(1.03 * case.expected[name])


def test_a_function_may_return_tensors():
    case = next(testing.cases(POOL))
    testing.check(lambda **given: torch.from_numpy(reference.avg_pool3d_grad(**given)), case)


@pytest.mark.parametrize(
    ("result", "words"),
    [(None, "outputs dx, but got 0"), (np.zeros(1), "shape"), ("dx", "real numbers")],
)
def test_a_result_of_another_kind_fails(result, words):
    assert words in complaint(lambda **_: result, next(testing.cases(POOL)))


def test_check_refuses_its_arguments_in_the_other_order():
    with refuses("function", "callable"):
        testing.check(next(testing.cases(POOL)), gk.avg_pool3d_grad)
