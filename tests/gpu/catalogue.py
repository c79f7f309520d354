"""The kernels, in the configurations that a GPU's benchmark selects. Needs no GPU and no torch."""

import itertools
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np

import gradkernels as gk
from gradkernels._bench.layers import FORWARD, GRAD, AvgPool, Conv, Conv3d, GroupNorm, MaxPool, Norm
from gradkernels._bench.layers.base import described
from gradkernels._bench.suites import SUITES
from gradkernels._core import dispatch, signature
from gradkernels._core.dtypes import KERNEL_TYPES, DType
from gradkernels._core.operator import describer
from gradkernels._gpu import chips
from gradkernels._gpu.launch import TritonLaunch
from gradkernels._ops.activations import FUNCTIONS
from gradkernels._ops.normalisation.residual import _residual_norm, _residual_norm_grad
from gradkernels._ops.normalisation.running import blend
from gradkernels._ops.resampling.maxima.operators import _max_pool_lookup

CHIPS = {
    "sm_80": chips.AMPERE,
    "sm_90": chips.H100,
    "gfx942": chips.MI300,
    "910B": chips.ASCEND_910B,
}


class Configuration(NamedTuple):
    """One compilation of one kernel, named for the first call that needs it."""

    name: str
    launch: TritonLaunch

    @property
    def kernel(self):
        return self.launch.kernel.fn.__name__

    @property
    def title(self):
        return f"{self.kernel}: {self.name}"


def _blank(shape, dtype, last=False):
    """A dense array whose memory is never touched."""
    if last and len(shape) > 2:
        shape = (shape[0], *shape[2:], shape[1])
    if dtype is DType.HIFLOAT8:
        return gk.hifloat8.from_bits(np.empty(shape, np.uint8))
    return np.empty(shape, dtype.numpy)


def invocation(layer, direction, dtype, last):
    """A benchmark layer's call, on arrays whose memory is never touched."""
    shapes = layer.operands | {"dy": layer.y}
    arrays = {name: _blank(shape, dtype, last) for name, shape in shapes.items()}
    if direction == GRAD and isinstance(layer, (GroupNorm, Norm)):
        statistics = described(layer.ours(FORWARD, arrays, last)).problem.results[1:3]
        arrays |= {port.name: _blank(port.shape, DType.FLOAT32) for port in statistics if port}
    if isinstance(layer, MaxPool):
        arrays["indices"] = _blank(layer.y, DType.INT64, last)
    return layer.ours(direction, arrays, last)


def _call(*case):
    return described(invocation(*case))


def launches(call, chip="sm_90"):
    """What a call on NumPy arrays would launch if they were tensors on a GPU."""
    device = f"cuda:{chip}"
    inputs, outs = (tuple(f and f._replace(device=device) for f in fs) for fs in call.forms())
    fresh = signature.result_forms(call.problem, inputs)
    outs = tuple(out or form for out, form in zip(outs, fresh, strict=True))
    with mock.patch.object(chips, "of", return_value=CHIPS[chip]):
        return dispatch.bind(
            call.back_ends, call.problem, inputs, outs, call.implementation, 1
        ).plan.launches


def _benchmark_calls():
    for suite in SUITES.values():
        for entry in suite.entries:
            layer = entry.sized(full=True)
            directions = (GRAD,) if isinstance(layer, Conv) else (GRAD, FORWARD)
            for direction, last in itertools.product(directions, (False, True)):
                for dtype in KERNEL_TYPES + (DType.HIFLOAT8,) * layer.takes_hifloat8(direction):
                    name = f"{entry.name}, {direction}, {'last' if last else 'first'}, {dtype}"
                    yield name, _call(layer, direction, dtype, last)


def _other_norms():
    half, x = DType.BFLOAT16, (64, 96, 64, 64)
    layers = {name: Norm(x, "batch", name) for name in FUNCTIONS}
    layers |= {
        "small batch norm": Norm((8, 256, 8, 8), "batch", "relu"),
        "layer norm of 384": Norm((64, 384, 1024), "layer"),
        "layer norm with slopes": Norm(x, "layer", "prelu"),
    }
    for (name, layer), direction in itertools.product(layers.items(), (GRAD, FORWARD)):
        yield f"{name}, {direction}", _call(layer, direction, half, True)
    for channels, direction, dtype in itertools.product(
        (4096, 8192, 2**20), (GRAD, FORWARD), (half, DType.FLOAT32)
    ):
        layer = Norm((8, channels, 8), "layer", "gelu")
        yield (
            f"layer norm of {channels} in {dtype}, {direction}",
            _call(layer, direction, dtype, True),
        )
    for kind, direction in itertools.product(("batch", "instance"), (GRAD, FORWARD)):
        layer = Norm((256, 2048, 7, 7), kind, "relu")
        yield f"7x7 {kind}, {direction}, first", _call(layer, direction, half, False)
    for kind, last in ("batch", True), ("running", False):
        layer, other = Norm(x, kind, "leaky_relu"), _blank(x, half, last)
        forward, gradient = (invocation(layer, it, half, last) for it in (FORWARD, GRAD))
        yield (
            f"{kind} with a residual",
            describer(_residual_norm)(**forward.keywords, residual=other),
        )
        call = describer(_residual_norm_grad)(*gradient.args, **gradient.keywords, z=other)
        yield f"{kind} with a residual, grad", call
    for kept in None, 0.9:
        yield "blending", blend(_blank((96,), DType.FLOAT32), 0.1, _blank((96,), half), kept)


def _other_calls():
    """What no benchmark layer reaches."""
    half = DType.BFLOAT16
    x, out = _blank((2, 8, 32, 64), half), _blank((2, 8, 16, 32), half)
    pool = describer(gk.avg_pool2d)
    yield "odd storage", pool(x[..., ::2], 2, out=out[..., ::2])
    yield "long sums", pool(_blank((2, 8, 64, 1024), half), (1, 256))
    long = AvgPool((2, 64, 4, 4, 704), (1, 1, 305), (1, 1, 1))
    for last in False, True:
        yield f"long sums, grad, {'last' if last else 'first'}", _call(long, GRAD, half, last)
    yield "empty batch", _call(Conv3d((0, 8, 4, 4, 4), 8, (3,)), GRAD, half, True)
    for direction in (GRAD, FORWARD):
        plain = GroupNorm((2, 64, 8, 8), 8, activate=False)
        yield f"no activation, {direction}", _call(plain, direction, half, False)
    yield from _other_norms()
    indices = _blank(out.shape, DType.INT64)
    yield "lookup", describer(_max_pool_lookup)(x, indices, 2)
    yield "maxima alone", describer(gk.max_pool)(x, 2)
    yield "long maxima, grad", _call(MaxPool((2, 64, 704), (305,), (1,)), GRAD, half, True)
    large = dict.fromkeys(["conv-3x3x3", "conv-thin", "avg-pool", "bicubic", "group-norm"], 0)
    for name, index in (large | {"norm": -1, "resampling": -1}).items():
        layer = SUITES[name].entries[index].layer
        batch = 2**31 // int(np.prod(layer.x[1:])) + 1
        huge = replace(layer, x=(batch, *layer.x[1:]))
        for direction in (GRAD,) if isinstance(layer, Conv) else (GRAD, FORWARD):
            yield f"64-bit {name}, {direction}", _call(huge, direction, half, True)


def identity(launch, chip="sm_90"):
    """All that Triton compiles a kernel anew for."""
    constants = {
        name: value if name.isupper() else value and value.dtype
        for name, value in launch.arguments.items()
        if name.isupper() or name.endswith("_ptr")
    }
    return (
        launch.kernel.fn,
        launch.warps,
        launch.stages,
        launch.registers,
        launch.programs > CHIPS[chip].most_programs,
        repr(sorted(constants.items())),
    )


def configurations(chip="sm_90"):
    """Each distinct configuration once."""
    found = {}
    for name, call in itertools.chain(_benchmark_calls(), _other_calls()):
        for launch in launches(call, chip):
            found.setdefault(identity(launch, chip), Configuration(name, launch))
    return list(found.values())
