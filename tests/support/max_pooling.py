"""Layers of max pooling, like those in `layers`, with PyTorch as their oracle."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

import gradkernels as gk
from tests.support.case import Case
from tests.support.data import EDGES, FLOAT32, activation_axes, make, widened


def awkward(rng, shape):
    """Ties, zeros of both signs, infinities and NaN."""
    values = np.array([-np.inf, -1, -0.0, 0.0, 1, np.inf, np.nan], np.float32)
    return rng.choice(values, shape, p=[0.4, 0.15, 0.15, 0.15, 0.1, 0.02, 0.03])


@dataclass(frozen=True)
class MaxPool:
    """One to three axes, as `kernel` has. x may lack its batch axis."""

    x: tuple
    kernel: tuple
    stride: tuple | int | None = None
    padding: tuple | int = 0
    dilation: tuple | int = 1
    ceil_mode: bool = False

    @classmethod
    def random(cls, seed):
        """No window is empty."""
        rng = np.random.default_rng(seed)
        rank = int(rng.integers(1, 4))
        kernel, stride = rng.integers(1, 6, rank), rng.integers(1, 4, rank)
        dilation = rng.integers(1, 4, rank) if rng.random() < 0.3 else np.ones(rank, int)
        padding = rng.integers(0, kernel // 2 + 1)
        least = np.maximum((kernel - 1) * dilation + 1 - 2 * padding, dilation)
        sizes = least + rng.integers(0, [4, 8, 50][-rank:])
        x = np.array([rng.integers(1, 3), rng.choice(EDGES[:14]), *sizes])[
            int(rng.random() < 0.2) :
        ]
        parts = (tuple(part.tolist()) for part in (x, kernel, stride, padding, dilation))
        return cls(*parts, ceil_mode=bool(rng.random() < 0.5))

    @property
    def window(self):
        """The arguments that follow x, here and in PyTorch."""
        names = "kernel_size", "stride", "padding", "dilation", "ceil_mode"
        values = self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode
        return dict(zip(names, values, strict=True))

    def axes(self, layout):
        """The transposition from channels-first to `layout`."""
        return activation_axes(len(self.x), layout, len(self.x) - len(self.kernel) - 1)

    def in_pytorch(self, dtype=FLOAT32, layout="first", **fills):
        """y, indices and dx, computed channels-first in float64."""
        x = torch.from_numpy(widened(make("x", self.x, dtype, fills))).requires_grad_()
        pool = getattr(functional, f"max_pool{len(self.kernel)}d")
        y, indices = pool(x, **self.window, return_indices=True)
        y.backward(torch.from_numpy(widened(make("grad_output", tuple(y.shape), dtype, fills))))
        results = y.detach(), indices, x.grad
        return [result.permute(self.axes(layout)).contiguous().numpy() for result in results]

    def _case(self, function, layout, **arguments):
        spatial = {1: "L", 2: "HW", 3: "DHW"}[len(self.kernel)]
        data_format = f"N{spatial}C" if layout == "last" else f"NC{spatial}"
        return Case(function, arguments | self.window | {"data_format": data_format})

    def forward(self, dtype=FLOAT32, layout="first", return_indices=True, **fills):
        x = make("x", self.x, dtype, fills, self.axes(layout))
        return self._case(gk.max_pool, layout, x=x, return_indices=return_indices)

    def gradient(self, dtype=FLOAT32, layout="first", **fills):
        axes, indices = self.axes(layout), self.in_pytorch(dtype, **fills)[1]
        arrays = {
            "grad_output": make("grad_output", indices.shape, dtype, fills, axes),
            "indices": np.ascontiguousarray(indices.transpose(axes)),
            "x": tuple(self.x[axis] for axis in axes),
        }
        return self._case(gk.max_pool_grad, layout, **arrays)
