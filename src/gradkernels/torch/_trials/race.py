"""Running both sides of a trial: on random numbers, for their results and for their times.

No side sees the program's tensors, so running statistics cannot move twice. And a first step's
zeros, or the infinities of a loss scale that is still too large, cannot pass for agreement.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkernels._core.errors import DeclinedError
from gradkernels.torch._trials.kinds import ALIGNMENT

_TOLERANCES = {
    torch.float32: (1e-4, 2e-3),
    torch.float16: (2e-3, 2e-2),
    torch.bfloat16: (2e-2, 6e-2),
}
"""The relative error allowed in a result's norm, and in that of a gradient through an activation.
Rounding moves a few elements across a ReLU's corner, and each of those is wholly different."""

_ROUNDS, _BURST_SECONDS, _LONGEST_BURST = 3, 2e-3, 20
"""How many bursts of calls each side gets, how long one should last, and the most calls in one."""


class Contest(NamedTuple):
    """A call, and the two functions of its arguments that compete for it."""

    name: str
    """What the functions compute, as far as the arguments do not say it."""
    ours: Callable[..., Any]
    stock: Callable[..., Any]
    arguments: Sequence[Any]
    """Tensors and plain values, perhaps in lists. The first is a tensor on the GPU."""
    trains: bool = False
    """Whether the first result is differentiated too, by the tensors that require it."""
    rival: Callable[..., Any] | None = None
    """In a compiler's back end: `stock` as compiled, which is then the one to be faster than."""
    margin: float = 0.95
    """The share of the rival's time that ours may take."""


def by_host(on_cpu: Callable[..., Any], first: Tensor, *others: Any) -> Any:
    """A function's results from the CPU in float32, then on `first`'s device and in its type."""

    def moved(given: Any, device: Any, dtype: torch.dtype) -> Any:
        if isinstance(given, tuple):
            return tuple(moved(it, device, dtype) for it in given)
        if not isinstance(given, Tensor):
            return given
        return given.to(device, dtype if given.is_floating_point() else None)

    return moved(on_cpu(*moved((first, *others), "cpu", torch.float32)), first.device, first.dtype)


def _tensors_in(given: Any) -> Iterator[Tensor]:
    if isinstance(given, Tensor):
        yield given
    elif isinstance(given, (list, tuple)):
        for item in given:
            yield from _tensors_in(item)


def _random_like(model: Tensor, seed: int) -> Tensor:
    """Random numbers with a tensor's strides and alignment. A vector's are fit for variances."""
    offset = model.storage_offset() % ALIGNMENT
    last = sum((size - 1) * step for size, step in zip(model.shape, model.stride(), strict=True))
    memory = torch.empty(offset + max(last + 1, 0), dtype=model.dtype, device=model.device)
    generator = torch.Generator(model.device).manual_seed(seed)
    if model.ndim > 1:
        memory.normal_(generator=generator)
    else:
        memory.uniform_(0.5, 1.5, generator=generator)
    return memory.as_strided(model.shape, model.stride(), offset)


class _Side:
    """One function on tensors of its own, which are the same for every side of a contest."""

    def __init__(self, contest: Contest, autocast: torch.dtype | None) -> None:
        self._trains, self._autocast, self._seed = contest.trains, autocast, 0
        self._arguments = self._stand_in(contest.arguments)
        self._leaves = [it for it in _tensors_in(self._arguments) if it.requires_grad]
        self._dy: Tensor | None = None

    def _stand_in(self, given: Any) -> Any:
        if isinstance(given, (list, tuple)):
            return list(map(self._stand_in, given))
        if not isinstance(given, Tensor):
            return given
        if not given.is_floating_point():  # A pooling's indices, or the count of batches.
            return given.clone()
        self._seed += 1
        return _random_like(given, self._seed).requires_grad_(self._trains and given.requires_grad)

    def step(self, function: Callable[..., Any]) -> tuple[list[Any], Sequence[Any]]:
        """A function's results, and the gradients."""
        device, dtype = self._arguments[0].device.type, self._autocast
        with torch.autocast(device, dtype, dtype is not None):
            results = function(*self._arguments)
        results = [results] if isinstance(results, Tensor) else list(results)
        if not self._leaves:
            return results, ()
        self._dy = _random_like(results[0], 0) if self._dy is None else self._dy
        return results, torch.autograd.grad(results[0], self._leaves, self._dy, allow_unused=True)

    def outcome(self, function: Callable[..., Any]) -> tuple[list[Any], Sequence[Any]]:
        """The same, with the vectors among the results, since a norm may have changed those."""
        results, gradients = self.step(function)
        vectors = [it for it in _tensors_in(self._arguments) if it.ndim <= 1]
        return [it if it is None else it.detach() for it in (*results, *vectors)], gradients


def _form(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.dtype, [(size, step if size > 1 else 0) for size, step in axes]


def _is_close(found: Tensor | None, wanted: Tensor | None, tolerance: float) -> bool:
    if found is None or wanted is None:
        return found is wanted
    if not wanted.is_floating_point():
        return torch.equal(found, wanted)
    error, size = (
        float(torch.linalg.vector_norm(it, dtype=torch.float32)) for it in (found - wanted, wanted)
    )
    return error <= tolerance * size


def difference(contest: Contest, autocast: torch.dtype | None) -> str | None:
    """How the two sides' results differ, if they do.

    Raises:
        DeclinedError: PyTorch refuses the call.
    """
    try:
        wanted, their_gradients = _Side(contest, autocast).outcome(contest.stock)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise DeclinedError("arguments that PyTorch refuses") from error
    found, gradients = _Side(contest, autocast).outcome(contest.ours)
    if list(map(_form, found)) != list(map(_form, wanted)):
        return "its trial gave other types or strides than PyTorch"
    types = {it.dtype for it in _tensors_in([contest.arguments, wanted])}
    plain, through_corners = max(_TOLERANCES[it] for it in types if it in _TOLERANCES)
    groups = (found, wanted, plain), (gradients, their_gradients, through_corners)
    agrees = all(
        _is_close(*pair, tolerance)
        for ours, theirs, tolerance in groups
        for pair in zip(ours, theirs, strict=True)
    )
    return None if agrees else "its trial gave other values than PyTorch"


def is_faster(contest: Contest, autocast: torch.dtype | None, now: Callable[[], float]) -> bool:
    """Whether ours wins, by the best of some bursts of calls that are queued back to back.

    A burst takes as long as the slower of the host and the card, so our Python counts too.
    """
    side, functions = _Side(contest, autocast), (contest.ours, contest.rival or contest.stock)

    def seconds(function: Callable[..., Any], count: int) -> float:
        start = now()
        for _ in range(count):
            side.step(function)
        return now() - start

    for function in functions:  # The first call compiles, and fills the allocator's cache.
        side.step(function)
    count = min(2 + int(_BURST_SECONDS / max(seconds(functions[1], 1), 1e-9)), _LONGEST_BURST)
    rounds = [[seconds(it, count) for it in functions] for _ in range(_ROUNDS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return bool(ours <= contest.margin * theirs)
