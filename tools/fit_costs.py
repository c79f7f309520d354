"""Fit the constants of the convolution's cost model on this CPU, and print the model's error.

    python tools/fit_costs.py [--layers N] [--seed S]

Random layers run on one thread, in each direction, with several designs and bricks. For a given
design and brick the model is linear in each constant, so its slopes are found by nudging them. The
fit minimises the squared error of log(time). It cares more for the differences within a call, which
decide the choice, and pulls each constant towards its present value, since some barely show.
Nothing is written: the constants are in `prices.py`.
"""

import argparse
import contextlib
import itertools
import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from rich.console import Console
from rich.progress import track
from rich.table import Table

import gradkernels as gk
from gradkernels._bench import limits, machine, timing
from gradkernels._bench.cases import Case, arranged
from gradkernels._bench.layers import DIRECTIONS, Conv1d, Conv2d, Conv3d
from gradkernels._bench.layers.base import GRAD, Invocation, Layer, described
from gradkernels._core import dispatch
from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Caution
from gradkernels._cpu import target
from gradkernels._ops.convolution.cpu import choice, prices
from gradkernels._ops.convolution.cpu.designs import Design
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.recipes import Recipe

CONSTANTS = prices.prices()._asdict()

_NUDGE = 1e-3
_PULL = 0.3
"""Changing a constant by a factor costs as much as an error of this share of it in one timing."""
_COMMON = 0.4
"""The weight of an error that all timings of a call share."""
_HOPELESS = 2.5
"""A design or a brick that is modelled at so many times the best is not timed."""
_DESIGNS_EACH = 3
"""Of an implementation."""


class Timing(NamedTuple):
    """One variant of one call. All are in cycles."""

    call: int
    measured: float
    modelled: float
    parts: list[float]
    """What each constant contributes to `modelled`."""


class Variant(NamedTuple):
    """A design and a brick, by what finds them again under other constants."""

    geometry: Geometry
    of_filter: bool
    implementation: str
    label: str
    brick: Shape

    def design(self) -> Design:
        offered = list(_offered(self.geometry, self.of_filter, self.implementation))
        design = next((it for it in offered if it.label == self.label), offered[0])
        design.fewest_threads = 1
        design.candidates = [np.full((1,) * 4, side, float) for side in self.brick]
        return design

    def timing(self, call: int, measured: float) -> Timing:
        modelled, parts = self.design().cycles, []
        for name, value in CONSTANTS.items():
            nudged = prices.prices()._replace(**{name: value * (1 + _NUDGE)})
            with mock.patch.multiple(prices, _ZEN=nudged, _XEON=nudged):
                parts.append((self.design().cycles - modelled) / _NUDGE)
        return Timing(call, measured, modelled, parts)


def _offered(geometry: Geometry, of_filter: bool, name: str) -> Iterator[Design]:
    with contextlib.suppress(DeclinedError):
        yield from choice._designs(name, geometry, of_filter, Caution.NONE)


def random_layer(rng: random.Random) -> Layer:
    """Of any rank and kind, with 0.03 to 2 GFLOP and tensors of moderate size."""
    while True:
        rank = rng.choice([1, 2, 2, 2, 3, 3, 3])
        inputs, outputs = rng.choices([1, 3, 8, 16, 32, 32, 48, 64, 64, 128, 256, 320, 512], k=2)
        groups = math.gcd(inputs, rng.choice([2, 8, inputs, inputs])) if rng.random() < 0.2 else 1
        outputs = inputs if groups > 1 else outputs
        taps, dilation = rng.choice([1, 2, 3, 3, 3, 3, 4, 5, 7]), rng.choice([1, 1, 1, 1, 1, 2, 5])
        stride, batch = rng.choice([1, 1, 1, 2]), rng.choice([1, 2, 6])
        side = round((10 ** rng.uniform(1.5, 5)) ** (1 / rank))
        flops = 2 * batch * (side / stride * taps) ** rank * inputs * max(outputs / groups, 8)
        largest = max(batch * side**rank * max(inputs, outputs), taps**rank * inputs * outputs)
        if 3e7 < flops < 2e9 and largest < 8e6:
            window = (taps,), (stride,), (dilation * (taps // 2),), (dilation,)
            kind = (Conv1d, Conv2d, Conv3d)[rank - 1]
            return kind((batch, inputs, *[side] * rank), outputs, *window, groups=groups)


def variants(call: Invocation, of_filter: bool, rng: random.Random) -> Iterator[Variant]:
    """The promising designs, each with its best brick and another one."""
    with mock.patch.object(Geometry, "of", wraps=Geometry.of) as spy:
        dispatch.forget_plans()
        problem = (prepared := described(call)).problem
        prepared.bind()
    geometry = Geometry.of(problem, spy.call_args.args[1])
    offers = {
        name: sorted(_offered(geometry, of_filter, name), key=lambda it: it.cycles)[:_DESIGNS_EACH]
        for name in choice.IMPLEMENTATIONS
    }
    limit = _HOPELESS * min(it.cycles for it in itertools.chain(*offers.values()))
    for name, designs in offers.items():
        for design in (it for it in designs if it.cycles < limit):
            best = Variant(geometry, of_filter, name, design.label, design.cut_for(1).brick)
            yield best
            for _ in range(10):
                sides = [int(rng.choice(axis.ravel())) for axis in design.candidates]
                other = best._replace(brick=tuple(sides))
                if other.brick != best.brick and other.design().cycles < 1.3 * design.cycles:
                    yield other
                    break


def runner(call: Invocation, variant: Variant) -> timing.Timer:
    """Times the call with a plan from the variant."""
    dispatch.forget_plans()
    verdict, prepared = choice._Verdict({}, Recipe.of(variant.design(), 1)), described(call)
    with mock.patch.object(choice, "_contest", return_value=verdict):
        binding, addresses, results = prepared.prepare()
    binding.run(addresses)  # It compiles.
    return timing.wall_clock(lambda: (binding.run(addresses), prepared, results))


def measure(layers: list[Layer], rng: random.Random) -> Iterator[tuple[Variant, int, float]]:
    """Each variant, with the number of its call and the cycles that it took."""
    multiply_adds, flops = limits.multiply_adds()
    cases = list(enumerate(itertools.product(layers, DIRECTIONS)))
    for number, (layer, direction) in track(
        cases, "timing", auto_refresh=False, console=Console(stderr=True), transient=True
    ):
        case, last = Case("", "", layer, direction, DType.FLOAT32), rng.random() < 0.5
        call = case.ours(arranged(case.random(), last), last)
        timers: dict[Any, timing.Timer] = {
            it: runner(call, it) for it in variants(call, direction == GRAD, rng)
        }
        seconds = {it: timing.best(timer) for it, timer in timers.items()}
        seconds = {it: min(seconds[it], timing.best(timer)) for it, timer in timers.items()}
        cycle = timing.best(timing.wall_clock(multiply_adds)) / flops * 4 * target.current().lanes
        yield from ((it, number, seconds[it] / cycle) for it in seconds)


def predicted(timings: list[Timing], factors: np.ndarray) -> np.ndarray:
    """With each constant multiplied by its factor."""
    shares = np.array([it.parts for it in timings])
    return np.array([it.modelled for it in timings]) + shares @ (factors - 1)


def fit(timings: list[Timing]) -> np.ndarray:
    """A factor for each constant, by Gauss-Newton steps on their logarithms."""
    shares, measured = np.array([t.parts for t in timings]), np.array([t.measured for t in timings])
    _, calls, counts = np.unique([t.call for t in timings], return_inverse=True, return_counts=True)

    def weighed(values: np.ndarray) -> np.ndarray:
        means = np.bincount(calls, values) / counts
        return values - (1 - _COMMON) * means[calls]

    logs = np.zeros(len(CONSTANTS))
    for _ in range(100):
        cycles = predicted(timings, np.exp(logs))
        slopes = np.apply_along_axis(weighed, 0, shares * np.exp(logs) / cycles[:, None])
        errors = np.r_[weighed(np.log(measured / cycles)), -_PULL * logs]
        logs += 0.3 * np.linalg.lstsq(np.vstack([slopes, _PULL * np.eye(len(logs))]), errors)[0]
    return np.exp(logs)


def errors(timings: list[Timing], cycles: np.ndarray) -> list[str]:
    """The typical and the worst error, and what the model's choices lose against the best."""
    calls, measured = (np.array([it[field] for it in timings]) for field in (0, 1))
    ratios = np.abs(np.log(cycles / measured))
    own = [calls == call for call in np.unique(calls)]
    losses = [np.log(measured[it][cycles[it].argmin()] / measured[it].min()) for it in own]
    figures = np.median(ratios), ratios.max(), np.mean(losses), max(losses)
    return [f"{np.expm1(figure):.0%}" for figure in figures]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--layers", type=int, default=40, help="to fit on; as many more test the fit"
    )
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.layers < 1:
        parser.error("--layers must be at least 1")
    gk.set_num_threads(1)
    timing.keep_freed_memory()
    rng = random.Random(given.seed)
    seen, unseen = (
        list(itertools.starmap(Variant.timing, measure(layers, rng)))
        for layers in [[random_layer(rng) for _ in range(given.layers)] for _ in range(2)]
    )
    factors = fit(seen)

    constants = Table("constant", "now", "fitted", title=machine.cpu_name(), box=None)
    for (name, value), factor in zip(CONSTANTS.items(), factors, strict=True):
        constants.add_row(name, f"{value:g}", f"{value * factor:.3g}")
    headings = "", "median error", "worst error", "mean loss by choice", "worst loss"
    quality = Table(*headings, title=f"on {len(unseen)} other timings", box=None)
    quality.add_row("now", *errors(unseen, predicted(unseen, np.ones(len(CONSTANTS)))))
    quality.add_row("fitted", *errors(unseen, predicted(unseen, factors)))
    Console().print(constants, "", quality)


if __name__ == "__main__":
    main()
