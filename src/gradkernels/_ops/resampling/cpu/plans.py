"""The CPU implementations of average pooling and resizing."""

import math
from collections.abc import Sequence
from functools import partial

from gradkernels._core.plan import Implementations, Plan, Setting
from gradkernels._cpu.jit import Pointer
from gradkernels._cpu.program import Memory, Program
from gradkernels._ops.resampling.cpu import direct, gather, spread, whole
from gradkernels._ops.resampling.problem import Resampling
from gradkernels._ops.resampling.weights import separable

_CACHED_BYTES = 24 << 20
"""Source and result stay in a last-level cache of 32 MiB if together they are smaller than this.

Storing the result past that cache would then take over twice as long."""


class _Cached(Memory):
    """Memory that streams the result only if the source crowds it out of the cache."""

    def __init__(self, problem: Resampling, setting: Setting) -> None:
        super().__init__(setting)
        self._sources = math.prod(problem.inputs[0].shape)

    def written_once(self, name: str, count: int, run: int) -> Pointer:
        fits = (self._sources + count) * (result := self.array(name)).dtype.size < _CACHED_BYTES
        return result if fits else super().written_once(name, count, run)


_TABLE_BYTES = 256
"""The most bytes that the tables, and building them, take for each element along an axis."""

_PLANNERS = {
    "whole": whole.plan,
    "spread": spread.plan,
    "gather": gather.plan,
    "direct": direct.plan,
}


def _plan(name: str, problem: Resampling, setting: Setting) -> Plan:
    memory = _Cached(problem, setting)
    mapping = separable(problem, setting, _TABLE_BYTES, exact=True)
    cut, steps = _PLANNERS[name](mapping, memory)
    return Program(cut, memory, steps)


def implementations(names: Sequence[str]) -> Implementations:
    """The implementations that have one of `names`."""
    return {name: partial(_plan, name) for name in _PLANNERS if name in names}
