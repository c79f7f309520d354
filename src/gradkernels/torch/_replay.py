"""Running a call again without its Python: only the addresses differ from last time.

After a kernel has swept the caches, validating and looking up a call takes 0.1 ms or more, which is
all that PyTorch needs for a layer of moderate size.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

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

_TYPES = {f"torch.{dtype}": dtype for dtype in DType}


class Replay(NamedTuple):
    """The kernels that an override ran for arguments of some shapes, strides and types."""

    allocators: list[Allocator | None]
    """For each of its results."""
    is_tuple: bool
    steps: list[tuple[Binding, list[int]]]
    """Each slot's array, as a place among: no array, the tensor arguments, the results."""

    def __call__(self, addresses: list[int]) -> Any:
        """The results, given the address of each tensor argument."""
        known, results = [0, *addresses], []
        for allocate in self.allocators:
            result, address = allocate() if allocate else (None, 0)
            results.append(result)
            known.append(address)
        for binding, places in self.steps:
            binding.run([known[place] for place in places])
        return tuple(results) if self.is_tuple else results[0]


class Recorder:
    """Runs an override's calls, through which alone it should change any tensor."""

    def __init__(self) -> None:
        self._steps: list[tuple[Binding, list[int]]] = []
        self._is_repeatable = True
        self._alive: list[object] = []
        """Every array that was used, so that no two can have had the same address."""

    def forbid_replay(self) -> None:
        """For an override that does more than run calls."""
        self._is_repeatable = False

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
        return results

    def replay(self, arguments: Sequence[int], returned: Any) -> Replay | None:
        """For an override that took tensors at the addresses `arguments`.

        None unless the addresses tell which array went where: two may be the same, or a call may
        have used a temporary tensor.
        """
        results = returned if isinstance(returned, tuple) else (returned,)
        known = [0, *arguments, *(0 if result is None else result.data_ptr() for result in results)]
        arrays = [address for address in known if address]
        used = {address for _, addresses in self._steps for address in addresses}
        if not self._is_repeatable or len(set(arrays)) < len(arrays) or not used <= set(known):
            return None
        steps = [(binding, list(map(known.index, addresses))) for binding, addresses in self._steps]
        return Replay(list(map(_allocator, results)), isinstance(returned, tuple), steps)


def _allocator(like: Tensor | None) -> Allocator | None:
    if like is None:
        return None
    return Allocator(operand("result", like, holds_indices=like.dtype == torch.int64).form)


def _remember(key: Hashable, route: Replay | str | None) -> None:
    if len(dispatch.prepared) >= KEPT_CALLS:
        dispatch.prepared.clear()
    dispatch.prepared[key] = route


def repeated(
    state: Hashable, arguments: Iterable[Any], first_time: Callable[[Recorder], Any]
) -> Any:
    """What `first_time` returns, or the reason why it declines.

    It is not called again for the same `state` and `arguments` that differ only in address.
    """
    described, addresses = [state, get_num_threads(), default_caution()], []
    for argument in arguments:
        if isinstance(argument, Tensor):
            described += argument.shape, argument.stride(), argument.dtype, argument.is_cpu
            is_freed = argument.storage_offset() and not argument.untyped_storage().nbytes()
            addresses.append(0 if is_freed else argument.data_ptr())
        else:
            described.append(tuple(argument) if type(argument) is list else argument)
    route = dispatch.prepared.get(key := tuple(described))
    if type(route) is Replay and all(addresses):
        return route(addresses)
    if type(route) is str:
        return route
    try:
        results = first_time(recorder := Recorder())
    except DeclinedError as declined:
        _remember(key, str(declined))
        return str(declined)
    _remember(key, recorder.replay(addresses, results))
    return results
