"""The seeded random choices of sizes, attributes and values from which one case is drawn."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from gradkernels import hifloat8
from gradkernels._conformance.case import widened
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType

T = TypeVar("T")

KINDS = "random", "edges", "tiles", "hard", "integer", "large", "huge"
LAYOUTS = "first", "last"

LARGE = 1 << 16
"""A "large" case's input has more elements than this, which is as far as 16-bit offsets reach."""

HUGE_SAMPLES = 3
"""The samples that a "huge" case stores."""

_PLANNED_DRAWS = 20
"""Draws before a case gives up its turn's choices, which a wanted shape or attribute may forbid."""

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
    turn: int = 0
    """How many cases of this kind come before this one in its series."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Choices that shrinking fixes, named as in `settings.py`."""
    sources: Mapping[str, Any] = field(default_factory=dict)
    """For some inputs' names, an array to draw their values from."""
    refusals: int = 0
    """How many earlier draws for this case were invalid."""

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

    @property
    def _is_planned(self) -> bool:
        """Whether choices still follow `turn`. After many refusals they are left to chance."""
        return self.refusals < _PLANNED_DRAWS

    def in_turn(self, *choices: T, offset: int = 0) -> T:
        """`pick`, but evenly over a series, so that even a short one has each choice."""
        place = self.turn + 2 * KINDS.index(self.kind) + offset
        return choices[place % len(choices)] if self._is_planned else self.pick(*choices)

    def edge_in_turn(self, usual: T, *edges: T, offset: int = 0) -> T:
        """`edge`, but a series begins with each of the `edges` once."""
        if self.kind == "edges" and self.turn < len(edges):
            return self.in_turn(*edges, offset=offset)
        return self.edge(usual, *edges)

    def setting(self, name: str, drawn: T) -> T:
        """The value that `settings` fixes for the choice with this name, or else `drawn`."""
        chosen: T = self.settings.get(name, drawn)
        return chosen

    def settled(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        """`setting` for each of several choices."""
        return {name: self.setting(name, it) for name, it in drawn.items()}

    def as_wanted(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        """`drawn`, with the user's `attributes` put in. A wanted list is too rare to wait for."""
        return {name: self.attributes.get(name, it) for name, it in drawn.items()}

    def keeps_size(self) -> bool:
        """Whether to draw a result about as large as the input, so that both need wide offsets."""
        is_meant = self.kind == "huge" or (self.kind == "large" and self.turn % 3 == 0)
        return is_meant and self._is_planned

    def _enlarged(self, sizes: list[int]) -> list[int]:
        """Sizes past `LARGE` elements: in turn by their positions, channels and samples."""
        rank, way = len(sizes) - 2, self.turn % 3 if self.kind == "large" else 0
        if way == 0 and rank > 1:
            side = math.ceil(LARGE ** (1 / rank)) + 1
            return [1, 2, *(self.between(side, side + side // 8) for _ in range(rank))]
        axis = 0 if way == 2 else 1
        sizes[1 - axis] = self.between(16, 40) if axis == 0 else sizes[0]
        sizes[axis] = self.between(LARGE, 2 * LARGE) // (math.prod(sizes) // sizes[axis]) + 1
        return sizes

    def sizes(self, rank: int) -> list[int]:
        """The sizes of a forward's input, channels first."""
        sizes = list(self.shape or self._drawn_sizes(rank))
        return [HUGE_SAMPLES, *sizes[1:]] if self.kind == "huge" else sizes

    def _drawn_sizes(self, rank: int) -> list[int]:
        longest = {0: 0, 1: 40, 2: 14}.get(rank, 8 if rank == 3 else 3)
        sizes = [self.between(1, 3), self.between(2, 12)]
        for _ in range(rank):
            sizes.append(self.edge(self.between(min(3, longest - 1), longest), 1, 2, longest))
        if self.kind == "tiles":
            sizes[self.pick(1, -1)] = self.pick(*_AROUND_TILES)
        return self._enlarged(sizes) if self.kind in ("large", "huge") else sizes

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

    def _drawn_from(self, source: NumpyArray, shape: Sequence[int]) -> NumpyArray:
        """Values picked among those of `source`. Its largest, say an infinity, is among them."""
        values = self._values.choice(source.ravel(), shape)
        values.flat[self.between(0, values.size - 1)] = source.flat[np.argmax(np.abs(source))]
        return values

    def arrays(
        self, shapes: Mapping[str, Sequence[int]], hazard: str = "", mean: float = 0
    ) -> dict[str, Any]:
        """Inputs in the case's type, with these names and shapes."""
        return {
            name: self.stored(
                self._drawn_from(widened(self.sources[name]), shape)
                if name in self.sources
                else self.values(shape, hazard, mean)
            )
            for name, shape in shapes.items()
        }
