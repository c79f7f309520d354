"""Attempts at the two-phase calls."""

import inspect

import numpy as np

import gradkernels as gk
from gradkernels import aclnn
from tests.safety import tiny
from tests.safety.attempts import PLANNED, REFUSED, RIGHT, outcome, spoiled
from tests.support.checks import assert_accurate
from tests.support.data import widened


def _convolution(rng):
    layer = tiny.conv(rng, even_pads=True)
    x, dy = layer.filter_gradient(all=tiny.positive).arrays.values()
    w = layer.forward(all=tiny.positive)["filter"]
    window = layer.strides, layer.pads[::2], layer.dilations, False, None, layer.groups

    def expected(dy, x, w, _, stride, padding, dilation, transposed, extra, groups, *rest):
        def triple(values):
            return np.broadcast_to(np.asarray(values), 3).tolist()

        pads = np.repeat(triple(padding), 2)
        window = (1, 1, *triple(stride)), pads, (1, 1, *triple(dilation)), groups, "NCDHW"
        return (
            gk.reference.conv3d_backprop_input(x.shape, w, dy, *window),
            gk.reference.conv3d_backprop_filter(x, w.shape, dy, *window),
            widened(dy).sum(axis=(0, 2, 3, 4)),
        )

    inputs = dy, x, w, w.shape[:1], *window, (True,) * 3, 0
    return inputs, (x.shape, w.shape, w.shape[:1]), expected


def _pooling(rng, axes):
    case = tiny.pool(rng, axes).gradient(all=tiny.positive)
    window = [case[n] for n in ("kernel_size", "stride", "padding", "ceil_mode")]
    inputs = (
        case["grad_output"],
        np.ones(case["x"], np.float32),
        *window,
        True,
        0,
        *[0] * (3 - axes),
    )
    reference = getattr(gk.reference, case.function.__name__)
    return inputs, [case["x"]], lambda *given: [reference(*given[:8])]


def _resizing(rng):
    layer = tiny.resize(rng)
    inputs = layer.gradient(all=tiny.positive)["grads"], layer.size, layer.x, False, 0.0, 0.0

    def expected(dy, _, size, align_corners, *rest):
        return [gk.reference.resize_bicubic_grad(dy, size, align_corners, rest[:2])]

    return inputs, [layer.x], expected


def _norm(rng):
    layer = tiny.norm(rng)
    inputs = *layer.forward().arrays.values(), layer.groups, "NCHW", 1e-5, True, 1.0

    def expected(*given):
        return gk.reference.group_norm_swish(*given[:6], given[7], activate=given[6])

    return inputs, [layer.x, *[(layer.x[0], layer.groups)] * 2], expected


def _norm_gradient(rng):
    layer = tiny.norm(rng)
    inputs = (
        *layer.gradient(dy=tiny.positive).arrays.values(),
        layer.groups,
        "NCHW",
        1.0,
        True,
        True,
    )
    shapes = [layer.x, *[layer.x[1:2]] * 2]
    return inputs, shapes, lambda *given: gk.reference.group_norm_swish_grad(*given[:11])


_CALLS = {
    "ConvolutionBackward": _convolution,
    "AvgPool2dBackward": lambda rng: _pooling(rng, 2),
    "AvgPool3dBackward": lambda rng: _pooling(rng, 3),
    "UpsampleBicubic2dBackward": _resizing,
    "GroupNormSwish": _norm,
    "GroupNormSwishGrad": _norm_gradient,
}


def two_phases(rng, name, log):
    """Outputs that are not asked for, and `outputPadding`, are ignored whatever they hold."""
    inputs, shapes, expected = _CALLS[name](rng)
    first, second = (getattr(aclnn, f"aclnn{name}{end}") for end in ("GetWorkspaceSize", ""))
    outputs = [np.zeros(shape, np.float32) for shape in shapes]
    valid = log["valid"] = inspect.signature(first).bind(*inputs, *outputs).arguments
    arguments, is_invalid = spoiled(rng, valid, log, ignored=["outputPadding", "transposed"])
    mask = arguments.get("outputMask", [arguments.get(f"d{p}IsRequire") for p in ("gamma", "beta")])
    masks_changed = any("Mask" in key or "IsRequire" in key for key in log)
    planned = outcome(first, arguments, is_invalid and not (masks_changed and len(log) > 2))
    if isinstance(planned, Exception):
        return REFUSED
    results = list(arguments.values())[len(inputs) :]
    if any(max(getattr(array, "shape", ()), default=0) > 2**20 for array in arguments.values()):
        return PLANNED
    size, executor = planned
    phase = {"workspace": np.zeros(size + 1, np.uint8), "workspaceSize": size, "executor": executor}
    changed, is_invalid = spoiled(rng, phase, {}, ignored=["executor", "workspace"])
    if outcome(second, changed, is_invalid):
        assert not any(output.any() for output in outputs)
        second(**phase)
    asked = mask if "outputMask" in arguments else [True] * 3
    for result, wanted, is_asked in zip(
        results, expected(*arguments.values()), asked, strict=False
    ):
        if is_asked and wanted is not None:
            assert_accurate(result, wanted)
    return RIGHT


ATTEMPTS = {f"aclnn.{name}": (two_phases, name) for name in _CALLS}
