"""The choice among the CPU implementations of a convolution operator.

An implementation offers some designs, and each design models its cycles on one thread. Unless it is
forced, an implementation declines a problem on which another is cheaper.

A model's search for the best brick takes as long as a small convolution does. So it is left out
wherever a design's lower estimate shows that it cannot win, and it is made once for a *class* of
problems: those whose sizes round up to the same (`recipes.py`).
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gradkernels._core import dispatch
from gradkernels._core.caching import KEPT_CALLS
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Buffer, Caution, Implementations, Plan, Setting
from gradkernels._core.settings import get_num_threads
from gradkernels._cpu import target
from gradkernels._ops.convolution.cpu.designs import Design
from gradkernels._ops.convolution.cpu.direct.designs import (
    DirectFilterGradientDesign,
    direct_forward_designs,
)
from gradkernels._ops.convolution.cpu.direct.layout import Along
from gradkernels._ops.convolution.cpu.geometry import Geometry, as_one_row
from gradkernels._ops.convolution.cpu.recipes import Recipe, largest_alike
from gradkernels._ops.convolution.cpu.rival import rival_cycles
from gradkernels._ops.convolution.cpu.winograd.designs import winograd_designs
from gradkernels._ops.convolution.problem import Convolution, FilterGradient

_NAMES = "winograd", "depthwise", "thin", "direct"


def _designs(name: str, geometry: Geometry, of_filter: bool, caution: Caution) -> Iterator[Design]:
    """What an implementation offers, the most promising first."""
    if name == "winograd":
        if caution >= Caution.DIRECT:
            raise DeclinedError("it is switched off")
        return winograd_designs(geometry, of_filter)
    along = Along.POSITIONS if name == "thin" else Along.OUTPUTS
    if name == "depthwise":
        geometry, along = geometry.groups_as_outputs(), Along.GROUPS
    if of_filter:
        return iter([DirectFilterGradientDesign(geometry, along, caution is Caution.STRICT)])
    return direct_forward_designs(geometry, along)


class _Offer(NamedTuple):
    """An implementation's most promising design with its lower estimate, and its others."""

    least_cycles: float
    first: Design
    others: Iterator[Design]

    @staticmethod
    def of(designs: Iterator[Design]) -> "_Offer":
        first = next(designs)
        return _Offer(first.least_cycles(), first, designs)

    def cheapest(self) -> Design:
        best = self.first
        for design in () if best.is_small else self.others:
            if design.least_cycles() < best.cycles and design.cycles < best.cycles:
                best = design
        return best


class _Verdict(NamedTuple):
    """The outcome of a contest, without the designs, which hold every brick's price."""

    losers: dict[str, str]
    """Why each implementation but the winner lost."""
    winner: Recipe | None


@functools.lru_cache(maxsize=KEPT_CALLS)
def _contest(
    problem: Convolution,
    tensors: tuple[tuple[str, Buffer], ...],
    names: tuple[str, ...],
    caution: Caution,
    threads: int,
    cpu: target.Target,
) -> _Verdict:
    """The cheapest design among the implementations `names`. `cpu` only keys the cache."""
    geometry, of_filter = Geometry.of(problem, dict(tensors)), isinstance(problem, FilterGradient)
    losers, offers, costs = {}, {}, {}
    for name in names:
        try:
            designs = _designs(name, geometry, of_filter, caution)
            offers[name] = _Offer.of(designs)
        except DeclinedError as reason:
            losers[name] = str(reason)
    winner, best, lowest = None, None, math.inf
    for name in sorted(offers, key=lambda name: offers[name].least_cycles):
        if (least := offers[name].least_cycles) >= lowest:
            costs[name] = least, "at least "
            continue
        design = offers[name].cheapest()
        costs[name] = design.cycles, ""
        if design.cycles < lowest:
            winner, best, lowest = name, design, design.cycles
    for name in offers.keys() - {winner}:
        cycles, bound = costs[name]
        losers[name] = (
            "it would take too much memory"
            if math.isinf(cycles)
            else f"modelled at {bound}{cycles:.3g} cycles against {lowest:.3g} for {winner!r}"
        )
    return _Verdict(losers, Recipe.of(best, threads) if best else None)


dispatch.on_forgetting.append(_contest.cache_clear)


def _tensors(problem: Convolution, buffers: Mapping[str, Buffer]) -> tuple[tuple[str, Buffer], ...]:
    """Of a call's arrays, what the choice depends on."""
    names = [
        port.name for port in (*problem.inputs, *problem.results) if port and port.channel_axis
    ]
    return tuple((name, buffers[name]._replace(slot=0)) for name in names if name in buffers)


def handicap(problem: Convolution, caution: Caution) -> float:
    """Our modelled time over that of `rival_cycles`, with all tensors channels-last float32."""
    ports = *problem.inputs, *problem.results
    buffers = {port.name: Buffer(0, DType.FLOAT32, True) for port in ports if port}
    model = as_one_row(largest_alike(problem), buffers)
    given = _tensors(model, buffers), _NAMES, caution, get_num_threads(), target.current()
    winner = _contest(model, *given).winner
    return winner.cut.cycles / rival_cycles(Geometry.of(model, buffers)) if winner else math.inf


def _plan(name: str, problem: Convolution, setting: Setting) -> Plan:
    names, caution = ((name,), Caution.NONE) if setting.forced else (_NAMES, setting.caution)
    model = problem if caution is Caution.STRICT else largest_alike(problem)
    model, problem = (as_one_row(it, setting.buffers) for it in (model, problem))
    tensors = _tensors(problem, setting.buffers)
    verdict = _contest(model, tensors, names, caution, setting.threads, target.current())
    if name in verdict.losers or verdict.winner is None:
        raise DeclinedError(verdict.losers[name])
    return verdict.winner.plan(problem, setting)


IMPLEMENTATIONS: Implementations = {name: functools.partial(_plan, name) for name in _NAMES}
