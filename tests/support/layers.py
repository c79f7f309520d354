"""Layers of each operator, described channels-first, and their calls in any type and layout.

Each method that makes a case takes `dtype`, `layout`, and fills by argument name (see `data.make`).
"""

from dataclasses import dataclass, replace

import numpy as np

import gradkernels as gk
from gradkernels._ops.convolution import any_rank
from tests.support.case import Case
from tests.support.data import FLOAT32, activation_axes, make, normal


def _activation(name, shape, dtype, layout, fills, batch_axes=1):
    return {name: make(name, shape, dtype, fills, activation_axes(len(shape), layout, batch_axes))}


def _arranged(sizes, layout, batch_axes=1):
    return tuple(sizes[axis] for axis in activation_axes(len(sizes), layout, batch_axes))


def _integers(rng, low, high, count):
    return tuple(rng.integers(low, np.add(high, 1), count).tolist())


@dataclass(frozen=True)
class Conv:
    x: tuple
    out_channels: int
    kernel: tuple = (3, 3, 3)
    strides: tuple = (1, 1, 1)
    pads: tuple = (0,) * 6
    dilations: tuple = (1, 1, 1)
    groups: int = 1
    filter_format: str | None = None

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)
        plain = seed % 3 == 0  # Unit steps and three taps, as in most real layers.
        kernel = tuple(rng.choice([1, 3, 3], 3).tolist()) if plain else _integers(rng, 1, 4, 3)
        strides, dilations = (_integers(rng, 1, 1 if plain else 3, 3) for _ in range(2))
        pads = _integers(rng, 0, 3, 6)
        reach = np.multiply(dilations, np.subtract(kernel, 1)) + 1
        least = np.maximum(reach - pads[::2] - pads[1::2], 3)
        sizes = _integers(rng, least, least + np.array([3, 6, 16]), 3)
        groups = 1 if plain else int(rng.choice([1, 1, 2, 3, 9]))
        inputs, outputs = (groups * size for size in _integers(rng, 1, 2 + 18 // groups, 2))
        x = (int(rng.integers(1, 4)), inputs, *sizes)
        filter_format = str(rng.choice(["NCDHW", "NDHWC", "DHWCN"]))
        return cls(x, outputs, kernel, strides, pads, dilations, groups, filter_format)

    def of_rank(self, rank):
        """Only the last `rank` spatial axes."""
        return replace(
            self,
            x=(*self.x[:2], *self.x[-rank:]),
            kernel=self.kernel[-rank:],
            strides=self.strides[-rank:],
            pads=self.pads[-2 * rank :],
            dilations=self.dilations[-rank:],
            filter_format=self.filter_format and self.filter_format.replace("DHW", "DHW"[-rank:]),
        )

    @property
    def y(self):
        padded = np.add(self.x[2:], self.pads[::2]) + self.pads[1::2]
        reach = np.multiply(self.dilations, np.subtract(self.kernel, 1)) + 1
        return (self.x[0], self.out_channels, *((padded - reach) // self.strides + 1).tolist())

    @property
    def filter(self):
        return (self.out_channels, self.x[1] // self.groups, *self.kernel)

    def filter_axes(self, layout):
        """The transposition of the filter from channels-first."""
        return list(map(self._format("first").index, self.filter_format or self._format(layout)))

    def _format(self, layout):
        spatial = "DHW"[-len(self.kernel) :]
        return f"N{spatial}C" if layout == "last" else f"NC{spatial}"

    def _case(self, suffix, layout, arrays):
        public = getattr(gk, f"conv{len(self.kernel)}d{suffix}", None)
        function = public or getattr(any_rank, f"_convolution{suffix}")
        attributes = {
            "strides": _arranged((1, 1, *self.strides), layout),
            "pads": self.pads,
            "dilations": _arranged((1, 1, *self.dilations), layout),
            "groups": self.groups,
            "data_format": self._format(layout),
            "filter_format": self.filter_format,
        }
        return Case(function, arrays | attributes)

    def forward(self, dtype=FLOAT32, layout="first", **fills):
        arrays = _activation("x", self.x, dtype, layout, fills)
        arrays["filter"] = make("filter", self.filter, dtype, fills, self.filter_axes(layout))
        arrays["bias"] = make("bias", (self.out_channels,), dtype, fills)
        return self._case("", layout, arrays)

    def filter_gradient(self, dtype=FLOAT32, layout="first", **fills):
        arrays = _activation("x", self.x, dtype, layout, fills)
        arrays |= _activation("out_backprop", self.y, dtype, layout, fills)
        arrays["filter_size"] = tuple(self.filter[axis] for axis in self.filter_axes(layout))
        return self._case("_backprop_filter", layout, arrays)

    def input_gradient(self, dtype=FLOAT32, layout="first", **fills):
        arrays = _activation("out_backprop", self.y, dtype, layout, fills)
        arrays["filter"] = make("filter", self.filter, dtype, fills, self.filter_axes(layout))
        arrays["input_size"] = _arranged(self.x, layout)
        return self._case("_backprop_input", layout, arrays)


@dataclass(frozen=True)
class Pool:
    """Two or three axes, as `kernel` has. x may lack its batch axis."""

    x: tuple
    kernel: tuple
    stride: tuple | None = None
    padding: tuple | int = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)
        axes = int(rng.integers(2, 4))
        kernel = _integers(rng, 1, 5, axes)
        stride = None if rng.random() < 0.3 else _integers(rng, 1, 4, axes)
        padding = _integers(rng, 0, np.floor_divide(kernel, 2) * (rng.random() < 0.6), axes)
        sizes = _integers(rng, kernel, np.add(kernel, [4, 8, 40][-axes:]), axes)
        batch = _integers(rng, 1, 3, int(rng.random() < 0.8))
        ceil_mode, count_include_pad = (rng.random(2) < 0.5).tolist()
        divisor = [None, None, None, 7, -2][rng.integers(5)]
        x = (*batch, int(rng.integers(3, 20)), *sizes)
        return cls(x, kernel, stride, padding, ceil_mode, count_include_pad, divisor)

    @property
    def y(self):
        axes = len(self.kernel)
        size, stride = np.array(self.x[-axes:]), np.array(self.stride or self.kernel)
        steps = (size + 2 * np.array(self.padding) - self.kernel) / stride
        last = np.ceil(steps) if self.ceil_mode else np.floor(steps)
        last -= last * stride >= size + self.padding
        return (*self.x[:-axes], *(last.astype(int) + 1).tolist())

    @property
    def _batch_axes(self):
        return len(self.x) - len(self.kernel) - 1

    def _case(self, suffix, layout, arrays):
        spatial = "DHW"[-len(self.kernel) :]
        attributes = {
            "kernel_size": self.kernel,
            "stride": self.stride,
            "padding": self.padding,
            "ceil_mode": self.ceil_mode,
            "count_include_pad": self.count_include_pad,
            "divisor_override": self.divisor_override,
            "data_format": f"N{spatial}C" if layout == "last" else f"NC{spatial}",
        }
        return Case(getattr(gk, f"avg_pool{len(spatial)}d{suffix}"), arrays | attributes)

    def forward(self, dtype=FLOAT32, layout="first", **fills):
        arrays = _activation("x", self.x, dtype, layout, fills, self._batch_axes)
        return self._case("", layout, arrays)

    def gradient(self, dtype=FLOAT32, layout="first", **fills):
        arrays = _activation("grad_output", self.y, dtype, layout, fills, self._batch_axes)
        arrays["x"] = _arranged(self.x, layout, self._batch_axes)
        return self._case("_grad", layout, arrays)


@dataclass(frozen=True)
class Resize:
    x: tuple
    size: tuple
    align_corners: bool = False
    scales: tuple | None = None
    antialias: bool = False

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)
        original, size = _integers(rng, 2, [14, 40], 2), _integers(rng, 2, [14, 40], 2)
        align_corners, scaled, antialias = (rng.random(3) < 0.35).tolist()
        scales = (np.add(size, rng.uniform(0.05, 0.95, 2)) / original).tolist()
        x = (int(rng.integers(1, 4)), int(rng.integers(2, 20)), *original)
        return cls(x, size, align_corners, tuple(scales) if scaled else None, antialias)

    @property
    def y(self):
        return (*self.x[:2], *self.size)

    def _case(self, function, layout, arrays):
        attributes = {
            "align_corners": self.align_corners,
            "scales": self.scales,
            "data_format": "NHWC" if layout == "last" else "NCHW",
            "antialias": self.antialias,
        }
        return Case(function, arrays | attributes)

    def forward(self, dtype=FLOAT32, layout="first", **fills):
        arrays = _activation("image", self.x, dtype, layout, fills)
        return self._case(gk.resize_bicubic, layout, arrays | {"size": self.size})

    def gradient(self, dtype=FLOAT32, layout="first", **fills):
        arrays = _activation("grads", self.y, dtype, layout, fills)
        arrays["original_image"] = _arranged(self.x, layout)
        return self._case(gk.resize_bicubic_grad, layout, arrays)


@dataclass(frozen=True)
class Norm:
    x: tuple
    groups: int
    swish_scale: float = 1.0
    activate: bool = True

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)
        axes = int(rng.integers(0, 4))
        spatial = _integers(rng, 2, [0, 150, 14, 6][axes], axes) if axes else ()
        groups, per_group = int(rng.integers(1, 7)), int(rng.integers(3 if axes else 6, 14))
        x = (int(rng.integers(1, 4)), groups * per_group, *spatial)
        return cls(x, groups, float(rng.choice([1, 1, 1.702, -0.5])), bool(rng.random() < 0.8))

    def _arguments(self, dtype, layout, fills):
        # An offset keeps the means from cancelling to zero.
        usual = {"x": normal(2, 1.5), "gamma": normal(1, 0.5), "beta": normal(0, 0.5)}
        fills = fills if "all" in fills else usual | fills
        return _activation("x", self.x, dtype, layout, fills) | {
            "gamma": make("gamma", self.x[1:2], dtype, fills),
            "beta": make("beta", self.x[1:2], dtype, fills),
            "num_groups": self.groups,
            "data_format": "NHWC" if layout == "last" else "NCHW",
            "swish_scale": self.swish_scale,
            "activate": self.activate,
        }

    def forward(self, dtype=FLOAT32, layout="first", **fills):
        return Case(gk.group_norm_swish, self._arguments(dtype, layout, fills))

    def gradient(self, dtype=FLOAT32, layout="first", **fills):
        """Given the true mean and rstd, rounded to float32 unless `dtype` is wider."""
        arguments = self._arguments(dtype, layout, fills)
        _, mean, rstd = gk.reference.group_norm_swish(**arguments)
        wide = np.promote_types(dtype, FLOAT32)
        arguments |= {"mean": mean.astype(wide), "rstd": rstd.astype(wide)}
        arguments |= _activation("dy", self.x, dtype, layout, fills)
        return Case(gk.group_norm_swish_grad, arguments)
