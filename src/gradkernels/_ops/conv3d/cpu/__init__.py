"""The CPU implementations of the three convolution operators, and the choice among them.

Each implementation models its own cycles on one thread. Unless it is forced, it declines a problem
on which a later one is cheaper.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Implementation, Plan, Setting
from gradkernels._cpu.product import Lanes
from gradkernels._ops.conv3d.cpu.design import Design
from gradkernels._ops.conv3d.cpu.direct.correlation import DirectCorrelation
from gradkernels._ops.conv3d.cpu.direct.summation import DirectSummation
from gradkernels._ops.conv3d.cpu.geometry import Geometry
from gradkernels._ops.conv3d.cpu.winograd.correlation import WinogradCorrelation
from gradkernels._ops.conv3d.cpu.winograd.summation import WinogradSummation
from gradkernels._ops.conv3d.cpu.winograd.tiles import tilings
from gradkernels._ops.conv3d.problem import Convolution


def _implementations(
    winograd: Callable[..., Design], direct: Callable[..., Design], positions: Lanes
) -> tuple[Implementation[Any], ...]:
    """`positions` is the dimension of the direct product that runs over them."""

    def best_winograd(geometry: Geometry) -> Design:
        designs = [winograd(geometry, tiling) for tiling in tilings(geometry)]
        best = min(designs, key=lambda design: design.cycles)
        if math.isinf(best.cycles):
            raise DeclinedError("its transforms would take too much memory")
        return best

    designers: dict[str, Callable[[Geometry], Design]] = {
        "winograd": best_winograd,
        "depthwise": lambda geometry: direct(geometry.groups_as_outputs(), Lanes.DIAGONAL),
        "thin": lambda geometry: direct(geometry, positions),
        "direct": lambda geometry: direct(geometry, Lanes.COLUMNS),
    }

    def rival_cycles(name: str, geometry: Geometry) -> float:
        with contextlib.suppress(DeclinedError):
            return designers[name](geometry).cycles
        return math.inf

    def implementation(name: str, rivals: list[str]) -> Implementation[Any]:
        def plan(problem: Convolution, setting: Setting) -> Plan:
            geometry = Geometry.of(problem, setting)
            design = designers[name](geometry)
            for rival in [] if setting.forced else rivals:
                if (cycles := rival_cycles(rival, geometry)) <= design.cycles:
                    costs = f"{design.cycles:.3g} cycles against {cycles:.3g}"
                    raise DeclinedError(f"modelled at {costs} for {rival!r}")
            return design.program(setting)

        return Implementation(name, plan)

    names = list(designers)
    return tuple(implementation(name, names[i + 1 :]) for i, name in enumerate(names))


FILTER_GRADIENT = _implementations(WinogradSummation, DirectSummation, Lanes.DEPTH)
FORWARD = INPUT_GRADIENT = _implementations(WinogradCorrelation, DirectCorrelation, Lanes.ROWS)
