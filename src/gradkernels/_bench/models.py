"""Racing a model's training step: stock PyTorch against `enable()` and `fuse`."""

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
from gradkernels._bench import peers, timing
from gradkernels._bench.networks import Network
from gradkernels._bench.operators import Race
from gradkernels._bench.results import StepResult, relative_error
from gradkernels._core import workspace
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType

PEERS = "eager", "compile"

_TOLERANCES = {DType.FLOAT32: 1e-2, DType.FLOAT16: 0.1, DType.BFLOAT16: 0.3}
"""Rounding flips ReLUs and grows through the layers, so these catch only a wrong gradient."""

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
"""By rank. `Module.to` takes a single format, and so refuses a model with 2D and 3D layers."""


def _in_layout(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "last" and tensor.ndim in _CHANNELS_LAST:
        return tensor.to(memory_format=_CHANNELS_LAST[tensor.ndim])
    return tensor


@dataclass(frozen=True)
class _Step:
    """A forward and backward pass of each input, with a mean squared loss; autocast if half."""

    network: Network
    model: Any
    dtype: DType
    layout: str = "first"
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Entered outside the timed region, as a training script does once."""

    @functools.cached_property
    def _inputs(self) -> Iterator[list[torch.Tensor]]:
        """Those of each step."""
        wide, generator = self.dtype is DType.FLOAT64, torch.Generator().manual_seed(0)
        for shapes in self.network.steps():
            drawn = (torch.randn(shape, generator=generator) for shape in shapes)
            inputs = (_in_layout(x.double() if wide else x, self.layout) for x in drawn)
            yield [x.requires_grad_(self.network.is_inner) for x in inputs]

    def _run(self, inputs: list[torch.Tensor]) -> None:
        self.model.zero_grad()
        is_half = self.dtype.size == 2
        for x in inputs:
            with torch.autocast("cpu", self.dtype.torch if is_half else None, is_half):
                y = self.network.predict(self.model, x)
            y.to(x.dtype).square().mean().backward()

    def time(self, count: int) -> list[float]:
        with self.context():
            steps = (functools.partial(self._run, next(self._inputs)) for _ in range(count))
            return [timing.wall_clock(step)(1)[0] for step in steps]

    def gradients(self) -> NumpyArray:
        """Those of all parameters and inputs, end to end."""
        with self.context():
            self._run(inputs := next(self._inputs))
        leaves = *self.model.parameters(), *inputs
        return torch.cat([t.grad.flatten() for t in leaves if t.grad is not None]).double().numpy()

    def peak_bytes(self) -> int:
        """The most that the step holds in torch's allocator at once, plus our largest workspace."""
        self.model.zero_grad()
        workspace.borrow(0)  # Never given back, so that the step must allocate its own.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it announces each start and stop.
        profiler: Any = torch.autograd.profiler.profile
        inputs = next(self._inputs)[:1]
        with self.context(), profiler(profile_memory=True) as profile:
            self._run(inputs)
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
        return int(max(itertools.accumulate(changes))) + workspace.borrow(0)[0].nbytes


class ModelRace:
    """One network, in any type and layout."""

    def __init__(self, suite: str, name: str, network: Network) -> None:
        self._suite, self._name, self._network = suite, name, network
        torch.manual_seed(0)
        self._model = network.build()
        for parameter in self._model.parameters():
            if not parameter.any():  # A layer of zeros would hide every gradient before it.
                torch.nn.init.normal_(parameter, std=0.02)

    @functools.cached_property
    def _expected(self) -> NumpyArray:
        wide = copy.deepcopy(self._model).double()
        return _Step(self._network, wide, DType.FLOAT64).gradients()

    def _step(self, who: str, layout: str, dtype: DType) -> _Step:
        model = copy.deepcopy(self._model)
        for parameter in model.parameters():
            parameter.data = _in_layout(parameter.data, layout)
        if who == "ours":
            return _Step(self._network, ours.fuse(model), dtype, layout, ours.enable)
        if who == "compile":
            model.compile(dynamic=False)
        return _Step(self._network, model, dtype, layout)

    def run(self, dtype: DType, race: Race) -> Iterator[StepResult]:
        """All layouts race at once, so that ours in one compares fairly with stock in the other."""
        layouts, rivals, progress = race.layouts, race.peers, race.progress
        peers.forget_compilations(rivals)
        steps, errors = {}, {}
        for layout in layouts:
            progress.begin(f"{self._name}, {dtype}, channels {layout}")
            steps["ours", layout] = self._step("ours", layout, dtype)
            errors[layout] = relative_error(steps["ours", layout].gradients(), self._expected)
            for peer in (peer for peer in rivals if peer in PEERS):
                step = self._step(peer, layout, dtype)
                try:
                    step.time(1)
                except Exception as error:  # An unsupported type, or no C++ compiler.
                    progress.failed(peer, error)
                else:
                    steps[peer, layout] = step
        medians = timing.interleaved({key: step.time for key, step in steps.items()})
        for layout in layouts:
            seconds = {who: medians[who, at] for who, at in steps if at == layout}
            peaks = {who: steps[who, layout].peak_bytes() for who in seconds}
            yield StepResult(
                suite=self._suite,
                direction="step",
                name=self._name,
                dtype=dtype.label,
                layout=layout,
                seconds=seconds.pop("ours"),
                peer_seconds=seconds,
                error=errors[layout],
                tolerance=_TOLERANCES[dtype],
                peak_bytes=peaks.pop("ours"),
                peer_peak_bytes=peaks,
            )
