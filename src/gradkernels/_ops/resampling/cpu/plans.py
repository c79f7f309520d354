"""The CPU implementations of resampling."""

from collections.abc import Sequence
from functools import partial

from gradkernels._core.plan import Implementations, Plan, Setting
from gradkernels._ops.resampling.cpu import spread, tiling
from gradkernels._ops.resampling.problem import Resampling
from gradkernels._ops.resampling.weights import separable

_TABLE_BYTES = 256
"""For each element along an axis, an upper bound on the tables and on what building them takes."""

_PLANNERS = {"spread": spread.plan, "direct": tiling.plan}


def _plan(name: str, problem: Resampling, setting: Setting) -> Plan:
    return _PLANNERS[name](separable(problem, setting, _TABLE_BYTES, exact=True), setting)


def implementations(names: Sequence[str]) -> Implementations:
    """Those that have one of `names`."""
    return {name: partial(_plan, name) for name in _PLANNERS if name in names}
