"""Running a call again without its Python: only the addresses differ from last time.

After a kernel has swept the caches, validating and looking up a call takes 0.1 ms or more, which is
all that PyTorch needs for a layer of moderate size.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradkernels._core import dispatch, layouts, signature
from gradkernels._core.arrays import Allocator, Operand, operand
from gradkernels._core.caching import KEPT_CALLS
from gradkernels._core.call import Call
from gradkernels._core.dispatch import Binding
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.settings import default_caution, get_num_threads
from gradkernels.torch import _pool

_TYPES = {f"torch.{dtype}": dtype for dtype in DType}


Finish: TypeAlias = Callable[[Sequence[Any], Any], Any]
"""From an override's arguments and what it returned, to what its caller gets."""


class Replay(NamedTuple):
    """The kernels that an override ran for arguments of some shapes, strides and types."""

    allocators: list[Allocator | None]
    """For each of its results, and then for whatever else its calls gave."""
    result_count: int | None
    """None for a tensor that is not in a tuple."""
    steps: list[tuple[Binding, list[int]]]
    """Each slot's array, as a place among: no array, the tensor arguments, those allocated."""
    finish: Finish | None

    def __call__(self, addresses: list[int]) -> Any:
        """The results, given the address of each tensor argument."""
        known, results = [0, *addresses], []
        make = _pool.current.pool.allocate if _pool.current.pool else Allocator.__call__
        for allocator in self.allocators:
            result, address = make(allocator) if allocator else (None, 0)
            results.append(result)
            known.append(address)
        for binding, places in self.steps:
            binding.run([known[place] for place in places])
        return results[0] if self.result_count is None else tuple(results[: self.result_count])


class Recorder:
    """Runs an override's calls, through which alone it should change any tensor."""

    def __init__(self) -> None:
        self.finish: Finish | None = None
        """For an override that does more than run calls: the rest, which is never skipped."""
        self._steps: list[tuple[Binding, list[int]]] = []
        self._made: dict[int, Tensor] = {}
        """The calls' results, by address."""
        self._alive: list[object] = []
        """Every array that was used, so that no two can have had the same address."""

    def run(self, call: Call[Any], channels_last: bool, *dtypes: Any) -> Any:
        """Run `call`, with results of the given layout and torch types."""
        types = [_TYPES[str(dtype)] for dtype in dtypes]
        forms = tuple(
            layouts.dense_form(port.shape, port.order(channels_last), dtype, "cpu")
            if port
            else None
            for port, dtype in zip(call.problem.results, types, strict=True)
        )
        signature.check_shapes(call.problem, call.forms()[0], forms)
        call.outs = tuple([form and Operand(Allocator(form)()[0], form) for form in forms])
        return self.run_as_it_is(call)

    def run_as_it_is(self, call: Call[Any]) -> Any:
        """Run `call`, with the results that its operator gives."""
        binding, addresses, results = call.prepare()
        binding.run(addresses)
        self._steps.append((binding, addresses))
        self._alive.append(call)
        self._made |= {it.data_ptr(): it for it in _listed(results) if it is not None}
        return results

    def replay(self, arguments: Sequence[int], returned: Any) -> Replay | None:
        """The replay of an override that took tensors at the addresses `arguments`.

        None unless the addresses tell which array went where: two may be the same, or the override
        may have made a tensor itself.
        """
        results = _listed(returned)
        given = [0 if result is None else result.data_ptr() for result in results]
        others = {place: it for place, it in self._made.items() if place and place not in given}
        known = [0, *arguments, *given, *others]
        arrays = [address for address in known if address]
        used = {address for _, addresses in self._steps for address in addresses}
        if len(set(arrays)) < len(arrays) or used - set(known) or set(given) - {0, *self._made}:
            return None
        steps = [(binding, list(map(known.index, addresses))) for binding, addresses in self._steps]
        allocators = list(map(_allocator, [*results, *others.values()]))
        count = len(results) if isinstance(returned, tuple) else None
        return Replay(allocators, count, steps, self.finish)


def _listed(results: Any) -> tuple[Tensor | None, ...]:
    return results if isinstance(results, tuple) else (results,)


def _allocator(like: Tensor | None) -> Allocator | None:
    if like is None:
        return None
    return Allocator(operand("result", like, holds_indices=like.dtype == torch.int64).form)


def _remember(key: Hashable, route: Replay | str | None) -> None:
    if len(dispatch.prepared) >= KEPT_CALLS:
        dispatch.prepared.clear()
    dispatch.prepared[key] = route


def repeated(
    state: Hashable, arguments: Sequence[Any], first_time: Callable[[Recorder], Any]
) -> Any:
    """What `first_time` returns, or the reason why it declines.

    It is not called again for the same `state` and `arguments` that differ only in address.
    """
    described, addresses = [state, get_num_threads(), default_caution()], []
    for argument in arguments:
        if not isinstance(argument, Tensor):
            described.append(tuple(argument) if type(argument) is list else argument)
        elif argument.layout is not torch.strided:  # `first_time` names it in its refusal.
            described.append(argument.layout)
            addresses.append(0)
        else:
            described += (
                argument.shape,
                argument.stride(),
                argument.dtype,
                argument.is_cpu or argument.device,
            )
            is_freed = argument.storage_offset() and not argument.untyped_storage().nbytes()
            if argument.numel():
                addresses.append(0 if is_freed else argument.data_ptr())
    route = dispatch.prepared.get(key := tuple(described))
    if type(route) is str:
        return route
    if type(route) is Replay and all(addresses):
        results, finish = route(addresses), route.finish
    else:
        try:
            results, finish = first_time(recorder := Recorder()), recorder.finish
        except DeclinedError as declined:
            _remember(key, str(declined))
            return str(declined)
        _remember(key, recorder.replay(addresses, results))
    return finish(arguments, results) if finish else results
