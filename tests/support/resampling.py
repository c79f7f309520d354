"""Layers for `resize` and `adaptive_avg_pool`, of any rank."""

from dataclasses import dataclass

import numpy as np

import gradkernels as gk
from tests.support.case import Case
from tests.support.data import FLOAT32, activation_axes, make

MODES = ("nearest", "nearest-exact", "linear", "cubic")


@dataclass(frozen=True)
class Resampled:
    """Resizing in `mode`, or without one, adaptive pooling. x is (N, C, ...)."""

    x: tuple
    size: tuple
    mode: str | None = None
    align_corners: bool = False
    scales: tuple | None = None
    antialias: bool = False

    @classmethod
    def random(cls, seed, modes=MODES):
        rng = np.random.default_rng(seed)
        rank, mode = int(rng.integers(1, 4)), modes[rng.integers(len(modes))]
        before, after = rng.integers(1, [6, 10, 70][-rank:], (2, rank)).tolist()
        x = (int(rng.integers(1, 3)), int(rng.choice([2, 3, 5, 16, 21, 40, 70])), *before)
        if mode is None:
            return cls(x, tuple(after))
        aligned, antialias = ((rng.random(2) < 0.3) & (mode in ("linear", "cubic"))).tolist()
        scales = tuple((np.add(after, rng.uniform(0.05, 0.95, rank)) / before).tolist())
        return cls(x, tuple(after), mode, aligned, [None, scales][rng.integers(2)], antialias)

    @property
    def y(self):
        return (*self.x[:2], *self.size)

    def _case(self, suffix, layout, arguments):
        spatial = ("L", "HW", "DHW")[len(self.size) - 1]
        arguments["data_format"] = f"N{spatial}C" if layout == "last" else f"NC{spatial}"
        if self.mode is None:
            return Case(getattr(gk, f"adaptive_avg_pool{suffix}"), arguments)
        names = "mode", "align_corners", "scales", "antialias"
        sampling = {name: getattr(self, name) for name in names}
        return Case(getattr(gk, f"resize{suffix}"), arguments | sampling)

    def forward(self, dtype=FLOAT32, layout="first", **fills):
        x = make("x", self.x, dtype, fills, activation_axes(len(self.x), layout))
        return self._case("", layout, {"x": x, "size": self.size})

    def gradient(self, dtype=FLOAT32, layout="first", **fills):
        axes = activation_axes(len(self.x), layout)
        dy, shape = make("grad_output", self.y, dtype, fills, axes), [self.x[i] for i in axes]
        return self._case("_grad", layout, {"grad_output": dy, "x": tuple(shape)})


DIRECTIONS = Resampled.forward, Resampled.gradient
