"""PyTorch's own samples for each operator, through our functions and through `enable`.

Those of max pooling, resizing and adaptive pooling are with the other tests of these.
"""

import functools

import pytest
import torch

import gradkernels.torch as gkt
from gradkernels.torch import _report
from tests.support.checks import assert_accurate, assert_all_accurate
from tests.torch.helpers import cotangent, in_float64, step


def bicubic(input, size=None, scale_factor=None, mode="bicubic", align_corners=None, **options):
    return gkt.interpolate_bicubic(input, size, scale_factor, align_corners, **options)


FUNCTIONS = {
    "conv1d": gkt.conv1d,
    "conv2d": gkt.conv2d,
    "conv3d": gkt.conv3d,
    "conv_transpose1d": gkt.conv_transpose1d,
    "conv_transpose2d": gkt.conv_transpose2d,
    "conv_transpose3d": gkt.conv_transpose3d,
    "avg_pool2d": gkt.avg_pool2d,
    "avg_pool3d": gkt.avg_pool3d,
    "group_norm": gkt.group_norm,
    "interpolate.bicubic": bicubic,
    "batch_norm": gkt.batch_norm,
    "instance_norm": gkt.instance_norm,
    "rms_norm": gkt.rms_norm,
}


@functools.cache
def opinfo(name):
    with pytest.MonkeyPatch.context() as patch:  # The import would freeze cuDNN's flags for good.
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if info.full_name == f"nn.functional.{name}")


def of_tensors(function, sample):
    """`function` of just the sample's tensors, and those tensors."""
    arguments = dict(enumerate((sample.input, *sample.args))) | sample.kwargs
    keys = [key for key, value in arguments.items() if isinstance(value, torch.Tensor)]

    def call(*tensors):
        given = arguments | dict(zip(keys, tensors, strict=True))
        positional = [given.pop(index) for index in range(1 + len(sample.args))]
        return function(*positional, **given)

    return call, [arguments[key] for key in keys]


def compared(name, route, run):
    """For each sample, our results of `run`, PyTorch's in float64, and the sample."""
    info, on_kernels = opinfo(name), 0
    samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=True))
    for sample in samples:
        stock, tensors = of_tensors(info.op, sample)
        expected = run(stock, wide := in_float64(tensors))
        _report.clear()
        if route == "function":
            results = run(of_tensors(FUNCTIONS[name], sample)[0], tensors)
        else:
            with gkt.enable():
                results = run(stock, tensors)
        on_kernels += gkt.report().count(ran_on="PyTorch") == 0
        assert_all_accurate(tensors, wide, context="the running statistics")
        yield results, expected, sample
    assert on_kernels > len(samples) / 2


every_route = pytest.mark.parametrize("route", ["function", "enable"])


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@every_route
@pytest.mark.parametrize("name", FUNCTIONS)
def test_samples(no_rules, name, route):
    for results, expected, sample in compared(name, route, step):
        for result, wanted in zip(results, expected, strict=True):
            # In a group of one or two elements, the gradients' terms cancel.
            cancels = name.endswith("norm") and wanted.norm() < 1e-2
            terms = cotangent(expected[0]) if cancels else None
            assert_accurate(result, wanted, terms=terms, context=sample.summary())


def twice(function, tensors):
    """The whole gradient of a gradient penalty, as one vector."""
    y, leaves = function(*tensors), [tensor for tensor in tensors if tensor.requires_grad]
    gradients = torch.autograd.grad((y * y * cotangent(y)).sum(), leaves, create_graph=True)
    second = torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), leaves)
    return torch.cat([gradient.flatten() for gradient in second])


@every_route
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm", "rms_norm"])
def test_second_gradients(no_rules, name, route):
    for result, expected, sample in compared(name, route, twice):
        assert_accurate(result, expected, context=sample.summary())
