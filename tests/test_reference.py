"""What all the references share. Each operator's own tests compare its values with PyTorch's."""

import inspect
import pickle

import numpy as np
import pytest
import torch

import gradkernels as gk
from tests.support import storage
from tests.support.checks import assert_all_accurate, assert_equal_values, refuses, same_bits
from tests.support.data import BFLOAT16, FLOAT16, FLOAT64, to_numpy, to_torch, widened
from tests.support.examples import DECLARED, SMALL, every_operator, small, with_a_format


def test_every_operator_has_a_reference():
    assert (
        {name for name in DECLARED if not name.startswith("_")}
        == set(SMALL)
        == set(gk.reference.__all__) - {"same_pads"}
    )


@every_operator
def test_has_the_operators_name_and_arguments(operator):
    reference = getattr(gk.reference, operator)
    assert reference.__name__ == operator
    assert inspect.signature(reference) == inspect.signature(getattr(gk, operator))
    assert pickle.loads(pickle.dumps(reference)) is reference


@every_operator
def test_any_float_type_is_widened_first(operator, dtype):
    case = SMALL[operator](dtype)
    assert {result.dtype for result in case.reference()} == {FLOAT64}
    assert same_bits(case.reference(), case.map(widened).reference())


@every_operator
def test_takes_hifloat8(operator):
    case = SMALL[operator]().map(gk.hifloat8.encode)
    expected = case.map(gk.hifloat8.decode).reference()
    assert same_bits(case.reference(), expected)
    assert same_bits(case.map(to_torch).reference(), expected)


@every_operator
def test_tensors_give_float64_tensors_without_history(operator):
    case = SMALL[operator](BFLOAT16)
    results = case.map(lambda array: to_torch(array).requires_grad_()).reference()
    assert {(result.dtype, result.requires_grad) for result in results} == {(torch.float64, False)}
    assert same_bits(results, case.reference())


@with_a_format
def test_both_formats_give_the_same_values(operator):
    first, last = (SMALL[operator](FLOAT64, layout).reference() for layout in ("first", "last"))
    assert all(result.flags.c_contiguous for result in first + last)
    assert_all_accurate([np.moveaxis(last[0], -1, 1), *last[1:]], first)


@pytest.mark.parametrize("kind", storage.READABLE)
@every_operator
def test_takes_any_storage_and_leaves_it_alone(operator, kind):
    case = SMALL[operator](FLOAT64).map(storage.READABLE[kind])
    copies = case.map(lambda array: np.array(array, FLOAT64, order="C"))
    assert_all_accurate(case.reference(), copies.reference())
    for name, array in case.arrays.items():
        assert_equal_values(array, copies[name])


@pytest.mark.parametrize("kind", [to_numpy, to_torch])
@every_operator
def test_fills_out(operator, kind, dtype):
    case = SMALL[operator]()
    expected = case.reference()
    outs = [kind(storage.sliced(storage.nans(result.shape, dtype))) for result in expected]
    results = case.map(kind).writing_to(outs).reference()
    assert all(result is out for result, out in zip(results, outs, strict=True))
    assert_all_accurate(outs, expected)


@pytest.mark.parametrize("kind", [to_numpy, to_torch])
@pytest.mark.parametrize(("dtype", "step"), [(FLOAT16, 2.0**-10), (BFLOAT16, 2.0**-7)])
def test_rounds_once_into_out(dtype, step, kind):
    near_ties = 1 + np.array([0.5, 0.5, 1.5, 1.5]) * step + np.array([1e-12, 0, -1e-12, 0])
    x = np.array([[near_ties, -near_ties]])
    out = kind(np.empty(x.shape, dtype))
    gk.reference.avg_pool2d(kind(x), 1, out=out)
    expected = 1 + np.array([1, 0, 1, 2]) * step
    assert_equal_values(out, [[expected, -expected]])


def test_refuses_a_bad_out():
    x = np.ones((1, 2, 2))
    for out in (x, np.ones((1, 2, 3)), torch.ones(1, 2, 2), gk.hifloat8.encode(x)):
        with refuses("out"):
            gk.reference.avg_pool2d(x, 1, out=out)


@every_operator
def test_ignores_implementation(operator):
    case = SMALL[operator]()
    assert same_bits(case.but(implementation="any").reference(), case.reference())


@every_operator
def test_an_empty_batch_gives_empty_results_and_zero_parameter_gradients(operator):
    results = small(batch=0)[operator]().reference()
    for result, usual in zip(results, SMALL[operator]().reference(), strict=True):
        assert result.shape in (usual.shape, (0, *usual.shape[1:]))
        assert not result.any()
