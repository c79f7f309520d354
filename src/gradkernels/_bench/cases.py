"""What the benchmark runs: suites, and the cases that a command line selects from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gradkernels import hifloat8
from gradkernels._bench.layers.base import Arrays, Invocation, Layer
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import KERNEL_TYPES, DType

T = TypeVar("T")

LAYOUTS = "first", "last"
"""Where the channels may lie in memory."""
DTYPES = {dtype.label: dtype for dtype in (*KERNEL_TYPES, DType.HIFLOAT8)}


class Named(NamedTuple):
    """A layer of a real model, cropped for a CPU, and its input's shape at full size."""

    name: str
    layer: Layer
    full_x: Shape

    def sized(self, full: bool) -> Layer:
        """The layer at full size, or as cropped."""
        return replace(self.layer, x=self.full_x) if full else self.layer


class Suite(NamedTuple):
    """Subjects whose speed-ups are averaged together. The first stands for all in a quick run."""

    summary: str
    entries: Sequence[Named] | dict[str, Any]
    """Layers; or, by name, PyTorch's networks or JAX's functions."""
    by_default: bool = True
    """Whether it runs when the command line names no suite."""
    direction: str | None = None
    """The pass to time, "step" or "forward". None for layers, where the command line chooses."""
    dtypes: Sequence[DType] = KERNEL_TYPES
    """The types to run when the command line names none."""

    def subjects(self, full_size: bool = False) -> dict[str, Any]:
        """Each layer, network or function by its name."""
        if isinstance(self.entries, dict):
            return self.entries
        return {entry.name: entry.sized(full_size) for entry in self.entries}


@dataclass(frozen=True)
class Case(Generic[T]):
    """A layer, network or function in one direction and type. Its layouts share their data."""

    suite: str
    name: str
    subject: T
    direction: str
    dtype: DType

    def labels(self, layout: str) -> tuple[str, str, str, str, str]:
        """The first fields of the case's `Result` in a layout."""
        return self.suite, self.direction, self.name, self.dtype.label, layout

    @property
    def stored(self) -> DType:
        """The type that holds the data. Every HiFloat8 value is exact in bfloat16."""
        return DType.BFLOAT16 if self.dtype is DType.HIFLOAT8 else self.dtype

    def random(self: "Case[Layer]") -> Arrays:
        """A layer's arrays, channels first: seeded normal data that is exact in the case's type."""
        generator = np.random.default_rng(0)

        def draw(shape: Shape) -> NumpyArray:
            values = generator.standard_normal(shape, np.float32)
            if self.dtype is DType.HIFLOAT8:
                values = hifloat8.decode(hifloat8.encode(values))
            return values.astype(self.stored.numpy, copy=False)

        return self.subject.arrays(draw)

    def ours(self: "Case[Layer]", arrays: Arrays, last: bool) -> Invocation:
        """Our call of a layer, on arrays whose axes are in the layout's order."""
        if self.dtype is DType.HIFLOAT8:
            arrays = arrays | {name: hifloat8.encode(arrays[name]) for name in ("x", "dy")}
        return self.subject.ours(self.direction, arrays, last)


def arranged(arrays: Arrays, last: bool) -> Arrays:
    """Channels-first NumPy arrays in a layout: dense, with their axes in memory order."""
    if not last:
        return arrays
    return {name: np.moveaxis(a, 1, -1).copy() if a.ndim > 2 else a for name, a in arrays.items()}
