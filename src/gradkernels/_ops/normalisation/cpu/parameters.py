"""The parameters of a normalisation in a plan, and the last step of their gradients."""

from gradkernels._core.dtypes import DType
from gradkernels._cpu.jit import Pointer
from gradkernels._cpu.partials import adding_step
from gradkernels._cpu.program import Memory, Step
from gradkernels._ops.normalisation.cpu.elements import FixedActivator
from gradkernels._ops.normalisation.problem import Normalisation

MOST_PARTIAL_SUMS = 128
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
