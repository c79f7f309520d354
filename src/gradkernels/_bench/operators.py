"""Racing one layer against its peers and the hardware's limits."""

from collections.abc import Iterator

import numpy as np

from gradkernels import explain
from gradkernels._bench import peers, timing
from gradkernels._bench.cases import Case, arranged
from gradkernels._bench.device import Conditions, Device, main_result
from gradkernels._bench.layers import text
from gradkernels._bench.layers.base import Arrays, Invocation, Layer, described
from gradkernels._bench.results import LayerResult, relative_error
from gradkernels._core import signature
from gradkernels._core.arrays import NumpyArray, operand
from gradkernels._core.dtypes import DType

_TOLERANCES = {DType.FLOAT32: 1e-5, DType.FLOAT16: 6e-4, DType.BFLOAT16: 4.5e-3}
"""The relative error that the library promises, by the result's type."""

_TF32_TOLERANCE = 2.0**-9


def race(case: Case[Layer], conditions: Conditions) -> Iterator[LayerResult]:
    """Check and time a layer in each layout."""
    arrays, expected = case.random(), None
    for layout in conditions.layouts:
        conditions.progress.begin(f"{case.name}, {case.direction}, {case.dtype}, channels {layout}")
        if expected is None:
            expected = conditions.device.expected(case, arrays)
        yield _in_layout(case, conditions, layout, arrays, expected)


def _in_layout(
    case: Case[Layer], conditions: Conditions, layout: str, arrays: Arrays, expected: NumpyArray
) -> LayerResult:
    device, last = conditions.device, layout == "last"
    placed = {name: device.place(array) for name, array in arranged(arrays, last).items()}
    ours = case.ours(placed, last)
    error, tolerance = _check(device, ours, np.moveaxis(expected, 1, -1) if last else expected)
    plan = explain(ours.func, *ours.args, **ours.keywords)
    flops, traffic = _work(ours)

    peers.forget_compilations(conditions.peers)
    timers = {"ours": device.timer(ours), "copy": device.copy_timer(traffic)}
    for peer in conditions.peers:
        if timer := _fastest_way(peer, case, conditions, placed, last):
            timers[peer] = timer
    medians = timing.interleaved(timers)
    seconds, copy_seconds = medians.pop("ours"), medians.pop("copy")
    return LayerResult(
        *case.labels(layout),
        seconds,
        medians,
        error,
        tolerance,
        layer=text.spell(case.subject),
        function=ours.func.__name__,
        implementation=plan.implementation,
        workspace_bytes=plan.workspace_bytes,
        flops=flops,
        traffic_bytes=traffic,
        copy_seconds=copy_seconds,
        share_of_limit=max(copy_seconds, flops / device.peak(case.stored)) / seconds,
    )


def _check(device: Device, ours: Invocation, expected: NumpyArray) -> tuple[float, float]:
    """Our error and its allowance. This first call also compiles the kernels."""
    result = main_result(ours())
    tolerance = _TOLERANCES[operand("result", result).form.dtype]
    if device.tf32 and described(ours).problem.flops:
        tolerance = max(tolerance, _TF32_TOLERANCE)
    return relative_error(device.fetch(result), expected), tolerance


def _fastest_way(
    peer: str, case: Case[Layer], conditions: Conditions, arrays: Arrays, last: bool
) -> timing.Timer | None:
    """The timer of a peer's fastest way to compute a layer; None if it has none.

    A peer may compute in float32 instead, so that slow half-type paths flatter nobody.
    """
    timers, failure = [], None
    for dtype in dict.fromkeys([DType.FLOAT32, case.stored]):
        try:
            for way in peers.PEERS[peer].ways(case, arrays, last, dtype):
                (timer := conditions.device.timer(way))(1)  # It compiles, or fails.
                timers.append(timer)
        except Exception as error:  # An unsupported type, no C++ compiler, too little memory.
            failure = error
    if failure and not timers:
        conditions.progress.failed(peer, failure)
    return timing.fastest(timers) if timers else None


def _work(ours: Invocation) -> tuple[int, int]:
    """A call's floating-point operations, and the bytes that it cannot avoid moving."""
    call = described(ours)
    problem, (inputs, _) = call.problem, call.forms()
    forms = [form for port, form in signature.given(problem.inputs, inputs) if port.read]
    forms += filter(None, signature.result_forms(problem, inputs))
    return problem.flops, sum(form.nbytes for form in forms)
