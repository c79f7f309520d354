"""The CPU implementations of resampling."""

from collections.abc import Sequence
from functools import partial

from gradkernels._core.plan import Implementations, Plan, Setting
from gradkernels._cpu.program import Program
from gradkernels._ops.resampling.cpu import gather, spread, tiling
from gradkernels._ops.resampling.cpu.layouts import OneLayout
from gradkernels._ops.resampling.problem import Resampling
from gradkernels._ops.resampling.weights import separable

_TABLE_BYTES = 256
"""For each element along an axis, an upper bound on the tables and on what building them takes."""

_PLANNERS = {"spread": spread.plan, "gather": gather.plan, "direct": tiling.plan}


def _plan(name: str, problem: Resampling, setting: Setting) -> Plan:
    memory = OneLayout(problem, setting)
    mapping = separable(problem, memory.setting, _TABLE_BYTES, exact=True)
    cut, step = _PLANNERS[name](mapping, memory)
    return Program(cut, memory, memory.around(step))


def implementations(names: Sequence[str]) -> Implementations:
    """The implementations that have one of `names`."""
    return {name: partial(_plan, name) for name in _PLANNERS if name in names}
