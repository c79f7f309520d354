"""The CPU implementations of average pooling and resizing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gradkernels._core.plan import Implementations, Plan, Setting
from gradkernels._cpu.jit import Pointer
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._cpu.transposing import transposing_step
from gradkernels._ops.resampling.cpu import direct, gather, spread, whole
from gradkernels._ops.resampling.problem import Resampling
from gradkernels._ops.resampling.weights import separable

_CACHED_BYTES = 16 << 20
"""Source and result stay in a last-level cache of 32 MiB if together they are smaller than this.

Storing the result past that cache would then take over twice as long."""


class OneLayout(Memory):
    """Memory in which source and result have one layout: the smaller may be a transposed copy."""

    def __init__(self, problem: Resampling, setting: Setting) -> None:
        ports = problem.inputs[0], problem.results[0]
        self._smaller, larger = sorted(ports, key=lambda port: math.prod(port.shape))
        given, name = setting.buffers[self._smaller.name], self._smaller.name
        self._is_last = setting.buffers[larger.name].channels_last
        buffers = setting.buffers | {name: given._replace(channels_last=self._is_last)}
        super().__init__(replace(setting, buffers=buffers))
        self._problem, self._copy = problem, None
        if given.channels_last != self._is_last:
            self._copy = self.shared(math.prod(self._smaller.shape), given.dtype)

    def array(self, name: str) -> Pointer:
        return self._copy if self._copy and name == self._smaller.name else super().array(name)

    def written_once(self, name: str, count: int, run: int) -> Pointer:
        source, result = self._problem.inputs[0], self.array(name)
        fits = (math.prod(source.shape) + count) * result.dtype.size < _CACHED_BYTES
        return result if fits else super().written_once(name, count, run)

    def around(self, steps: list[Step]) -> list[Step]:
        """`steps`, with the transposition that they need, if any."""
        if self._copy is None:
            return steps
        problem, smaller = self._problem, self._smaller
        sizes = math.prod(problem.x.batch), problem.x.channels, math.prod(smaller.spatial)
        given, copy = (super().array(smaller.name), not self._is_last), (self._copy, self._is_last)
        if smaller is problem.inputs[0]:
            return [transposing_step(given, copy, sizes), *steps]
        return [*steps, transposing_step(copy, given, sizes)]


_TABLE_BYTES = 256
"""The most bytes that the tables, and building them, take for each element along an axis."""

_PLANNERS = {
    "whole": whole.plan,
    "spread": spread.plan,
    "gather": gather.plan,
    "direct": direct.plan,
}


def _plan(name: str, problem: Resampling, setting: Setting) -> Plan:
    memory = OneLayout(problem, setting)
    mapping = separable(problem, memory.setting, _TABLE_BYTES, exact=True)
    cut, steps = _PLANNERS[name](mapping, memory)
    return Program(cut, memory, memory.around(steps))


def implementations(names: Sequence[str]) -> Implementations:
    """The implementations that have one of `names`."""
    return {name: partial(_plan, name) for name in _PLANNERS if name in names}
