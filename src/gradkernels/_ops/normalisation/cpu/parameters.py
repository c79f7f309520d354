"""A normalisation's vectors in a plan: its parameters, their gradients, the running statistics."""

from dataclasses import dataclass

from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Setting
from gradkernels._cpu.indexing import vectors
from gradkernels._cpu.jit import Pointer, fma, sqrt
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.partials import adding_step
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.normalisation.cpu.elements import FixedActivator
from gradkernels._ops.normalisation.problem import Blending, Freezing, Normalisation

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


@dataclass(frozen=True)
class Freeze(Kernel):
    """scale = gamma / √(variance + eps) and shift = beta - mean · scale, in one task."""

    statistics: tuple[Pointer, ...]
    gamma: Pointer | None
    beta: Pointer | None
    results: tuple[Pointer, ...]
    channels: int
    eps: float

    def run(self, task: int) -> None:
        for channel, count in vectors(self.channels):
            mean, variance = (it.load(channel, count) for it in self.statistics)
            scale = (self.gamma.load(channel, count) if self.gamma else 1.0) / sqrt(
                variance + self.eps
            )
            shift = fma(-mean, scale, self.beta.load(channel, count) if self.beta else 0.0)
            for result, value in zip(self.results, (scale, shift), strict=True):
                result.store(channel, value, count)


def statistics_plan(problem: Blending | Freezing, setting: Setting) -> Program:
    """The plan for either problem of running statistics."""
    memory = Memory(setting)
    kernel: Kernel
    if isinstance(problem, Blending):
        arrays = memory.array("found"), memory.array("running")
        kernel = Blend(*arrays, problem.channels, problem.share, problem.kept)
    else:
        given, made = (
            tuple(map(memory.array, it)) for it in (("mean", "variance"), ("scale", "shift"))
        )
        gamma, beta = map(memory.optional_array, ("gamma", "beta"))
        kernel = Freeze(given, gamma, beta, made, problem.channels, problem.eps)
    return Program("one task", memory, [Step(kernel, 1, problem.channels)])
