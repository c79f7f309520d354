"""What to run: the user's choices, and the calls that they come to."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from gradkernels import hifloat8
from gradkernels._bench.jax_suites import JAX_SUITES
from gradkernels._bench.layers import Arrays, Layer, text
from gradkernels._bench.layers.base import Invocation
from gradkernels._bench.networks import NETWORK_SUITES
from gradkernels._bench.suites import SUITES, Named
from gradkernels._bench.usage import UsageError
from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import KERNEL_TYPES, DType

T = TypeVar("T")

LAYOUTS = "first", "last"
DTYPES = {dtype.label: dtype for dtype in (*KERNEL_TYPES, DType.HIFLOAT8)}


@dataclass(frozen=True)
class Case:
    """One layer in one direction and type. Its layouts share their data."""

    suite: str
    name: str
    layer: Layer
    direction: str
    dtype: DType

    @property
    def stored(self) -> DType:
        """The type that holds the data. Every HiFloat8 value is exact in bfloat16."""
        return DType.BFLOAT16 if self.dtype is DType.HIFLOAT8 else self.dtype

    def random(self) -> Arrays:
        """Seeded normal data that is exact in the case's type, channels first."""
        generator = np.random.default_rng(0)

        def draw(shape: Shape) -> NumpyArray:
            values = generator.standard_normal(shape, np.float32)
            if self.dtype is DType.HIFLOAT8:
                values = hifloat8.decode(hifloat8.encode(values))
            return values.astype(self.stored.numpy, copy=False)

        return self.layer.arrays(draw)

    def ours(self, arrays: Arrays, last: bool) -> Invocation:
        """Our call, on arrays whose axes are in the layout's order."""
        if self.dtype is DType.HIFLOAT8:
            arrays = arrays | {name: hifloat8.encode(arrays[name]) for name in ("x", "dy")}
        return self.layer.ours(self.direction, arrays, last)


def arranged(arrays: Arrays, last: bool) -> Arrays:
    """Channels-first NumPy arrays in a layout: dense, with their axes in memory order."""
    if not last:
        return arrays
    return {name: np.moveaxis(a, 1, -1).copy() if a.ndim > 2 else a for name, a in arrays.items()}


class Selection(NamedTuple):
    """The part of a command line that chooses layers."""

    words: Sequence[str]
    """Names of suites, none for the default ones; or one layer, written out."""
    match: str
    dtypes: Sequence[str]
    """Empty for the default ones."""
    layouts: Sequence[str]
    directions: Sequence[str]
    quick: bool = False

    @property
    def is_own_layer(self) -> bool:
        first = next(iter(self.words), "")
        return any("=" in word for word in self.words) or first in text.KINDS.keys() - SUITES

    def types(self, default: Sequence[DType]) -> Sequence[DType]:
        """The types to run."""
        return [DTYPES[name] for name in self.dtypes] or (default[:1] if self.quick else default)

    def among(self, named: dict[str, T]) -> dict[str, T]:
        """The members of a suite to run."""
        chosen = [item for item in named.items() if self.match.lower() in item[0].lower()]
        return dict(chosen[:1] if self.quick else chosen)

    def cases(self, full_size: bool = False) -> Iterator[Case]:
        """Every combination that the library supports, grouped by suite and direction."""
        for suite, entries in self._suites().items():
            chosen = self.among({entry.name: entry.sized(full_size) for entry in entries})
            for direction, (name, layer), dtype in itertools.product(
                self.directions, chosen.items(), self.types(KERNEL_TYPES)
            ):
                takes_type = dtype is not DType.HIFLOAT8 or layer.takes_hifloat8(direction)
                if direction in layer.directions and takes_type:
                    yield Case(suite, name, layer, direction, dtype)

    def _suites(self) -> dict[str, Sequence[Named]]:
        if self.is_own_layer:
            layer = text.parse(self.words)
            return {"custom": [Named(layer.operator, layer, layer.x)]}
        names = self.words or [name for name, suite in SUITES.items() if suite.by_default]
        for name in names:
            if name not in (known := [*SUITES, *NETWORK_SUITES, *JAX_SUITES]):
                raise UsageError(f"there is no suite {name!r}; choose from {', '.join(known)}")
        return {name: SUITES[name].entries for name in names if name in SUITES}
