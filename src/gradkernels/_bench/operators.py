"""Racing one operator against its peers and the hardware."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradkernels import explain
from gradkernels._bench import peers, timing
from gradkernels._bench.cases import Case, arranged
from gradkernels._bench.device import Device, main_result
from gradkernels._bench.layers import Arrays, text
from gradkernels._bench.layers.base import Invocation, described
from gradkernels._bench.progress import Progress
from gradkernels._bench.results import LayerResult, relative_error
from gradkernels._core import signature
from gradkernels._core.arrays import NumpyArray, operand
from gradkernels._core.dtypes import DType

_TOLERANCES = {DType.FLOAT32: 1e-5, DType.FLOAT16: 6e-4, DType.BFLOAT16: 4.5e-3}
"""The library's promise, by the result's type."""

_TF32_TOLERANCE = 2.0**-9


@dataclass(frozen=True)
class Race:
    """The conditions that all cases run under."""

    device: Device
    peers: Sequence[str]
    layouts: Sequence[str]
    progress: Progress

    def run(self, case: Case) -> Iterator[LayerResult]:
        """Check and time `case` in each layout."""
        expected = None
        arrays = case.random()
        for layout in self.layouts:
            self.progress.begin(f"{case.name}, {case.direction}, {case.dtype}, channels {layout}")
            if expected is None:
                expected = self.device.expected(case, arrays)
            yield self._in_layout(case, layout, arrays, expected)

    def _in_layout(
        self, case: Case, layout: str, arrays: Arrays, expected: NumpyArray
    ) -> LayerResult:
        device, last = self.device, layout == "last"
        placed = {name: device.place(array) for name, array in arranged(arrays, last).items()}
        ours = case.ours(placed, last)
        error, tolerance = self._check(ours, np.moveaxis(expected, 1, -1) if last else expected)
        plan = explain(ours.func, *ours.args, **ours.keywords)
        flops, traffic = _work(ours)

        peers.forget_compilations(self.peers)
        timers = {"ours": device.timer(ours), "copy": device.copy_timer(traffic)}
        for peer in self.peers:
            if timer := self._fastest_way(peer, case, placed, last):
                timers[peer] = timer
        medians = timing.interleaved(timers)
        seconds, copy_seconds = medians.pop("ours"), medians.pop("copy")
        limit = max(copy_seconds, flops / device.peak(case.stored))
        return LayerResult(
            suite=case.suite,
            direction=case.direction,
            name=case.name,
            dtype=case.dtype.label,
            layout=layout,
            seconds=seconds,
            peer_seconds=medians,
            error=error,
            tolerance=tolerance,
            layer=text.spell(case.layer),
            function=ours.func.__name__,
            implementation=plan.implementation,
            workspace_bytes=plan.workspace_bytes,
            flops=flops,
            traffic_bytes=traffic,
            copy_seconds=copy_seconds,
            share_of_limit=limit / seconds,
        )

    def _check(self, ours: Invocation, expected: NumpyArray) -> tuple[float, float]:
        """Our error and its allowance. This first call also compiles the kernels."""
        result = main_result(ours())
        tolerance = _TOLERANCES[operand("result", result).form.dtype]
        if self.device.tf32 and described(ours).problem.flops:
            tolerance = max(tolerance, _TF32_TOLERANCE)
        return relative_error(self.device.fetch(result), expected), tolerance

    def _fastest_way(
        self, peer: str, case: Case, arrays: Arrays, last: bool
    ) -> timing.Timer | None:
        """The timer of a peer's fastest way; None if it has none.

        A peer may compute in float32 instead, so that slow half-type paths flatter nobody.
        """
        timed: list[tuple[float, timing.Timer]] = []
        failure = None
        for dtype in dict.fromkeys([DType.FLOAT32, case.stored]):
            try:
                for way in peers.PEERS[peer].ways(case, arrays, last, dtype):
                    timer = self.device.timer(way)
                    timed.append((timing.best(timer), timer))
            except Exception as error:  # An unsupported type, no C++ compiler, too little memory.
                failure = error
        if failure and not timed:
            self.progress.failed(peer, failure)
        return min(timed, key=lambda pair: pair[0])[1] if timed else None


def _work(ours: Invocation) -> tuple[int, int]:
    """A call's floating-point operations, and the bytes that it cannot avoid moving."""
    call = described(ours)
    problem, (inputs, _) = call.problem, call.forms()
    forms = [form for port, form in signature.given(problem.inputs, inputs) if port.read]
    forms += filter(None, signature.result_forms(problem, inputs))
    return problem.flops, sum(form.nbytes for form in forms)
