"""The seeded random choices of sizes, attributes and values from which one case is drawn."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gradkernels import hifloat8
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType

T = TypeVar("T")

KINDS = "random", "edges", "tiles", "hard", "integer"
LAYOUTS = "first", "last"

_AROUND_TILES = [size + step for size in (8, 16, 32, 64, 128) for step in (-1, 0, 1)]


@dataclass
class Sampler:
    """Draws for one case, with generators whose sequences Python and NumPy promise to keep."""

    seed: str
    kind: str
    dtype: DType
    layout: str
    shape: Shape | None
    """The shape of the forward's input, channels first; None to draw one."""
    attributes: Mapping[str, Any]
    """The attributes that the case must have, with their values."""

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed).random
        self._values = np.random.RandomState(self.between(0, 2**32 - 1))

    def between(self, low: int, high: int) -> int:
        """An integer from `low` to `high`, both included."""
        return low + int(self._random() * (high - low + 1))

    def pick(self, *choices: T) -> T:
        return choices[self.between(0, len(choices) - 1)]

    def flag(self) -> bool:
        return self.pick(False, True)

    def edge(self, usual: T, *edges: T) -> T:
        """`usual`, but in a case of the kind "edges" as often one of the `edges`."""
        return self.pick(*edges) if self.kind == "edges" and self.flag() else usual

    def hazard(self, *names: str) -> str:
        """In a case of the kind "hard", one of these names for what makes it so; else ""."""
        return self.pick(*names) if self.kind == "hard" else ""

    def sizes(self, rank: int) -> list[int]:
        """The sizes of a forward's input, channels first."""
        if self.shape:
            return list(self.shape)
        longest = {0: 0, 1: 40, 2: 14}.get(rank, 8 if rank == 3 else 3)
        sizes = [self.between(1, 3), self.between(2, 12)]
        for _ in range(rank):
            sizes.append(self.edge(self.between(min(3, longest - 1), longest), 1, 2, longest))
        if self.kind == "tiles":
            sizes[self.pick(1, -1)] = self.pick(*_AROUND_TILES)
        return sizes

    def arranged(self, sizes: Sequence[T]) -> list[T]:
        """Channels-first sizes, or letters, in the case's layout."""
        return [sizes[0], *sizes[2:], sizes[1]] if self.layout == "last" else list(sizes)

    def data_format(self, rank: int) -> str:
        axes = "DHW" if rank > 2 else "HW" if rank == 2 else "L"
        return "".join(self.arranged(f"NC{axes}"))

    def values(self, shape: Sequence[int], hazard: str = "", mean: float = 0) -> NumpyArray:
        """Values in float64: normally distributed, unless the kind or `hazard` differs."""
        if self.kind == "integer":
            return self._values.randint(-4, 5, shape, np.int32).astype(np.float64)
        drawn = self._values.standard_normal(shape)
        match hazard:
            case "ones":
                return np.ones(shape)
            case "constant":
                return np.full(shape, 0.1)
            case "one sign":
                return np.abs(drawn)
            case "blank background":
                drawn.flat[: drawn.size * 2 // 3] = 0
            case "large":
                return (8 + drawn) * 2000
            case "infinity":
                drawn.flat[self.between(0, drawn.size - 1)] = self.pick(math.inf, -math.inf)
        return drawn + mean

    def stored(self, values: NumpyArray, dtype: DType | None = None) -> Any:
        """`values` as a read-only array of `dtype`, which is by default the case's type."""
        dtype = dtype or self.dtype
        if is_encoded := dtype is DType.HIFLOAT8:
            values = hifloat8.to_bits(hifloat8.encode(values))
        array = values.astype(dtype.numpy, order="C")
        array.flags.writeable = False
        return hifloat8.from_bits(array) if is_encoded else array

    def array(self, shape: Sequence[int], hazard: str = "", mean: float = 0) -> Any:
        return self.stored(self.values(shape, hazard, mean))
