"""The CPU implementations of a separable operator."""

from collections.abc import Callable
from typing import Any

from gradkernels._core import workspace
from gradkernels._core.errors import named
from gradkernels._core.plan import Implementation, Plan, Setting
from gradkernels._core.problem import Problem
from gradkernels._ops.separable import spread, tiling
from gradkernels._ops.separable.bands import Separable

_TABLE_BYTES = 256
"""For each element along an axis, an upper bound on the tables and on what building them takes."""

PLANNERS = {"spread": spread.plan, "direct": tiling.plan}


def implementations(
    mapping: Callable[[Any, bool], Separable], *names: str
) -> tuple[Implementation[Any], ...]:
    """The named implementations, for problems that `mapping` turns into separable maps."""

    def implementation(name: str) -> Implementation[Any]:
        def plan(problem: Problem, setting: Setting) -> Plan:
            source, result = problem.inputs[0], problem.results[0]
            assert result is not None
            lengths = sum(sum(port.spatial) for port in (source, result))
            workspace.check_fits(f"the tables for {named(source.name)}", _TABLE_BYTES * lengths)
            channels_last = setting.buffers[source.name].channels_last
            return PLANNERS[name](mapping(problem, channels_last), setting)

        return Implementation(name, plan)

    return tuple(map(implementation, names))
