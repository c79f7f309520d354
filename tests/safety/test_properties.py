"""Every operator and function, with a few arguments replaced: the right answer or a clear error.

An attempt fails unless the function gives the right answer, or raises the library's own error
having written nothing. It returns which of the two happened.
"""

import inspect
import math
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import gradkernels as gk
import gradkernels.torch as gkt
from gradkernels import aclnn
from gradkernels._core import dispatch, limits
from gradkernels._core.errors import IndexOutOfRangeError
from gradkernels._core.reference import in_float64
from tests.safety import hostile, tiny
from tests.safety.hostile import one_in
from tests.safety.layers import DECLARED, positive, takes
from tests.support import storage
from tests.support.checks import assert_accurate, assert_all_accurate, threads
from tests.support.data import FLOAT32, LAYOUTS, TYPES, to_numpy, to_torch, widened

RIGHT, REFUSED, PLANNED = "right", "refused", "planned, but too large to run here"
MOST_ELEMENTS = 20_000


def spoiled(data, valid, ignored=()):
    """The arguments with up to two replaced, and whether that must be refused."""
    changes = data.draw(hostile.changes(valid, ignored), "replaced")
    arguments = valid | {name: change.value for name, change in changes.items()}
    return arguments, any(change.is_invalid for change in changes.values())


def outcome(function, arguments, is_invalid, also_named=()):
    """The function's result or its refusal, which has to name an argument or the memory."""
    try:
        result = function(**arguments)
    except gk.InvalidArgumentError as error:
        first_word, message = re.match(r"\w+", str(error))[0], str(error)
        assert first_word in (*arguments, *also_named) or "memory" in message, message
        return error
    assert not is_invalid, "an invalid argument was accepted"
    return result


# The top-level functions

_TYPES = st.sampled_from([FLOAT32] * 12 + [*TYPES])  # Each other type compiles anew.


def _is_large(case):
    try:
        problem = case.describe().problem
    except gk.InvalidArgumentError:
        return False
    ports = filter(None, (*problem.inputs, *problem.results))
    return any(max(math.prod(p.shape), *p.shape) > MOST_ELEMENTS for p in ports)


def _contents(value):
    if isinstance(value, tuple):
        return [_contents(item) for item in value]
    is_plain = type(value) is np.ndarray and value.size <= MOST_ELEMENTS
    return value.tobytes() if is_plain else None


def _nans_like(result):
    if torch.is_tensor(result):
        return to_torch(_nans_like(to_numpy(result)))
    return None if result is None else storage.nans(result.shape, result.dtype)


def operator(name, data):
    """With `explain` and the reference."""
    make, fills = tiny.case_maker(data, name), {"dy" if "norm" in name else "all": positive}
    valid = make(data.draw(_TYPES, "dtype"), data.draw(st.sampled_from(LAYOUTS), "layout"), **fills)
    valid = valid.map(to_torch) if data.draw(one_in(4), "tensors") else valid
    valid = valid.but(implementation=None) if takes(valid, "implementation") else valid
    arguments, is_invalid = spoiled(data, valid.arguments)
    case = valid.but(**arguments)
    if takes(valid, "out") and data.draw(one_in(6), "with out"):
        inputs, (first, *rest) = valid.arrays, map(_nans_like, valid.run())
        out = data.draw(hostile.outs(first, next(iter(inputs.values()))), "out")
        case = case.writing_to([out.value, *rest])
        is_invalid |= out.is_invalid and all(case[n] is inputs[n] for n in inputs)

    before = _contents(case.arguments.get("out"))
    plan = outcome(partial(gk.explain, case.function), case.arguments, is_invalid)
    if isinstance(plan, Exception):
        assert str(outcome(case.function, case.arguments, True)) == str(plan)
        assert _contents(case.arguments.get("out")) == before
        if not _is_large(case):  # It takes more types than the kernels do, so it may go either way.
            outcome(in_float64(case.function), case.arguments, False)
        return REFUSED
    if _is_large(case):
        return PLANNED
    expected = outcome(
        (case.but(out=None) if takes(case, "out") else case).reference, {}, False, ["indices"]
    )
    if isinstance(expected, IndexOutOfRangeError):  # Only running shows that.
        assert str(outcome(case.function, case.arguments, True)) == str(expected)
        return REFUSED
    assert_all_accurate(case.run(), expected, context=str(plan))
    return RIGHT


def same_pads(data):
    names = inspect.signature(gk.same_pads).parameters
    valid = {name: data.draw(tiny.sizes(3, 1, 9), name) for name in names}
    arguments, is_invalid = spoiled(data, valid)
    pads = outcome(gk.same_pads, arguments, is_invalid)
    if isinstance(pads, Exception):
        return REFUSED
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        size, taps, stride, dilation = (int(values[axis]) for values in arguments.values())
        room = size + before + after - dilation * (taps - 1) - 1
        assert room // stride + 1 == -(-size // stride)
        assert after - before in (0, 1)
        assert after == 0 or room % stride == 0
    return RIGHT


def set_num_threads(data):
    arguments, is_invalid = spoiled(data, {"n": 3})
    with threads(7):
        refused = outcome(gk.set_num_threads, arguments, is_invalid)
        assert gk.get_num_threads() == (7 if refused else arguments["n"])
    return REFUSED if refused else RIGHT


_HIFLOAT8 = gk.hifloat8.decode(gk.hifloat8.from_bits(np.arange(256, dtype=np.uint8)))
_HIFLOAT8 = _HIFLOAT8[np.isfinite(_HIFLOAT8)].astype(np.float64)


def hifloat8(name, data):
    """Numbers of any type are valid for `encode`, and uint8 for `from_bits`."""
    roots = np.reshape(data.draw(tiny.sizes(6, -90, 90), "roots"), (2, 3)) / (10, 10, 1000)
    values = np.float32(roots**3)
    values = to_torch(values) if data.draw(one_in(3), "tensor") else values
    if data.draw(one_in(5), "valid"):
        encoded = gk.hifloat8.encode(values)
        value = {"encode": values, "from_bits": gk.hifloat8.to_bits(encoded)}.get(name, encoded)
    else:
        value = data.draw(hostile.instead_of("values", values), "replaced").value
    function = getattr(gk.hifloat8, name)
    result = outcome(partial(function, value), {}, False, inspect.signature(function).parameters)
    if isinstance(result, Exception):
        return REFUSED
    if name == "encode":
        exact = gk.hifloat8.decode(value) if isinstance(value, gk.hifloat8.Array) else value
        exact, decoded = widened(exact), widened(gk.hifloat8.decode(result))
        nearest = np.abs(exact[..., None] - _HIFLOAT8).min(axis=-1)
        np.testing.assert_array_equal(np.abs(decoded - exact), nearest, strict=True)
    elif name == "from_bits":
        assert gk.hifloat8.to_bits(result) is value
    else:
        again = gk.hifloat8.from_bits(result) if name == "to_bits" else gk.hifloat8.encode(result)
        np.testing.assert_array_equal(*map(gk.hifloat8.to_bits, (again, value)))
    return RIGHT


# The two-phase calls. Each helper gives the inputs, the outputs' shapes and the oracle.


def _window(stride, padding, dilation, groups, rank=3):
    """PyTorch's convolution attributes as the reference takes them."""
    stride, padding, dilation = (
        np.broadcast_to(v, rank).tolist() for v in (stride, padding, dilation)
    )
    return (1, 1, *stride), np.repeat(padding, 2), (1, 1, *dilation), groups, f"NC{'DHW'[-rank:]}"


def _aclnn_conv(layer):
    def oracle(dy, x, w, _, stride, padding, dilation, transposed, extra, groups, *rest):
        window = _window(stride, padding, dilation, groups)
        return (
            gk.reference.conv3d_backprop_input(x.shape, w, dy, *window),
            gk.reference.conv3d_backprop_filter(x, w.shape, dy, *window),
            widened(dy).sum(axis=(0, 2, 3, 4)),
        )

    x, dy = layer.filter_gradient(all=positive).arrays.values()
    w = layer.forward(all=positive)["filter"]
    window = layer.strides, layer.pads[::2], layer.dilations, False, None, layer.groups
    return (dy, x, w, w.shape[:1], *window, (True,) * 3, 0), (x.shape, w.shape, w.shape[:1]), oracle


def _aclnn_pool(layer):
    case = layer.gradient(all=positive)
    window = layer.kernel, layer.stride, layer.padding, layer.ceil_mode, True, 0
    cube_math_type = [0] if len(layer.kernel) == 2 else []
    inputs = case["grad_output"], np.ones(layer.x, np.float32), *window, *cube_math_type
    reference = getattr(gk.reference, case.function.__name__)
    return inputs, [layer.x], lambda *a: [reference(*a[:8])]


def _aclnn_resize(layer):
    inputs = layer.gradient(all=positive)["grads"], layer.size, layer.x, False, 0.0, 0.0
    return (
        inputs,
        [layer.x],
        lambda dy, _, *a: [gk.reference.resize_bicubic_grad(dy, *a[:2], a[2:4])],
    )


def _aclnn_norm(layer):
    inputs = *layer.forward().arrays.values(), layer.groups, "NCHW", 1e-5, True, 1.0
    shapes = layer.x, *[(layer.x[0], layer.groups)] * 2
    return inputs, shapes, lambda *a: gk.reference.group_norm_swish(*a[:6], a[7], activate=a[6])


def _aclnn_norm_gradient(layer):
    inputs = *layer.gradient(dy=positive).arrays.values(), layer.groups, "NCHW", 1.0, True, True
    shapes = layer.x, *[layer.x[1:2]] * 2
    return inputs, shapes, lambda *a: gk.reference.group_norm_swish_grad(*a[:11])


_ACLNN = {
    "ConvolutionBackward": (tiny.convs(even_pads=True), _aclnn_conv),
    "AvgPool2dBackward": (tiny.pools(2), _aclnn_pool),
    "AvgPool3dBackward": (tiny.pools(3), _aclnn_pool),
    "UpsampleBicubic2dBackward": (tiny.resizes(), _aclnn_resize),
    "GroupNormSwish": (tiny.norms(), _aclnn_norm),
    "GroupNormSwishGrad": (tiny.norms(), _aclnn_norm_gradient),
}


def two_phases(name, data):
    """Outputs that are not asked for, and `outputPadding`, are ignored whatever they hold."""
    layers, make = _ACLNN[name]
    inputs, shapes, oracle = make(data.draw(layers, "layer"))
    first, second = (getattr(aclnn, f"aclnn{name}{end}") for end in ("GetWorkspaceSize", ""))
    outputs = [np.zeros(shape, np.float32) for shape in shapes]
    valid = inspect.signature(first).bind(*inputs, *outputs).arguments
    arguments, is_invalid = spoiled(data, valid, ignored=["outputPadding", "transposed"])
    changed = [key for key in valid if arguments[key] is not valid[key]]
    may_be_unasked = len(changed) == 2 and re.search("Mask|IsRequire", " ".join(changed))
    planned = outcome(first, arguments, is_invalid and not may_be_unasked)
    assert not any(output.any() for output in outputs)
    if isinstance(planned, Exception):
        return REFUSED
    if any(max(getattr(array, "shape", ()), default=0) > 2**20 for array in arguments.values()):
        return PLANNED
    size, executor = planned
    phase = {"workspace": np.zeros(size + 1, np.uint8), "workspaceSize": size, "executor": executor}
    if outcome(second, *spoiled(data, phase, ignored=["executor", "workspace"])):
        assert not any(output.any() for output in outputs)
        second(**phase)
    values, mask = list(arguments.values()), arguments.get("outputMask", [True] * 3)
    for result, wanted, is_asked in zip(values[len(inputs) :], oracle(*values), mask, strict=False):
        if is_asked and wanted is not None:
            assert_accurate(result, wanted)
    return RIGHT


# The functions of `gradkernels.torch`. Each helper gives the arguments and the oracle.


def _torch_conv(layer):
    def oracle(input, weight, bias, **window):
        batch = input[None] if input.ndim == rank + 1 else input
        convolve = in_float64(DECLARED["_convolution"])
        y = convolve(batch, weight, *_window(**window, rank=rank), bias=bias)
        return y[0] if input.ndim == rank + 1 else y

    rank = len(layer.kernel)
    x, w, bias = layer.forward(all=positive).arrays.values()
    window = {"stride": layer.strides, "padding": layer.pads[::2], "dilation": layer.dilations}
    return {"input": x, "weight": w, "bias": bias, "groups": layer.groups} | window, oracle


def _torch_conv_transpose(layer):
    arrays = {"input": np.ones(layer.y, np.float32), "bias": np.ones(layer.x[1], np.float32)}
    arguments = _torch_conv(layer)[0] | arrays | {"output_padding": (0,) * len(layer.kernel)}
    return arguments, getattr(functional, f"conv_transpose{len(layer.kernel)}d")


def _torch_pool(layer):
    case = layer.forward(all=positive)
    window = {n: value for n, value in case.arguments.items() if n not in ("x", "data_format")}
    reference = getattr(gk.reference, case.function.__name__)
    return {"input": case["x"]} | window, lambda input, **window: reference(input, **window)


def _torch_resize(layer):
    def oracle(input, align_corners, antialias, size=None, scale_factor=None):
        """PyTorch copies an axis whose size does not change, so it is no oracle for this."""
        scales = None if scale_factor is None else np.broadcast_to(scale_factor, 2).tolist()
        size = [int(n * scales[0]) for n in input.shape[2:]] if scales else np.broadcast_to(size, 2)
        flag = bool(align_corners)
        return gk.reference.resize_bicubic(input, size, flag, scales, antialias=antialias)

    size = {"scale_factor": layer.scales[0]} if layer.scales else {"size": layer.size}
    image = layer.forward(all=positive)["image"]
    return {"input": image, "antialias": layer.antialias, "align_corners": False} | size, oracle


def _torch_norm(layer, **more):
    def oracle(input, swish_scale=None, **rest):
        z = functional.group_norm(input.contiguous(), **rest)
        return z if swish_scale is None else z * torch.sigmoid(float(swish_scale) * z)

    arrays = dict(zip(("input", "weight", "bias"), layer.forward().arrays.values(), strict=True))
    return arrays | {"num_groups": layer.groups, "eps": 1e-5} | more, oracle


def _torch_max_pool(layer):
    def oracle(input, **window):
        return gk.reference.max_pool(input, **window, data_format=case["data_format"])

    case = layer.forward()
    return {"input": case["x"]} | layer.window, oracle


def _torch_tracking_norm(layer):
    def oracle(input, weight, bias, eps, activation, slope, running_mean=None, running_var=None):
        how = case["kind"], "NCHW", eps, activation, None, running_mean, running_var
        return gk.reference.norm(input, weight, bias, *how, slope=slope)[0]

    case = replace(layer, activation=layer.activation and "swish").forward()
    names = {"x": "input", "gamma": "weight", "beta": "bias", "running_variance": "running_var"}
    arguments = {names.get(key, key): value for key, value in case.arrays.items()}
    return arguments | {key: case[key] for key in ("eps", "activation", "slope")}, oracle


def _torch_rms_norm(layer):
    def oracle(input, weight, bias, eps):
        channels, along = input.shape[1], (-1, *[1] * (input.ndim - 2))
        y = functional.normalize(input, dim=1, eps=eps) * math.sqrt(channels)
        y = y if weight is None else y * weight.view(along)
        return y if bias is None else y + bias.view(along)

    case = layer.forward()
    return {"input": case["x"], "weight": case["gamma"], "bias": case["beta"], "eps": 1e-12}, oracle


_MORE_TORCH = {
    **{
        name: (
            tiny.convs_of_rank(st.just(int(name[-2])), even_pads=True),
            _torch_conv_transpose if "transpose" in name else _torch_conv,
        )
        for name in ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
    },
    **{f"max_pool{rank}d": (tiny.maxima(st.just(rank)), _torch_max_pool) for rank in (1, 2, 3)},
    "instance_norm": (tiny.normalised(["instance"]), _torch_tracking_norm),
    "batch_norm": (tiny.normalised(["running"]), _torch_tracking_norm),
    "channel_rms_norm": (tiny.normalised(["clamped_rms"]), _torch_rms_norm),
}
_TORCH = _MORE_TORCH | {
    "conv3d": (tiny.convs(even_pads=True), _torch_conv),
    "conv_transpose3d": (tiny.convs(even_pads=True), _torch_conv_transpose),
    "avg_pool2d": (tiny.pools(2), _torch_pool),
    "avg_pool3d": (tiny.pools(3), _torch_pool),
    "interpolate_bicubic": (tiny.resizes(scales=[None, (1.5, 1.5)]), _torch_resize),
    "group_norm": (tiny.norms(), _torch_norm),
    "group_norm_swish": (tiny.norms(), partial(_torch_norm, swish_scale=1.0)),
}


def _plain(value):
    """As PyTorch's own functions take it, and in float64."""
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    if isinstance(value, (tuple, list)):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _is_left_to_pytorch(name, arguments):
    """Then the errors are PyTorch's own."""
    input, eps = arguments["input"], arguments.get("eps")
    if isinstance(eps, (int, float)) and eps < 0:
        return True
    if not torch.is_tensor(input):
        return False
    hands_over = name in _MORE_TORCH and "conv" not in name
    is_unsuited = not input.is_floating_point() or input.is_sparse or input.numel() == 0
    return input.dtype is torch.float64 or (hands_over and is_unsuited)


def torch_function(name, data):
    layers, make = _TORCH[name]
    valid, oracle = make(data.draw(layers, "layer"))
    valid = {n: to_torch(v) if isinstance(v, np.ndarray) else v for n, v in valid.items()}
    arguments, is_invalid = spoiled(data, valid)
    if _is_left_to_pytorch(name, arguments):
        arguments, is_invalid = valid, False
    result = outcome(getattr(gkt, name), arguments, is_invalid, ["size"])
    if isinstance(result, Exception):
        return REFUSED
    if result.is_meta or max(result.numel(), *result.shape) > MOST_ELEMENTS:
        return PLANNED
    assert_accurate(result, oracle(**{key: _plain(value) for key, value in arguments.items()}))
    return RIGHT


ATTEMPTS = {
    **{name: partial(operator, name) for name in DECLARED},
    "same_pads": same_pads,
    "set_num_threads": set_num_threads,
    **{f"hifloat8.{n}": partial(hifloat8, n) for n in ("encode", "decode", "from_bits", "to_bits")},
    **{f"aclnn.{name}": partial(two_phases, name) for name in _ACLNN},
    **{f"torch.{name}": partial(torch_function, name) for name in _TORCH},
}
_ONLY_UNDER_STRESS = {name for name in DECLARED if name.startswith("_")} | {
    f"torch.{name}" for name in _MORE_TORCH
}


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """So that an attempt which is valid but enormous is refused, whatever this machine has."""
    monkeypatch.setattr(limits, "memory", lambda: limits.Limit(32 << 20, "this test allows"))
    dispatch.forget_plans()
    with threads(1):
        yield


@pytest.mark.parametrize(
    ("function", "count"),
    [(name, 100) for name in ATTEMPTS if name not in _ONLY_UNDER_STRESS]
    + [pytest.param(name, 2500, marks=pytest.mark.stress) for name in ATTEMPTS],
)
def test_the_right_answer_or_a_clear_error(function, count):
    outcomes = set()

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(st.data())
    def attempt(data):
        outcomes.add(ATTEMPTS[function](data))

    attempt()
    assert {REFUSED, RIGHT} <= outcomes
