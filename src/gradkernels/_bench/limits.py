"""Kernels that measure the CPU's peak arithmetic and copy rates, on the operators' own threads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gradkernels._core.arrays import NumpyArray, empty_bytes
from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Buffer, Setting
from gradkernels._core.settings import get_num_threads
from gradkernels._core.workspace import whole_lines
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div
from gradkernels._cpu.jit import Const, Pointer, Var, fma, loop, minimum, splat, vector_lanes
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Program, Step

_STEPS = 1 << 16
_TASKS_PER_THREAD = 32
"""Tasks of `_STEPS` multiply-adds a chain. In all about 10 ms, to hide waking the threads."""

_COPY_ELEMENTS = 1 << 14
"""Elements that one task copies."""


@dataclass(frozen=True)
class MultiplyAdds(Kernel):
    """Independent chains of s = s·factor + factor, which never leave the registers."""

    sums: Pointer  # (tasks, chains, lanes)
    factor: float
    steps: int
    chains: Const[int]

    def run(self, task: int) -> None:
        factor = splat(self.factor)
        chains = [Var(splat(float(start))) for start in range(self.chains)]
        for _ in loop(self.steps):
            for chain in chains:
                chain.value = fma(chain.value, factor, factor)
        for index, chain in enumerate(chains):
            self.sums.store((task * self.chains + index) * vector_lanes(), chain.value)


@dataclass(frozen=True)
class Copy(Kernel):
    """sink[i] = source[i] for i below `count`, which is a whole number of vectors."""

    source: Pointer
    sink: Pointer
    count: int

    def run(self, task: int) -> None:
        start = task * _COPY_ELEMENTS
        for i in loop(start, minimum(start + _COPY_ELEMENTS, self.count), vector_lanes()):
            self.sink.store(i, self.source.load(i))


def _memory(*names: str) -> Memory:
    buffers = {name: Buffer(slot, DType.FLOAT32, False) for slot, name in enumerate(names)}
    return Memory(Setting(buffers, get_num_threads(), forced=False))


def _runner(memory: Memory, step: Step, *arrays: NumpyArray) -> Callable[[], NumpyArray]:
    """A compiled call that runs `step` on `arrays` and returns the last of them."""
    program, addresses = Program("", memory, [step]), [array.ctypes.data for array in arrays]

    def run() -> NumpyArray:
        program.run(addresses, 0)
        return arrays[-1]

    run()
    return run


def multiply_adds() -> tuple[Callable[[], NumpyArray], int]:
    """A call that keeps every thread's multiply-add units full, and its count of operations."""
    cpu, memory = target.current(), _memory("sums")
    chains, tasks = cpu.registers - 4, _TASKS_PER_THREAD * memory.setting.threads
    sums = np.empty(tasks * chains * cpu.lanes, np.float32)
    kernel = MultiplyAdds(memory.array("sums"), 0.5, _STEPS, chains)
    return _runner(memory, Step(kernel, tasks, tasks * _STEPS), sums), 2 * _STEPS * sums.size


def copies(traffic: int) -> list[Callable[[], object]]:
    """Ways to read and write `traffic` bytes in all: on our threads, and by the C library."""
    memory, size = _memory("source", "sink"), whole_lines(ceil_div(traffic, 2))
    source, sink = (empty_bytes(size).view(np.float32) for _ in range(2))
    source.fill(1)
    kernel = Copy(memory.array("source"), memory.array("sink"), source.size)
    step = Step(kernel, ceil_div(source.size, _COPY_ELEMENTS), source.size)
    return [_runner(memory, step, source, sink), partial(np.copyto, sink, source)]
