"""Fit the constants of the convolution's cost model on this CPU, and print the model's error.

    python tools/fit_costs.py [--layers N] [--seed S]

Random layers run on one thread, in each direction and with each implementation that takes them.
Around the chosen plan the model is linear in each constant, so its slopes are found by nudging
them. The fit minimises the squared error of log(time), and pulls each constant towards its present
value, since some barely show. Nothing is written: the constants are in `Cycles`.
"""

import argparse
import contextlib
import itertools
import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
from rich.console import Console
from rich.progress import track
from rich.table import Table

import gradkernels as gk
from gradkernels._bench import limits, machine, timing
from gradkernels._bench.cases import Case, arranged
from gradkernels._bench.layers import DIRECTIONS, Conv3d
from gradkernels._bench.layers.base import Invocation, described
from gradkernels._core import dispatch
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._ops.convolution.cpu import choice
from gradkernels._ops.convolution.cpu.costs import Cycles

CONSTANTS = {name: value for name, value in vars(Cycles).items() if isinstance(value, float)}

_NUDGE = 1e-3
_PULL = 0.3
"""Changing a constant by a factor costs as much as an error of this share of it in one timing."""
_HOPELESS = 8
"""An implementation that is modelled at so many times the best is not timed."""


class Timing(NamedTuple):
    """One implementation on one call. All are in cycles."""

    call: int
    measured: float
    modelled: float
    parts: list[float]
    """What each constant contributes to `modelled`."""


def random_layer(rng: random.Random) -> Conv3d:
    """Of 0.1 to 3 GFLOP, or if it is thin, of as many positions as such a layer."""
    kernel = rng.choice([(3, 3, 3), (3, 3, 3), (1, 3, 3), (3, 1, 1), (1, 1, 1)])
    inputs, outputs = (rng.choice([3, 16, 32, 48, 64, 128, 256]) for _ in range(2))
    positions = 10 ** rng.uniform(8, 9.5) / (2 * np.prod(kernel) * max(inputs * outputs, 1024))
    side, batch = int(np.clip(positions ** (1 / 3), 4, 48)), rng.choice([1, 2])
    groups, outputs = (inputs, inputs) if rng.random() < 0.15 else (1, outputs)
    stride, padding = (rng.choice([1, 1, 1, 2]),), tuple(taps // 2 for taps in kernel)
    return Conv3d(
        (batch, inputs, side, side, side), outputs, kernel, stride, padding, groups=groups
    )


def modelled_cycles(call: Invocation) -> float:
    """Of the design that a forced implementation chooses, with the constants as they are now."""
    dispatch.forget_plans()
    choice._contest.cache_clear()
    planner = mock.Mock(return_value=mock.Mock(workspace_bytes=0))
    with mock.patch.dict(choice._PLANNERS, dict.fromkeys(choice._PLANNERS, planner)):
        described(call).bind()
    dispatch.forget_plans()
    choice._contest.cache_clear()
    return float(planner.call_args.args[0].cycles)


def parts(call: Invocation, modelled: float) -> Iterator[float]:
    for name, value in CONSTANTS.items():
        with mock.patch.object(Cycles, name, value * (1 + _NUDGE)):
            nudged = modelled_cycles(call)
        yield (nudged - modelled) / _NUDGE


def measure(layers: list[Conv3d], rng: random.Random) -> Iterator[Timing]:
    multiply_adds, flops = limits.multiply_adds()
    cases = list(enumerate(itertools.product(layers, DIRECTIONS)))
    for number, (layer, direction) in track(
        cases, "timing", auto_refresh=False, console=Console(stderr=True), transient=True
    ):
        case, last = Case("", "", layer, direction, DType.FLOAT32), rng.random() < 0.5
        call, models = case.ours(arranged(case.random(), last), last), {}
        for name in choice.IMPLEMENTATIONS:
            forced = partial(call, implementation=name)
            with contextlib.suppress(gk.InvalidArgumentError):
                models[forced] = modelled_cycles(forced)
        calls = [each for each in models if models[each] < _HOPELESS * min(models.values())]
        for each in calls:
            each()  # It compiles.
        seconds = timing.interleaved({f: timing.wall_clock(f) for f in [multiply_adds, *calls]})
        cycle = seconds[multiply_adds] / flops * 4 * target.current().lanes
        for each in calls:
            yield Timing(
                number, seconds[each] / cycle, models[each], list(parts(each, models[each]))
            )


def predicted(timings: list[Timing], factors: np.ndarray) -> np.ndarray:
    """With each constant multiplied by its factor."""
    shares = np.array([it.parts for it in timings])
    return np.array([it.modelled for it in timings]) + shares @ (factors - 1)


def fit(timings: list[Timing]) -> np.ndarray:
    """A factor for each constant, by Gauss-Newton steps on their logarithms."""
    shares, measured = np.array([t.parts for t in timings]), np.array([t.measured for t in timings])
    logs = np.zeros(len(CONSTANTS))
    for _ in range(100):
        cycles = predicted(timings, np.exp(logs))
        slopes = np.vstack([shares * np.exp(logs) / cycles[:, None], _PULL * np.eye(len(logs))])
        errors = np.r_[np.log(measured / cycles), -_PULL * logs]
        logs += 0.3 * np.linalg.lstsq(slopes, errors)[0]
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
        list(measure([random_layer(rng) for _ in range(given.layers)], rng)) for _ in range(2)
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
