"""`torch.ops.gradkernels`: schemas, inference, export, and the stand-ins for a GPU."""

import inspect

import pytest
import torch
from torch.autograd import forward_ad

import gradkernels as gk
from gradkernels._core.operator import describer
from gradkernels._core.reference import in_float64
from gradkernels.torch import _registered
from tests.support.checks import assert_accurate, assert_all_accurate, refuses, same_bits
from tests.support.data import to_torch
from tests.support.examples import DECLARED, SMALL, example
from tests.torch.helpers import last, run_python

ops = torch.ops.gradkernels

WINDOW = [1, 1, 2, 1, 1], [1, 0, 1, 1, 0, 2]
NAMES = list(SMALL)


def on_tensors(name):
    """The arguments of a declared example. A schema takes a shape only as a tensor's."""
    arguments = example(name, 2).map(to_torch).arguments
    for argument in getattr(ops, name).default._schema.arguments:
        if str(argument.type) == "Tensor" and isinstance(arguments[argument.name], tuple):
            arguments[argument.name] = torch.zeros(arguments[argument.name])
    return arguments


def sample(name):
    """Arguments for an operator: those in a list, and the keyword ones."""
    r = torch.randn
    x, dy, w = r(2, 4, 5, 6, 3), r(2, 3, 3, 6, 4), r(3, 2, 3, 3, 4)
    by_filter = {"filter_format": "DHWCN"}
    image, volume = last(r(2, 3, 6, 8)), r(2, 3, 4, 6, 8)
    return {
        "conv3d": ([x, w, *WINDOW], by_filter | {"bias": r(4)}),
        "conv3d_backprop_input": ([x.shape, w, dy, *WINDOW], by_filter),
        "conv3d_backprop_filter": ([x, w.shape, dy, *WINDOW], by_filter),
        "avg_pool2d": ([image, [3, 2], None, [1, 0], True], {}),
        "avg_pool2d_grad": ([last(r(2, 3, 3, 4)), image, [2]], {}),
        "avg_pool3d": ([volume[0], [2, 2, 2]], {"divisor_override": 3}),
        "avg_pool3d_grad": ([r(2, 1, 2, 3, 8), volume, [2, 2, 2]], {"data_format": "NDHWC"}),
        "max_pool": ([image, [3, 2], None, [1, 0]], {"return_indices": True}),
        "resize_bicubic": ([image, [9, 5], False, [1.5, 0.0]], {"antialias": True}),
        "resize_bicubic_grad": ([r(2, 4, 4, 8), image, True], {"data_format": "NHWC"}),
        "group_norm_swish": ([image, r(3), None, 1], {"swish_scale": 2.0}),
        "group_norm_swish_grad": (
            [r(2, 5, 4), r(2, 2), r(4).abs(), r(2, 5, 4), r(4), r(4), 2, "NLC", 1.5, False],
            {},
        ),
    }.get(name) or ([], on_tensors(name))


def as_tuple(results):
    """Without indices that were not asked for."""
    listed = results if isinstance(results, tuple) else (results,)
    return [it for it in listed if it is None or it.is_floating_point() or it.numel()]


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


@pytest.mark.parametrize("name", NAMES)
def test_the_schema_has_the_functions_arguments_and_defaults(name):
    parameters = inspect.signature(getattr(gk, name)).parameters
    wanted = [p for p in parameters.values() if p.name not in ("out", "implementation")]
    schema = getattr(ops, name).default._schema.arguments
    for argument, parameter in zip(schema, wanted, strict=True):
        assert argument.name == parameter.name
        assert argument.kwarg_only == (parameter.kind is parameter.KEYWORD_ONLY)
        assert argument.has_default_value() == (parameter.default is not parameter.empty)
        default = argument.default_value
        if isinstance(default, list):
            assert parameter.default in (tuple(default), *set(default))
        elif argument.has_default_value():
            assert default == parameter.default


@pytest.mark.parametrize("name", NAMES)
def test_an_operator_gives_the_functions_bits(name):
    args, kwargs = sample(name)
    expected = as_tuple(getattr(gk, name)(*args, **kwargs))
    expected = [torch.empty(0) if result is None else result for result in expected]
    assert same_bits(as_tuple(getattr(ops, name)(*args, **kwargs)), expected)


@pytest.mark.parametrize("name", DECLARED)
def test_the_derivative_is_that_of_the_reference(name):
    """Each input moves in a random direction, and each result gets a random gradient."""
    arguments, reference = on_tensors(name), in_float64(DECLARED[name])
    inputs = {key: it.requires_grad_() for key, it in arguments.items() if is_float(it)}
    results = as_tuple(getattr(ops, name)(**arguments))
    weights = [torch.randn_like(result) for result in results]
    found = torch.autograd.grad(results, list(inputs.values()), weights, materialize_grads=True)

    def loss(**changes):
        pairs = zip(as_tuple(reference(**arguments | changes)), weights, strict=True)
        return sum((result * weight).sum() for result, weight in pairs)

    for (key, value), gradient in zip(inputs.items(), found, strict=True):
        step = 1e-6 * torch.randn_like(value, dtype=torch.float64)
        change = (loss(**{key: value + step}) - loss(**{key: value - step})) / 2
        assert abs((gradient * step).sum() - change) <= 1e-4 * (gradient * step).norm(), key


@pytest.mark.parametrize("name", DECLARED)
def test_opcheck(name):
    args, kwargs = sample(name)
    for value in (*args, *kwargs.values()):
        if is_float(value):
            value.requires_grad_()
    outcomes = torch.library.opcheck(getattr(ops, name).default, tuple(args), kwargs)
    assert set(outcomes.values()) == {"SUCCESS"}


def test_the_filter_gradient_has_no_upper_limits_here():
    x, dy = torch.ones(1, 1, 1, 200, 1), torch.ones(1, 1, 1, 3, 1)
    assert ops.conv3d_backprop_filter(x, [1] * 5, dy, [1, 1, 1, 70, 1], [0] * 6).item() == 3


def test_operators_refuse_forward_mode_and_torch_func_gradients():
    x = torch.ones(1, 4, 4)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ops.avg_pool2d(forward_ad.make_dual(x, x), [2])
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: ops.avg_pool2d(x, [2]), (x,), (x,))
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: ops.avg_pool2d(x, [2]).sum())(x)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_operators_work_under_vmap():
    x = torch.randn(3, 2, 4, 4)
    assert_accurate(torch.vmap(lambda x: ops.avg_pool2d(x, [2]))(x), ops.avg_pool2d(x, [2]))


class Backward(torch.nn.Module):
    """The gradients of convolution, GroupNorm+Swish, pooling and resizing, from last to first."""

    def __init__(self, operators=ops, groups=2):
        super().__init__()
        self.operators, self.groups = operators, groups

    def forward(self, dy, pooled, features, mean, rstd, gamma, x):
        f = self.operators
        dpooled = f.resize_bicubic_grad(dy, pooled.squeeze(2)).unsqueeze(2)
        dactivated = f.avg_pool3d_grad(dpooled, features, [2, 2, 2])
        dfeatures, dgamma, _ = f.group_norm_swish_grad(
            dactivated, mean, rstd, features, gamma, None, self.groups
        )
        window = [1] * 5, [1] * 6, [1] * 5, 1, "NCDHW"
        return f.conv3d_backprop_filter(x, [4, 3, 3, 3, 3], dfeatures, *window), dgamma


def backward_inputs(batch):
    shapes = (4, 5, 7), (4, 1, 3, 4), (4, 2, 6, 8), (2,), (2,), None, (3, 2, 6, 8)
    return tuple(torch.randn(4) if s is None else torch.randn(batch, *s) for s in shapes)


def export(module, inputs):
    batch = {0: torch.export.Dim("batch")}
    shapes = [batch if tensor.ndim > 1 else None for tensor in inputs]
    return torch.export.export(module, inputs, dynamic_shapes=shapes)


def test_a_graph_exports_with_a_dynamic_batch_and_runs_in_a_new_process(tmp_path):
    program = export(Backward(), backward_inputs(2))
    targets = [str(node.target) for node in program.graph.nodes]
    assert sum(target.startswith("gradkernels.") for target in targets) == 4
    torch.export.save(program, tmp_path / "graph.pt2")
    batches = [backward_inputs(batch) for batch in (1, 5)]
    torch.save(batches, tmp_path / "inputs.pt")
    code = """
import sys, torch, gradkernels.torch
graph = torch.export.load(f"{sys.argv[1]}/graph.pt2").module()
results = [graph(*inputs) for inputs in torch.load(f"{sys.argv[1]}/inputs.pt")]
torch.save(results, f"{sys.argv[1]}/results.pt")
"""
    run_python("-c", code, tmp_path)
    for inputs, results in zip(batches, torch.load(tmp_path / "results.pt"), strict=True):
        assert_all_accurate(results, Backward(gk.reference)(*inputs))


def test_a_wrong_shape_or_attribute_is_refused_when_the_graph_is_built():
    *inputs, x = backward_inputs(2)
    with refuses("out_backprop", "shape"):
        export(Backward(), (*inputs, x[..., :-1]))
    with refuses("num_groups"):
        export(Backward(groups=3), (*inputs, x))
    with refuses("out_backprop", "float16"):
        export(Backward(), (*inputs, x.half()))


@pytest.mark.parametrize("pads", [[1] * 6, [1, 0, 1, 1, 0, 2], [0, 3, 2, 0, 4, 1]], ids=str)
@pytest.mark.parametrize("formats", [("NDHWC", "DHWCN"), ("NCDHW", "NDHWC")], ids=str)
def test_pytorchs_stand_ins_for_a_gpu_compute_the_same(pads, formats):
    """They are plain PyTorch, so CPU tensors exercise them."""

    def arranged(sizes, axes):
        return [sizes["NCDHW".index(axis)] for axis in axes]

    data_format, filter_format = formats
    x = torch.randn(arranged((2, 4, 5, 6, 7), data_format))
    w = torch.randn(arranged((6, 2, 3, 2, 3), filter_format))
    steps = arranged((1, 1, 1, 3, 2), data_format)
    attributes = steps, pads, arranged((1, 1, 2, 1, 1), data_format), 2, data_format

    def check(name, *args, **kwargs):
        result = _registered.borrowed(describer(DECLARED[name])(*args, **kwargs))
        expected = getattr(ops, name)(*args, **kwargs)
        assert result.stride() == expected.stride()
        assert_accurate(result, expected)
        return result

    y = check("conv3d", x, w, *attributes, bias=torch.randn(6), filter_format=filter_format)
    check("conv3d_backprop_input", x.shape, w, y, *attributes, filter_format=filter_format)
    transposed = {"bias": torch.randn(4), "filter_format": filter_format}
    check("_convolution_backprop_input", x.shape, w, y, *attributes, **transposed)
    check("_channel_sum", y, data_format)


@pytest.mark.parametrize(
    "name", ["conv2d", "conv2d_backprop_input", "_convolution", "_convolution_backprop_input"]
)
def test_the_stand_ins_on_fewer_axes(name, layout):
    case = example(name, 2, layout=layout).map(to_torch)
    assert_accurate(_registered.borrowed(case.describe()), *case.reference())


def test_a_biass_gradient_saves_nothing_for_its_own():
    dy, saved = torch.randn(2, 3, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ops._channel_sum(dy).sum().backward()
    assert not saved
    assert (dy.grad == 1).all()
