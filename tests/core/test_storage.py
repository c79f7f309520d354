"""`data_format` names the order of the axes; the memory may be laid out in any way."""

import numpy as np
import pytest
import torch

import gradkernels as gk
from tests.support import storage
from tests.support.checks import assert_accurate, assert_all_accurate, check, same_bits
from tests.support.data import BFLOAT16, FLOAT16, FLOAT32, LAYOUTS, to_numpy, to_torch
from tests.support.examples import SMALL, every_operator, with_a_format
from tests.support.layers import Pool


def assert_result_layout(case, results, layout):
    for port, result in zip(case.describe().problem.results, results, strict=True):
        assert to_numpy(result).transpose(port.order(layout == "last")).flags.c_contiguous


@pytest.mark.parametrize("kind", storage.READABLE)
@every_operator
def test_any_strides(operator, kind, layout):
    dtype = FLOAT32 if layout == "first" else BFLOAT16
    check(SMALL[operator](dtype, layout).map(storage.READABLE[kind]))


@every_operator
def test_memory_mapped_inputs(operator, tmp_path):
    case = SMALL[operator]()
    mapped = {name: storage.memory_mapped(a, tmp_path / name) for name, a in case.arrays.items()}
    assert same_bits(case.but(**mapped).run(), case.run())


@every_operator
def test_inputs_stored_differently(operator, layout):
    case = SMALL[operator](layout=layout)
    other = "last" if layout == "first" else "first"
    for name in case.arrays:
        check(case.stored(other, [name]))
        check(case.map(storage.negative, [name]))


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16])
def test_a_change_of_layout_keeps_every_value(dtype):
    """Pooling with a window of 1 copies, so the result shows what the transposition did."""
    rng = np.random.default_rng(0)
    for _ in range(30):
        shape = [int(rng.choice(it)) for it in ([1, 3], [2, 3, 16, 70], [1, 2], [1, 5], [3, 40])]
        x = (rng.standard_normal(shape) * 2.0 ** rng.integers(-20, 10, shape)).astype(dtype)
        wide = np.zeros((shape[0], *shape[2:], shape[1] + 3), dtype)
        last = np.moveaxis(wide[::-1, ..., : shape[1]], -1, 1)
        gk.avg_pool3d(x, 1, data_format="NCDHW", out=last)
        assert (last == x).all()
        assert not wide[..., shape[1] :].any()
        assert (gk.avg_pool3d(last, 1, data_format="NCDHW", out=np.empty_like(x)) == x).all()


@every_operator
def test_samples_more_than_2_to_the_31_elements_apart(operator):
    case = SMALL[operator](BFLOAT16)
    check(case.map(storage.far_batch, [case.activations[0].name]))


@pytest.mark.parametrize("memory", LAYOUTS)
@every_operator
def test_dense_memory_runs_in_place_whatever_the_label(operator, layout, memory, dtype):
    case = SMALL[operator](dtype, layout).stored(memory)
    assert case.explain().copied == ()
    results = case.run()
    assert_all_accurate(results, case.reference())
    assert_result_layout(case, results, memory)


@pytest.mark.parametrize("memory", LAYOUTS)
@every_operator
def test_the_first_activation_sets_the_results_layout(operator, layout, memory):
    case = SMALL[operator](layout=layout)
    case = case.stored(memory, [case.activations[0].name])
    assert_result_layout(case, case.run(), memory)


@with_a_format
def test_a_slice_keeps_its_layout(operator, layout):
    case = SMALL[operator](layout=layout).map(storage.cropped)
    assert_result_layout(case, case.run(), layout)


@every_operator
def test_tensors_give_tensors_with_the_same_bits(operator, dtype, layout):
    case = SMALL[operator](dtype).stored(layout)
    results, expected = case.map(to_torch).run(), case.run()
    assert all(type(result) is torch.Tensor for result in results)
    assert all(type(result) is np.ndarray for result in expected)
    assert same_bits(results, expected)
    assert_result_layout(case, results, layout)


@pytest.mark.parametrize("kind", ["fortran", "permuted", "sliced", "cropped"])
@every_operator
def test_strided_tensors(operator, kind):
    case = SMALL[operator](FLOAT16).map(storage.READABLE[kind]).map(to_torch)
    assert_all_accurate(case.run(), case.reference())


@every_operator
def test_expanded_tensors(operator):
    case = SMALL[operator]().map(lambda array: to_torch(array)[:1].expand(array.shape))
    assert_all_accurate(case.run(), case.reference())


def test_a_tensor_at_an_odd_address():
    case = Pool((2, 3, 8, 9), (2, 2)).forward()
    memory = torch.frombuffer(bytearray(case["x"].nbytes + 1), dtype=torch.float32, offset=1)
    x = memory.view(case["x"].shape).copy_(to_torch(case["x"]))
    assert same_bits(case.but(x=x).run(), case.run())


@every_operator
def test_records_no_autograd_history(operator):
    results = SMALL[operator]().map(lambda array: to_torch(array).requires_grad_()).run()
    assert not any(result.requires_grad for result in results)


@pytest.fixture(scope="module")
def huge():
    """A dense array whose last sample, the only one that is not zero, is 2**31 elements in."""
    x = storage.untouched((3, 1, 1024, 1024, 1024), BFLOAT16)
    x[2, 0, ::255, ::63, ::63] = np.random.default_rng(0).standard_normal((5, 17, 17))
    return x


def test_convolution_offsets_are_64_bit(huge):
    attributes = {"strides": (1, 1, 255, 63, 63), "pads": (0,) * 6, "data_format": "NCDHW"}
    read = huge[:, :, ::255, ::63, ::63].copy()
    dw = gk.conv3d_backprop_filter(huge, (1,) * 5, read, **attributes)
    assert_accurate(dw.ravel(), [np.square(read.astype(np.float64)).sum()])
    assert same_bits([gk.conv3d(huge, np.ones((1,) * 5, BFLOAT16), **attributes) + 0], [read])


def test_pooling_offsets_are_64_bit(huge):
    assert_accurate(gk.avg_pool3d(huge, 1, (255, 63, 63)), huge[:, :, ::255, ::63, ::63])
