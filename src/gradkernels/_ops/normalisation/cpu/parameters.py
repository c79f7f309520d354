"""A normalisation's vectors in a plan: its parameters, their gradients, the running statistics."""

from dataclasses import dataclass

from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Setting
from gradkernels._cpu.indexing import vectors
from gradkernels._cpu.jit import Pointer, fma
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.partials import adding_step
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.normalisation.cpu.elements import FixedActivator
from gradkernels._ops.normalisation.problem import Normalisation
from gradkernels._ops.normalisation.running import Blending

MOST_PARTIAL_SUMS = 256
"""The most partial sums that a channel has, which bounds the workspace and the last step's work."""


def inputs(
    problem: Normalisation, memory: Memory
) -> tuple[Pointer, Pointer | None, Pointer | None, FixedActivator]:
    """The first fields of every normalisation kernel: x, gamma, beta and the activation."""
    gamma, beta, slopes = map(memory.optional_array, ("gamma", "beta", "slopes"))
    return memory.array("x"), gamma, beta, FixedActivator.of(problem.activation, slopes)


def gradient_steps(
    problem: Normalisation, memory: Memory, rows: int
) -> tuple[tuple[Pointer, ...], list[Step]]:
    """`rows` of partial sums of dbeta, dgamma and any dslopes, and the step that adds them up.

    Both are empty if none of those gradients is wanted.
    """
    results = list(map(memory.optional_array, ("dbeta", "dgamma", "dslopes")))
    if not any(results):
        return (), []
    channels = problem.channels
    partial = [memory.shared(rows * channels, DType.FLOAT64) for _ in range(3 if results[2] else 2)]
    wanted = [(sums, result) for sums, result in zip(partial, results, strict=False) if result]
    return tuple(partial), [adding_step(rows, channels, channels, *wanted)]


@dataclass(frozen=True)
class Blend(Kernel):
    """running = found · share + running · kept, in float32. Its one task takes all channels."""

    found: Pointer
    running: Pointer
    channels: int
    share: float
    kept: float | None

    def run(self, task: int) -> None:
        for channel, count in vectors(self.channels):
            found = self.found.load(channel, count)
            if self.kept is None:
                blended = found * self.share
            else:
                blended = fma(found, self.share, self.running.load(channel, count) * self.kept)
            self.running.store(channel, blended, count)


def blending_plan(problem: Blending, setting: Setting) -> Program:
    """The plan that blends statistics."""
    memory = Memory(setting)
    arrays = memory.array("found"), memory.array("running")
    kernel = Blend(*arrays, problem.channels, problem.share, problem.kept)
    return Program("one task", memory, [Step(kernel, 1, problem.channels)])
