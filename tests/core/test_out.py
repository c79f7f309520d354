"""`out=`."""

import numpy as np
import pytest
import torch

import gradkernels as gk
from tests.support import storage
from tests.support.checks import assert_all_accurate, refuses, same_bits
from tests.support.data import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, to_numpy, to_torch, widened
from tests.support.examples import SMALL, every_operator


def nan_outs(case, dtype=FLOAT32):
    return [storage.nans(port.shape, dtype) for port in case.describe().problem.results]


def out_name(outs, index=0):
    return "out" if len(outs) == 1 else f"out[{index}]"


@pytest.mark.parametrize("kind", [to_numpy, to_torch])
@every_operator
def test_is_filled_and_returned(operator, kind, layout):
    case = SMALL[operator](layout=layout).map(kind)
    outs = [kind(out) for out in nan_outs(case)]
    results = case.writing_to(outs).run()
    assert all(result is out for result, out in zip(results, outs, strict=True))
    assert same_bits(outs, case.run())


@pytest.mark.parametrize(
    ("dtype", "out_type", "layout"),
    [(BFLOAT16, FLOAT32, "first"), (FLOAT32, FLOAT16, "last"), (FLOAT16, BFLOAT16, "first")],
    ids=str,
)
@every_operator
def test_sets_the_results_type(operator, dtype, out_type, layout):
    case = SMALL[operator](dtype, layout)
    for planned in case.plans():
        assert_all_accurate(planned.writing_to(nan_outs(case, out_type)).run(), case.reference())


@pytest.mark.parametrize("kind", storage.WRITABLE)
@every_operator
def test_may_have_any_strides(operator, kind):
    case = SMALL[operator]()
    outs = [storage.WRITABLE[kind](out) for out in nan_outs(case)]
    assert_all_accurate(case.writing_to(outs).run(), case.reference())


@every_operator
def test_may_have_another_layout_than_the_inputs(operator, layout):
    case = SMALL[operator](layout=layout).stored("last" if layout == "first" else "first")
    for planned in case.writing_to(nan_outs(case)).plans():
        assert_all_accurate(planned.writing_to(nan_outs(case)).run(), case.reference())


@every_operator
def test_gaps_are_left_alone(operator):
    case = SMALL[operator]()
    wide = [np.full((*out.shape, 2), 7, FLOAT32) for out in nan_outs(case)]
    case.writing_to([array[..., 0] for array in wide]).run()
    assert all((array[..., 1] == 7).all() for array in wide)


@pytest.mark.parametrize("operator", ["group_norm_swish", "group_norm_swish_grad"])
@pytest.mark.parametrize("given", range(3))
def test_none_in_a_tuple_is_allocated(operator, given):
    case = SMALL[operator]()
    outs = [out if index == given else None for index, out in enumerate(nan_outs(case))]
    results = case.writing_to(outs).run()
    assert results[given] is outs[given]
    assert same_bits(results, case.run())


def test_several_results_need_a_tuple_with_nothing_unasked_for():
    case = SMALL["group_norm_swish_grad"]()
    outs = nan_outs(case)
    for out in (outs[0], tuple(outs[:2])):
        with refuses("out", "tuple of 3"):
            case.but(out=out).run()
    with refuses("out[1]", "None"):
        case.but(dgamma_is_require=False).writing_to(outs).run()
    with refuses("out[2]", "overlap out[1]"):
        case.writing_to([outs[0], outs[1], outs[1]]).run()


BAD_OUTS = {
    "shape": lambda out: np.empty((*out.shape[:-1], out.shape[-1] + 1), FLOAT32),
    "rank": lambda out: out[np.newaxis],
    "float64": lambda out: out.astype(FLOAT64),
    "integers": lambda out: out.view(np.int32),
    "hifloat8": gk.hifloat8.encode,
    "tensor": to_torch,
    "list": lambda out: out.tolist(),
    "read-only": storage.read_only,
    "overlapping itself": lambda out: np.lib.stride_tricks.as_strided(out, None, (0,) * out.ndim),
}


@pytest.mark.parametrize("fault", BAD_OUTS)
@every_operator
def test_a_bad_out_is_refused_before_anything_is_written(operator, fault):
    case = SMALL[operator]()
    outs = nan_outs(case)
    with refuses(out_name(outs, len(outs) - 1)):
        case.writing_to([*outs[:-1], BAD_OUTS[fault](outs[-1])]).run()
    assert all(np.isnan(out).all() for out in outs)


@pytest.mark.parametrize("kind", [to_numpy, to_torch])
@every_operator
def test_must_not_overlap_an_input_by_even_one_element(operator, kind):
    case = SMALL[operator]()
    outs = nan_outs(case)
    for name, array in case.arrays.items():
        memory = np.zeros(array.size + outs[0].size, FLOAT32)
        moved = memory[: array.size].reshape(array.shape)
        moved[...] = array
        shared = case.but(**{name: moved}).map(kind)
        rest = [None] * (len(outs) - 1)
        overlapping = kind(memory[array.size - 1 : -1].reshape(outs[0].shape))
        with refuses(out_name(outs), f"overlap {name}"):
            shared.writing_to([overlapping, *rest]).run()
        adjacent = kind(memory[array.size :].reshape(outs[0].shape))
        assert same_bits(shared.writing_to([adjacent, *rest]).run(), case.run())


def test_may_interleave_with_an_input():
    memory = np.arange(96, dtype=FLOAT32).reshape(2, 4, 6, 2)
    gk.avg_pool2d(memory[..., 0], 1, out=memory[..., 1])
    np.testing.assert_array_equal(memory[..., 1], np.arange(0, 96, 2).reshape(2, 4, 6))


def test_must_not_require_grad():
    with refuses("out", "grad"):
        gk.avg_pool2d(torch.ones(1, 2, 2), 1, out=torch.ones(1, 2, 2, requires_grad=True))


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    weight, out = torch.ones(1, 2, 2, requires_grad=True), torch.zeros(1, 2, 2)
    loss = (weight * out).sum()
    gk.avg_pool2d(torch.ones(1, 2, 2), 1, out=out)
    assert widened(out).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
