"""Layers for the operators that `tests.support` has none for, and the calls that any layer makes.

As there, each method that makes a case takes `dtype`, `layout`, and fills by argument name.
"""

import inspect
from dataclasses import dataclass

import numpy as np

import gradkernels as gk
import gradkernels.torch
from gradkernels._core.operator import OPERATORS
from gradkernels._ops.activations import FUNCTIONS
from tests.support.case import Case
from tests.support.data import EDGES, FLOAT32, activation_axes, make, normal
from tests.support.examples import THREADED
from tests.support.fused import with_epilogue
from tests.support.layers import Conv
from tests.support.max_pooling import MaxPool
from tests.support.resampling import Resampled

DECLARED = {operator.name: function for function, operator in OPERATORS.items()}
"""Every operator. Some private ones are declared only once a front end has been imported."""

KINDS = "group", "instance", "batch", "running", "rms", "clamped_rms", "layer"
ACTIVATIONS = None, *FUNCTIONS
EPILOGUES = tuple(name for name in ACTIVATIONS if name != "prelu")
PADDINGS = "zeros", "replicate", "reflect", "circular"

_DIRECTIONS = (
    "forward", "gradient", "input_gradient", "filter_gradient", "fused", "without_indices",
    "lookup", "bias_gradient", "contiguous", "with_residual", "residual_gradient",
)  # fmt: skip


def directions(layer):
    """The layer's methods that make a case, by name."""
    return {name: getattr(layer, name) for name in _DIRECTIONS if getattr(layer, name, None)}


def cases(layer, dtype=FLOAT32, layout="first", **fills):
    return [make_case(dtype, layout, **fills) for make_case in directions(layer).values()]


def takes(case, name):
    """Some private operators have no `implementation`, or no `out`."""
    return name in inspect.signature(case.function).parameters


def plans(case):
    return case.plans() if takes(case, "implementation") else [case]


def positive(rng, shape):
    """A fill whose sums do not cancel."""
    return rng.uniform(0.5, 1.5, shape)


def _activation(name, shape, dtype, layout, fills):
    return make(name, shape, dtype, fills, activation_axes(len(shape), layout))


def _pick(rng, options):
    return options[rng.integers(len(options))]


@dataclass(frozen=True)
class Normalised:
    """For `norm`. The kind "running" is "batch" with running statistics."""

    x: tuple
    kind: str
    activation: str | None = None
    groups: int = 1

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)
        rank, groups = int(rng.integers(1, 4)), int(rng.integers(1, 4))
        spatial = rng.integers(3, [150, 14, 6][rank - 1], rank).tolist()
        x = (int(rng.integers(1, 4)), groups * _pick(rng, EDGES[2:14]), *spatial)
        return cls(x, _pick(rng, KINDS), _pick(rng, ACTIVATIONS), groups)

    def forward(self, dtype=FLOAT32, layout="first", **fills):
        # An offset keeps the means from cancelling to zero.
        usual = {"x": normal(2, 1.5), "gamma": normal(1, 0.5), "running_variance": positive}
        names = ["gamma", "beta", *["slopes"] * (self.activation == "prelu")]
        names += ["running_mean", "running_variance"] * (self.kind == "running")
        arguments = dict.fromkeys(["slopes", "running_mean", "running_variance"])
        arguments |= {name: make(name, self.x[1:2], dtype, usual | fills) for name in names} | {
            "x": _activation("x", self.x, dtype, layout, usual | fills),
            "kind": "batch" if self.kind == "running" else self.kind,
            "data_format": "NHWC" if layout == "last" else "NCHW",
            "eps": 1e-5,
            "activation": self.activation,
            "slope": {"leaky_relu": 0.2, "swish": 1.702}.get(self.activation),
            "num_groups": self.groups if self.kind == "group" else None,
        }
        return Case(gk.norm, arguments)

    def gradient(self, dtype=FLOAT32, layout="first", **fills):
        """Given the true statistics, rounded to float32."""
        case = self.forward(dtype, layout, **fills)
        plain = case.but(activation=None, slope=None, slopes=None)
        mean, rstd = (it if it is None else it.astype(FLOAT32) for it in plain.reference()[1:3])
        dy = _activation("dy", self.x, dtype, layout, fills)
        return Case(gk.norm_grad, case.arguments | {"dy": dy, "mean": mean, "rstd": rstd})

    def _with(self, name, make_case, port):
        """The method that adds an activation to another's case, if the kind takes a residual."""

        def extended(dtype=FLOAT32, layout="first", **fills):
            further = {port: _activation(port, self.x, dtype, layout, fills)}
            return Case(DECLARED[name], make_case(dtype, layout, **fills).arguments | further)

        return extended if self.kind in KINDS[:4] else None

    @property
    def with_residual(self):
        return self._with("_residual_norm", self.forward, "residual")

    @property
    def residual_gradient(self):
        return self._with("_residual_norm_grad", self.gradient, "z")


@dataclass(frozen=True)
class _OfConv:
    conv: Conv

    @property
    def x(self):
        return self.conv.x

    @property
    def y(self):
        return self.conv.y


@dataclass(frozen=True)
class Padded(_OfConv):
    """A convolution of any rank with padding modes; fused, with a residual and an activation."""

    modes: tuple
    activation: str | None = None

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)
        conv = Conv.random(seed).of_rank(int(rng.integers(1, 4)))
        modes = [_pick(rng, options) for options in cls.possible_modes(conv)]
        return cls(conv, tuple(modes), _pick(rng, EPILOGUES))

    @staticmethod
    def possible_modes(conv):
        """For each axis."""
        axes = zip(conv.x[2:], map(max, conv.pads[::2], conv.pads[1::2]), strict=True)
        return [PADDINGS if pad < size else PADDINGS[:2] for size, pad in axes]

    def _case(self, name, case, **more):
        return Case(DECLARED[name], case.arguments | {"padding_modes": self.modes} | more)

    def forward(self, *how, **fills):
        return self._case("_convolution", self.conv.forward(*how, **fills))

    def input_gradient(self, *how, **fills):
        return self._case("_convolution_backprop_input", self.conv.input_gradient(*how, **fills))

    def filter_gradient(self, *how, **fills):
        return self._case("_convolution_backprop_filter", self.conv.filter_gradient(*how, **fills))

    def fused(self, dtype=FLOAT32, layout="first", **fills):
        return with_epilogue(
            self.forward(dtype, layout, **fills),
            residual=_activation("residual", self.y, dtype, layout, fills),
            activation=self.activation,
            slope={"leaky_relu": 0.2, "swish": 1.702}.get(self.activation),
        )


@dataclass(frozen=True)
class Transposed(_OfConv):
    """From `conv`'s y to its x, with a bias."""

    @classmethod
    def random(cls, seed):
        return cls(Conv.random(seed).of_rank(1 + seed % 3))

    def forward(self, dtype=FLOAT32, layout="first", **fills):
        case = self.conv.input_gradient(dtype, layout, **fills)
        bias = make("bias", self.x[1:2], dtype, fills)
        return Case(DECLARED["_convolution_backprop_input"], case.arguments | {"bias": bias})


class Maxima(MaxPool):
    """With the two further calls of max pooling."""

    @property
    def y(self):
        x = np.broadcast_to(np.float32(0), self.x)
        data_format = f"NC{('L', 'HW', 'DHW')[len(self.kernel) - 1]}"
        case = Case(gk.max_pool, self.window | {"x": x, "data_format": data_format})
        return case.describe().problem.results[0].shape

    def gradient(self, dtype=FLOAT32, layout="first", **fills):
        """Given the reference's indices, since PyTorch steps through all the padding."""
        forward = self.forward(dtype, layout, **fills)
        arguments = {
            "grad_output": make("grad_output", self.y, dtype, fills, self.axes(layout)),
            "indices": np.ascontiguousarray(forward.reference()[1]),
            "x": forward["x"].shape,
        }
        return self._case(gk.max_pool_grad, layout, **arguments)

    def without_indices(self, dtype=FLOAT32, layout="first", **fills):
        return self.forward(dtype, layout, return_indices=False, **fills)

    def lookup(self, dtype=FLOAT32, layout="first", **fills):
        arguments = self.gradient(dtype, layout, **fills).arguments
        del arguments["grad_output"]
        x = make("looked up", self.x, dtype, fills, self.axes(layout))
        return Case(DECLARED["_max_pool_lookup"], arguments | {"x": x})


@dataclass(frozen=True)
class Plain:
    """The operators that need no more than a shape."""

    x: tuple

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)
        spatial = rng.integers(1, [5, 9, 70][seed % 3 :]).tolist()
        return cls((int(rng.integers(1, 4)), _pick(rng, EDGES), *spatial))

    def _case(self, name, arrays, dtype, layout, fills, **more):
        arguments = {key: _activation(key, self.x, dtype, layout, fills) for key in arrays}
        spatial = "DHW"[5 - len(self.x) :]
        data_format = f"N{spatial}C" if layout == "last" else f"NC{spatial}"
        return Case(DECLARED[name], arguments | more | {"data_format": data_format})

    def bias_gradient(self, dtype=FLOAT32, layout="first", **fills):
        return self._case("_channel_sum", ["dy"], dtype, layout, {"dy": normal(1)} | fills)

    def contiguous(self, dtype=FLOAT32, layout="first", **fills):
        x = make("x", self.x, dtype, fills)
        return Case(DECLARED["_contiguous"], {"x": x}).stored(layout)


_CONV = Conv((1, 24, 10, 22, 26), 40, pads=(1,) * 6)
_STRIDED = Conv((1, 24, 12, 40, 44), 20, strides=(2, 2, 2), pads=(1,) * 6)
_ONE_SAMPLE, _MANY_SAMPLES = (1, 6, 30, 50, 60), (70, 36, 9, 11)
_THREADED = {
    "padded conv3d": Padded(_CONV, ("replicate", "reflect", "circular"), "gelu"),
    "padded conv1d": Padded(
        Conv((2, 20, 1, 1, 9001), 24, pads=(2, 0) * 3).of_rank(1), ("replicate",), "swish"
    ),
    "transposed conv3d": Transposed(_STRIDED),
    "plain": Plain(_ONE_SAMPLE),
    "plain, many samples": Plain(_MANY_SAMPLES),
    "nearest": Resampled((1, 20, 90, 110), (180, 220), "nearest"),
    "linear": Resampled((1, 5, 14, 30, 41), (23, 55, 70), "linear"),
    "linear, antialiased": Resampled((1, 20, 170, 190), (50, 60), "linear", antialias=True),
    "adaptive": Resampled((1, 20, 150, 170), (7, 9)),
    "global average": Resampled(_ONE_SAMPLE, (1, 1, 1)),
    "max_pool 3/1": Maxima((1, 20, 90, 110), (3, 3), 1, 1),
    "max_pool 2/2": Maxima(_ONE_SAMPLE, (2, 2, 2)),
    **{
        f"{kind} norm of {x[0]}": Normalised(
            x, kind, ACTIVATIONS[(i + shift) % len(ACTIVATIONS)], 2
        )
        for i, kind in enumerate(KINDS)
        for shift, x in [(0, _ONE_SAMPLE), (5, _MANY_SAMPLES)]
    },
}

FURTHER_THREADED = {
    f"{name}, {direction}": make_case
    for name, layer in _THREADED.items()
    for direction, make_case in directions(layer).items()
}
"""What `THREADED` leaves out: the private operators, and each kind and mode of the others."""

ALL_THREADED = THREADED | FURTHER_THREADED
