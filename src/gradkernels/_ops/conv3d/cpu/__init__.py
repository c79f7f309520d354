"""The CPU implementations of the three convolution operators, and the choice among them.

Each implementation models its own cycles on one thread. Unless it is forced, it declines a problem
on which a later one is cheaper.
"""

from collections.abc import Callable
from typing import Any, Protocol

from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Implementation, Plan, Setting
from gradkernels._ops.conv3d.cpu.direct.correlation import DirectCorrelation
from gradkernels._ops.conv3d.cpu.direct.summation import DirectSummation
from gradkernels._ops.conv3d.cpu.geometry import Geometry
from gradkernels._ops.conv3d.cpu.winograd.correlation import WinogradCorrelation
from gradkernels._ops.conv3d.cpu.winograd.summation import WinogradSummation
from gradkernels._ops.conv3d.cpu.winograd.tiles import tilings
from gradkernels._ops.conv3d.problem import Convolution


class _Design(Protocol):
    @property
    def cycles(self) -> float: ...

    def program(self, setting: Setting) -> Plan: ...


def _implementations(
    winograd: Callable[..., _Design], direct: Callable[..., _Design]
) -> tuple[Implementation[Any], ...]:
    def best_winograd(geometry: Geometry) -> _Design:
        designs = [winograd(geometry, tiling) for tiling in tilings(geometry)]
        return min(designs, key=lambda design: design.cycles)

    designers: dict[str, Callable[[Geometry], _Design]] = {
        "winograd": best_winograd,
        "thin": lambda geometry: direct(geometry, thin=True),
        "direct": lambda geometry: direct(geometry, thin=False),
    }

    def implementation(name: str, rivals: list[str]) -> Implementation[Any]:
        def plan(problem: Convolution, setting: Setting) -> Plan:
            geometry = Geometry.of(problem, setting)
            design = designers[name](geometry)
            for rival in [] if setting.forced else rivals:
                cycles = designers[rival](geometry).cycles
                if cycles <= design.cycles:
                    costs = f"{design.cycles:.3g} cycles against {cycles:.3g}"
                    raise DeclinedError(f"modelled at {costs} for {rival!r}")
            return design.program(setting)

        return Implementation(name, plan)

    names = list(designers)
    return tuple(implementation(name, names[i + 1 :]) for i, name in enumerate(names))


FILTER_GRADIENT = _implementations(WinogradSummation, DirectSummation)
FORWARD = INPUT_GRADIENT = _implementations(WinogradCorrelation, DirectCorrelation)
