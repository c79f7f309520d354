"""Racing a model's training step or its inference: with the kernels, and without them."""

import contextlib
import copy
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch._inductor.config

import gradkernels.torch as ours
from gradkernels._bench import launches, peers, runtimes, timing
from gradkernels._bench.accelerator import Accelerator
from gradkernels._bench.cases import Case
from gradkernels._bench.device import Conditions, Device
from gradkernels._bench.networks import Network
from gradkernels._bench.results import StepResult, relative_error
from gradkernels._core import ledger, workspace
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels.torch import _pool

_TOLERANCES = {DType.FLOAT32: 1e-2, DType.FLOAT16: 0.1, DType.BFLOAT16: 0.3}
"""Relative errors allowed: wide, since rounding flips ReLUs and grows through the layers."""

_OUTPUT_TOLERANCE = 1e-4
"""The relative error allowed in float32 inference."""

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
"""The format for each rank. `Module.to` takes one, and refuses a model with 2D and 3D layers."""


def _in_layout(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "last" and tensor.ndim in _CHANNELS_LAST:
        return tensor.to(memory_format=_CHANNELS_LAST[tensor.ndim])
    return tensor


class _Whole(torch.nn.Module):
    """A model as a function from one tensor to one."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self.predict = network.build(), network.predict

    def forward(self, x: torch.Tensor) -> Any:
        return self.predict(self.model, x)


@dataclass(frozen=True)
class _Step:
    """A forward of each input, under autocast if half. Training adds a squared loss's backward."""

    network: Network
    trains: bool
    model: Any
    dtype: DType
    device: Device
    layout: str = "first"
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """What to enter around the steps. It is not timed, since a script enters it only once."""

    @functools.cached_property
    def _inputs(self) -> Iterator[list[torch.Tensor]]:
        """The inputs of each step."""
        wide, generator = self.dtype is DType.FLOAT64, torch.Generator().manual_seed(0)
        for shapes in self.network.steps():
            drawn = (torch.randn(it, generator=generator).to(self.device.kind) for it in shapes)
            inputs = (_in_layout(x.double() if wide else x, self.layout) for x in drawn)
            yield [x.requires_grad_(self.trains and self.network.is_inner) for x in inputs]

    def _run(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        """Take one step, and give the last input's result."""
        if self.trains:
            self.model.zero_grad()
        is_half = self.dtype.size == 2
        for x in inputs:
            with torch.autocast(self.device.kind, self.dtype.torch if is_half else None, is_half):
                with torch.inference_mode(not self.trains):
                    y: torch.Tensor = self.model(x)
            if self.trains:
                torch.autograd.backward(y.to(x.dtype).square().mean())
        return y

    def time(self, count: int) -> list[float]:
        """The seconds of each of `count` steps."""
        with self.context():
            steps = (functools.partial(self._run, next(self._inputs)) for _ in range(count))
            return [self.device.timer(step)(1)[0] for step in steps]

    def results(self) -> NumpyArray:
        """In training the gradients of all parameters and inputs, end to end; else the output."""
        with self.context():
            y = self._run(inputs := next(self._inputs))
        if not self.trains:
            return y.cpu().double().numpy()
        leaves = *self.model.parameters(), *inputs
        gradients = [it.grad.flatten() for it in leaves if it.grad is not None]
        return torch.cat(gradients).cpu().double().numpy()

    def serial_share(self) -> float:
        """Of the time in the operators that the kernels take, the share outside parallel loops."""
        if isinstance(self.device, Accelerator):
            return 0.0
        with self.context():
            self._run(inputs := next(self._inputs))
            ledger.clear()
            with launches.parallel_seconds() as loops:
                self._run(inputs)
            whole = sum(
                it.seconds for key, it in ledger.totals().items() if key.ran_on == ledger.OURS
            )
        return max(1 - loops.value / whole, 0.0) if whole else 0.0

    def peak_bytes(self) -> int:
        """The most that the step holds in torch's allocator at once, plus our largest workspace."""
        self.model.zero_grad()
        if isinstance(self.device, Accelerator):
            with self.context():
                return self.device.peak_bytes(functools.partial(self._run, next(self._inputs)[:1]))
        workspace.borrow(0)  # Never given back, so that the step must allocate its own.
        _pool.Pools.shared().clear()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it announces each start and stop.
        profiler: Any = torch.autograd.profiler.profile
        inputs = next(self._inputs)[:1]
        with self.context(), profiler(profile_memory=True) as profile:
            self._run(inputs)
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
        return int(max(itertools.accumulate(changes))) + workspace.borrow(0)[0].nbytes


@functools.lru_cache(maxsize=1)
def _built(network: Network, trains: bool, device: Device) -> tuple[_Whole, NumpyArray]:
    """A seeded model, and the results of its step in float64. A network's types share them.

    On a GPU they are PyTorch's in float32, since a network at full size would not fit otherwise.
    """
    torch.manual_seed(0)
    model = _Whole(network).train(trains)
    for parameter in model.parameters():
        if not parameter.any():  # A layer of zeros would hide every gradient before it.
            torch.nn.init.normal_(parameter, std=0.02)
    if not trains:  # Under untrained running statistics, the input fades from layer to layer.
        swa_utils: Any = torch.optim.swa_utils
        swa_utils.update_bn([torch.randn(network.x)], model)
    dtype = DType.FLOAT32 if isinstance(device, Accelerator) else DType.FLOAT64
    exact = copy.deepcopy(model.to(device.kind)).to(dtype.torch)
    return model, _Step(network, trains, exact, dtype, device).results()


def _prepared(stock: _Step, who: str, route: str) -> _Step:
    """The step as "ours" or a peer runs it. That changes the model."""
    model, context = stock.model, stock.context
    if who in peers.RUNTIMES:
        model = runtimes.converted(who, model, torch.randn(stock.network.x))
    elif who in ("compile", "inductor"):
        model.compile(dynamic=False)
        if who == "inductor" and not stock.trains:  # Dynamo reads this too, so it is no option.
            context = functools.partial(torch._inductor.config.patch, freezing=True)
    elif who == "ours" and route == "compile":
        model.compile(backend="gradkernels")
    elif who == "ours":
        model, context = ours.fuse(model), ours.enable
    return replace(stock, model=model, context=context)


def _started(stock: _Step, who: str, layout: str, route: str) -> tuple[_Step, float]:
    """A side's step on a copy of the model in `layout`, and the seconds to its first result."""
    model = copy.deepcopy(stock.model)
    for parameter in model.parameters():
        parameter.data = _in_layout(parameter.data, layout)
    start = time.perf_counter()
    step = _prepared(replace(stock, model=model, layout=layout), who, route)
    step.time(1)
    return step, time.perf_counter() - start


def _sides(case: Case[Network], names: Sequence[str], layout: str) -> dict[str, tuple[str, str]]:
    """Those who race in a layout's row, each with the layout that it runs in."""
    has_runtimes = (case.direction, case.dtype, layout) == ("forward", DType.FLOAT32, "first")
    able = dict.fromkeys(["ours", "eager", "compile", *peers.RUNTIMES * has_runtimes], layout)
    able["inductor"] = "last" if len(case.subject.x) == 4 else layout
    return {who: (who, able[who]) for who in ("ours", *names) if who in able}


def race(case: Case[Network], conditions: Conditions) -> Iterator[StepResult]:
    """Check and time a network. All layouts take turns, so that their rows compare fairly."""
    device, names, layouts, route, progress = conditions
    trains = case.direction == "step"
    is_float32_inference = case.dtype is DType.FLOAT32 and not trains
    tolerance = _OUTPUT_TOLERANCE if is_float32_inference else _TOLERANCES[case.dtype]
    tolerance = max(tolerance, _TOLERANCES[DType.FLOAT16] * device.tf32)  # Both have 11 bits.
    peers.forget_compilations([*names, route])
    if isinstance(device, Accelerator):
        os.environ["GRADKERNELS_GPU"] = "1"
        ledger.clear()
    steps, first_seconds, errors = dict[tuple[str, str], _Step](), {}, {}
    for layout in layouts:
        progress.begin(f"{case.name}, {case.dtype}, channels {layout}")
        model, expected = _built(case.subject, trains, device)
        stock = _Step(case.subject, trains, model, case.dtype, device)
        for who, side in _sides(case, names, layout).items():
            try:
                if side not in steps:
                    steps[side], first_seconds[side] = _started(stock, *side, route)
            except Exception as error:  # An unsupported type or operator, or no C++ compiler.
                if who == "ours":
                    raise
                progress.failed(who, error)
        # A copy starts the inputs afresh.
        errors[layout] = relative_error(replace(steps["ours", layout]).results(), expected)
        if isinstance(device, Accelerator):  # There the routes depend on the card.
            progress.say(f"\n{case.name}, {case.dtype}, channels {layout}\n{ours.report()}\n")
    medians = timing.interleaved({side: step.time for side, step in steps.items()})
    for layout in layouts:
        sides = {who: side for who, side in _sides(case, names, layout).items() if side in steps}
        seconds = {who: medians[side] for who, side in sides.items()}
        firsts = {who: first_seconds[side] for who, side in sides.items()}
        serial = steps["ours", layout].serial_share()
        peaks = {who: steps[sides[who]].peak_bytes() for who in sides if who not in peers.RUNTIMES}
        figures: tuple[Any, ...] = seconds.pop("ours"), seconds, errors[layout], tolerance
        figures += peaks.pop("ours"), peaks, serial, firsts.pop("ours"), firsts
        yield StepResult(*case.labels(layout), *figures)
