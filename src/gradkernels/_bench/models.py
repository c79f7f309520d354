"""Racing a model's training step or its inference: stock against ours, by either route."""

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import gradkernels.torch as ours
from gradkernels._bench import peers, runtimes, timing
from gradkernels._bench.networks import NETWORK_SUITES, Network
from gradkernels._bench.operators import Race
from gradkernels._bench.results import StepResult, relative_error
from gradkernels._core import workspace
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels.torch import _pool

PEERS = "eager", "compile"

_TOLERANCES = {DType.FLOAT32: 1e-2, DType.FLOAT16: 0.1, DType.BFLOAT16: 0.3}
"""Rounding flips ReLUs and grows through the layers, so these catch only a wrong gradient."""

_OUTPUT_TOLERANCE = 1e-4
"""For inference in float32."""

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
"""By rank. `Module.to` takes a single format, and so refuses a model with 2D and 3D layers."""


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
    layout: str = "first"
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Entered outside the timed region, as a training script does once."""

    @functools.cached_property
    def _inputs(self) -> Iterator[list[torch.Tensor]]:
        """The inputs of each step."""
        wide, generator = self.dtype is DType.FLOAT64, torch.Generator().manual_seed(0)
        for shapes in self.network.steps():
            drawn = (torch.randn(shape, generator=generator) for shape in shapes)
            inputs = (_in_layout(x.double() if wide else x, self.layout) for x in drawn)
            yield [x.requires_grad_(self.trains and self.network.is_inner) for x in inputs]

    def _run(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        """Take one step, and give the last input's result."""
        if self.trains:
            self.model.zero_grad()
        is_half = self.dtype.size == 2
        for x in inputs:
            with torch.autocast("cpu", self.dtype.torch if is_half else None, is_half):
                with torch.inference_mode(not self.trains):
                    y: torch.Tensor = self.model(x)
            if self.trains:
                torch.autograd.backward(y.to(x.dtype).square().mean())
        return y

    def time(self, count: int) -> list[float]:
        with self.context():
            steps = (functools.partial(self._run, next(self._inputs)) for _ in range(count))
            return [timing.wall_clock(step)(1)[0] for step in steps]

    def results(self) -> NumpyArray:
        """In training the gradients of all parameters and inputs, end to end; else the output."""
        with self.context():
            y = self._run(inputs := next(self._inputs))
        if not self.trains:
            return y.double().numpy()
        leaves = *self.model.parameters(), *inputs
        return torch.cat([t.grad.flatten() for t in leaves if t.grad is not None]).double().numpy()

    def peak_bytes(self) -> int:
        """The most that the step holds in torch's allocator at once, plus our largest workspace."""
        self.model.zero_grad()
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


class ModelRace:
    """One network, in any type and layout. `route` says how ours gets the kernels."""

    def __init__(self, suite: str, name: str, network: Network, route: str) -> None:
        self._suite, self._name, self._network, self._route = suite, name, network, route
        self._trains = NETWORK_SUITES[suite].trains
        torch.manual_seed(0)
        self._model = _Whole(network).train(self._trains)
        for parameter in self._model.parameters():
            if not parameter.any():  # A layer of zeros would hide every gradient before it.
                torch.nn.init.normal_(parameter, std=0.02)

    @functools.cached_property
    def _expected(self) -> NumpyArray:
        wide = copy.deepcopy(self._model).double()
        return _Step(self._network, self._trains, wide, DType.FLOAT64).results()

    def _step(self, who: str, layout: str, dtype: DType) -> _Step:
        model: Any = copy.deepcopy(self._model)
        context: Any = contextlib.nullcontext
        for parameter in model.parameters():
            parameter.data = _in_layout(parameter.data, layout)
        if who in runtimes.RUNTIMES:
            model = runtimes.converted(who, model, torch.randn(self._network.x))
        elif who == "compile":
            model.compile(dynamic=False)
        elif who == "ours" and self._route == "compile":
            model.compile(backend="gradkernels")
        elif who == "ours":
            model, context = ours.fuse(model), ours.enable
        return _Step(self._network, self._trains, model, dtype, layout, context)

    def _takes_part(self, peer: str, layout: str, dtype: DType) -> bool:
        """Whether a peer races here. The runtimes choose their own layout, so they race once."""
        is_plain = not self._trains and (layout, dtype) == ("first", DType.FLOAT32)
        return peer in PEERS or (peer in runtimes.RUNTIMES and is_plain)

    def run(self, dtype: DType, race: Race) -> Iterator[StepResult]:
        """Race all layouts at once, so that ours in one compares fairly with stock in the other."""
        layouts, rivals, progress = race.layouts, race.peers, race.progress
        peers.forget_compilations([*rivals, self._route])
        steps, errors = {}, {}
        for layout in layouts:
            progress.begin(f"{self._name}, {dtype}, channels {layout}")
            steps["ours", layout] = self._step("ours", layout, dtype)
            errors[layout] = relative_error(steps["ours", layout].results(), self._expected)
            for peer in (peer for peer in rivals if self._takes_part(peer, layout, dtype)):
                try:
                    (step := self._step(peer, layout, dtype)).time(1)
                except Exception as error:  # An unsupported type or operator, or no C++ compiler.
                    progress.failed(peer, error)
                else:
                    steps[peer, layout] = step
        medians = timing.interleaved({key: step.time for key, step in steps.items()})
        for layout in layouts:
            seconds = {who: medians[who, at] for who, at in steps if at == layout}
            in_torch = (who for who in seconds if who not in runtimes.RUNTIMES)
            peaks = {who: steps[who, layout].peak_bytes() for who in in_torch}
            is_exact = dtype is DType.FLOAT32 and not self._trains
            yield StepResult(
                suite=self._suite,
                direction="step" if self._trains else "forward",
                name=self._name,
                dtype=dtype.label,
                layout=layout,
                seconds=seconds.pop("ours"),
                peer_seconds=seconds,
                error=errors[layout],
                tolerance=_OUTPUT_TOLERANCE if is_exact else _TOLERANCES[dtype],
                peak_bytes=peaks.pop("ours"),
                peer_peak_bytes=peaks,
            )
