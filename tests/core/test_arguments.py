"""The argument rules that every operator shares."""

import inspect

import numpy as np
import pytest
import torch

import gradkernels as gk
from tests.support import storage
from tests.support.checks import assert_refused, refuses, same_bits
from tests.support.data import BFLOAT16, FLOAT16, FLOAT32, to_torch, widened
from tests.support.examples import SMALL, every_operator, small, with_a_format

_CONV = "strides, pads, dilations=(1, 1, 1, 1, 1), groups=1, data_format='NDHWC', *"
_CONV_2D = "strides, pads, dilations=(1, 1, 1, 1), groups=1, data_format='NHWC', *"
_POOL = (
    "kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, "
    "divisor_override=None"
)
_RESIZE = "align_corners=False, scales=None, data_format='NCHW', *, antialias=False"
SIGNATURES = {
    "conv2d": f"x, filter, {_CONV_2D}, bias=None, filter_format=None",
    "conv2d_backprop_filter": f"x, filter_size, out_backprop, {_CONV_2D}, filter_format=None",
    "conv2d_backprop_input": f"input_size, filter, out_backprop, {_CONV_2D}, filter_format=None",
    "conv3d": f"x, filter, {_CONV}, bias=None, filter_format=None",
    "conv3d_backprop_filter": f"x, filter_size, out_backprop, {_CONV}, filter_format=None",
    "conv3d_backprop_input": f"input_size, filter, out_backprop, {_CONV}, filter_format=None",
    "avg_pool2d": f"x, {_POOL}, data_format='NCHW', *",
    "avg_pool2d_grad": f"grad_output, x, {_POOL}, data_format='NCHW', *",
    "avg_pool3d": f"x, {_POOL}, data_format='NCDHW', *",
    "avg_pool3d_grad": f"grad_output, x, {_POOL}, data_format='NCDHW', *",
    "resize_bicubic": f"image, size, {_RESIZE}",
    "resize_bicubic_grad": f"grads, original_image, {_RESIZE}",
    "group_norm_swish": (
        "x, gamma, beta, num_groups, data_format='NCHW', eps=1e-05, swish_scale=1.0, *, "
        "activate=True"
    ),
    "group_norm_swish_grad": (
        "dy, mean, rstd, x, gamma, beta, num_groups, data_format='NCHW', swish_scale=1.0, "
        "dgamma_is_require=True, dbeta_is_require=True, *, activate=True"
    ),
}


@pytest.mark.parametrize("operator", SIGNATURES)
def test_signature(operator):
    parameters = inspect.signature(getattr(gk, operator)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == f"({SIGNATURES[operator]}, out=None, implementation=None)"


def test_the_error_is_a_value_error():
    assert issubclass(gk.InvalidArgumentError, ValueError)


@every_operator
def test_result_types(operator, dtype):
    expected = {
        "conv2d_backprop_filter": [FLOAT32],
        "conv3d_backprop_filter": [FLOAT32],
        "group_norm_swish": [dtype, FLOAT32, FLOAT32],
        "group_norm_swish_grad": [dtype] * 3,
        "norm": [dtype, FLOAT32, FLOAT32, FLOAT32],
        "norm_grad": [dtype] * 4,
    }
    results = SMALL[operator](dtype).run()
    assert [result.dtype for result in results] == expected.get(operator, [dtype])


@pytest.mark.parametrize("kind", [np.asarray, to_torch])
@every_operator
def test_float64_is_refused_with_a_pointer_to_the_reference(operator, kind):
    case = SMALL[operator]().map(kind)
    for name in case.arrays:
        with refuses(name, "float64", "gradkernels.reference"):
            case.map(lambda array: kind(widened(array)), [name]).run()


NOT_FLOAT_ARRAYS = {
    "integers": lambda array: array.astype(np.int32),
    "uint8": lambda array: np.ones(array.shape, np.uint8),
    "complex": lambda array: array.astype(np.complex64),
    "list": np.ndarray.tolist,
    "masked": np.ma.masked_array,
}


@pytest.mark.parametrize("fault", NOT_FLOAT_ARRAYS)
@every_operator
def test_inputs_must_be_float_arrays(operator, fault):
    case = SMALL[operator]()
    for name in case.arrays:
        assert_refused(case.map(NOT_FLOAT_ARRAYS[fault], [name]), name)


@every_operator
def test_inputs_share_one_type_and_one_kind(operator):
    case = SMALL[operator](FLOAT16)
    for name in list(case.arrays)[1:]:
        with refuses(name, "bfloat16", "be float16"):
            case.map(lambda array: array.astype(BFLOAT16), [name]).run()
        assert_refused(case.map(to_torch, [name]), name, "NumPy", "torch")


@every_operator
def test_only_bias_parameters_and_statistics_may_be_wider(operator):
    case = SMALL[operator](FLOAT16)
    for name in list(case.arrays)[1:]:
        wider = case.map(lambda array: array.astype(FLOAT32), [name])
        if name in ("bias", "gamma", "beta", "slopes", "mean", "rstd"):
            assert same_bits(wider.run()[:1], case.run()[:1])
        else:
            with refuses(name, "float32", "be float16"):
                wider.run()


@pytest.mark.parametrize("operator", [name for name in SMALL if "backprop_filter" not in name])
def test_hifloat8_is_for_the_filter_gradient_only(operator):
    case = SMALL[operator]().map(gk.hifloat8.encode)
    with refuses(next(iter(case.arrays)), "hifloat8"):
        case.run()


@every_operator
def test_tensors_without_plain_cpu_memory_are_refused(operator):
    case = SMALL[operator]().map(to_torch)
    first = next(iter(case.arrays))
    with refuses(first):
        case.map(lambda tensor: tensor.to("meta")).run()
    assert_refused(case.map(torch.Tensor.to_sparse, [first]), first)


@with_a_format
def test_format_names_are_case_insensitive(operator, layout):
    case = SMALL[operator](layout=layout)
    assert same_bits(case.but(data_format=case["data_format"].lower()).run(), case.run())


@pytest.mark.parametrize("value", ["CHWN", "", 3])
@with_a_format
def test_an_unknown_format_is_refused_with_the_known_ones(operator, value):
    case = SMALL[operator]()
    assert_refused(case.but(data_format=value), "data_format", repr(value), case["data_format"])


INTEGER_LISTS = {
    "list": list,
    "int32": lambda values: np.array(values, np.int32),
    "int64": lambda values: np.array(values, np.int64),
    "scalars": lambda values: [np.int64(value) for value in values],
    "tensor": torch.tensor,
    "torch.Size": torch.Size,
}


def integer_lists(case):
    return [name for name, value in case.arguments.items() if isinstance(value, tuple)]


@pytest.mark.parametrize("form", INTEGER_LISTS)
@every_operator
def test_integer_lists_take_any_form(operator, form):
    case = SMALL[operator]()
    changes = {name: INTEGER_LISTS[form](case[name]) for name in integer_lists(case)}
    assert same_bits(case.but(**changes).run(), case.run())


@pytest.mark.parametrize("item", [1.0, True, "1", None, -1, 2**64], ids=repr)
@every_operator
def test_integer_lists_hold_integers_in_range(operator, item):
    case = SMALL[operator]()
    case.reference()  # An equal call that is valid must not excuse this one.
    for name in integer_lists(case):
        assert_refused(case.but(**{name: (item, *case[name][1:])}), name, repr(item))


@every_operator
def test_integer_lists_have_the_right_length(operator):
    case = SMALL[operator]()
    for name in integer_lists(case):
        assert_refused(case.but(**{name: (*case[name], 1, 1)}), name)


@pytest.mark.parametrize("kind", [np.asarray, to_torch])
@every_operator
def test_an_empty_batch_gives_empty_results_and_zero_parameter_gradients(operator, kind, layout):
    case = small(batch=0)[operator](layout=layout)
    expected = case.reference()
    outs = [kind(storage.nans(result.shape, FLOAT32)) for result in expected]
    for results in (case.map(kind).run(), case.map(kind).writing_to(outs).run()):
        assert [tuple(result.shape) for result in results] == [e.shape for e in expected]
        assert not any(widened(result).any() for result in results)
