"""The benchmark's records of time, error and memory, and their summaries."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradkernels._core.arrays import NumpyArray


@dataclass(frozen=True)
class Result:
    """Our time and error for one case in one layout, and the peers' times. Fields are JSON keys."""

    suite: str
    direction: str
    name: str
    dtype: str
    layout: str
    seconds: float
    peer_seconds: dict[str, float]
    error: float
    tolerance: float

    @property
    def is_right(self) -> bool:
        """Whether the error is within the tolerance. NaN is not."""
        return self.error <= self.tolerance

    def speedup(self, peer: str) -> float:
        """How many times faster than `peer` we are."""
        return self.peer_seconds[peer] / self.seconds


@dataclass(frozen=True)
class LayerResult(Result):
    """The result for one call of an operator."""

    layer: str
    function: str
    implementation: str
    workspace_bytes: int
    flops: int
    """The direct algorithm's operations; 0 for the operators that only move memory."""
    traffic_bytes: int
    """Bytes moved if each input is read once and each result written once."""
    copy_seconds: float
    share_of_limit: float
    """The hardware's least time for that arithmetic or that copy, over our time."""


@dataclass(frozen=True)
class StepResult(Result):
    """The result for one forward of a model, with its backward pass in training."""

    peak_bytes: int
    peer_peak_bytes: dict[str, int]
    serial_share: float
    """Of the time in the operators that the kernels take, the share outside parallel loops."""
    first_seconds: float
    """The time from the stock model to the first step's result, with all compiling."""
    peer_first_seconds: dict[str, float]


class Summary(NamedTuple):
    """Our speed-ups over one peer, across a suite in one direction."""

    suite: str
    direction: str
    peer: str
    geometric_mean: float
    worst: float
    worst_case: str


def relative_error(result: NumpyArray, expected: NumpyArray) -> float:
    """‖result − expected‖ / ‖expected‖, or the absolute error where zero is expected."""
    error, size = (float(np.sqrt(np.square(a).sum())) for a in (result - expected, expected))
    return error / (size or 1)


def grouped(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    """The results of each suite and direction, which run one after another."""
    groups = itertools.groupby(results, lambda result: (result.suite, result.direction))
    return {key: list(group) for key, group in groups}


def summarise(results: Sequence[Result]) -> list[Summary]:
    """A summary for each suite, direction and peer that ran."""
    summaries = []
    for (suite, direction), group in grouped(results).items():
        for peer in dict.fromkeys(peer for result in group for peer in result.peer_seconds):
            speedups = {
                f"{result.name}, {result.dtype}, {result.layout}": result.speedup(peer)
                for result in group
                if peer in result.peer_seconds
            }
            worst = min(speedups, key=speedups.__getitem__)
            mean = statistics.geometric_mean(speedups.values())
            summaries.append(Summary(suite, direction, peer, mean, speedups[worst], worst))
    return summaries
