"""A recorder runs a function's calls of the kernels, and notes them as a *route*.

A route has all that native code needs to repeat those calls on other arrays of the same forms
(`replay.py`). It names an array by a *base* and an offset from it. The bases are addresses that
differ from call to call: 0, the workspace's, the arguments', the results', and perhaps that of an
*arena*, which holds the arrays that pass from one call of the kernels to another.
"""

import ctypes
import functools
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

from gradkernels._core import dispatch, layouts, ledger, workspace
from gradkernels._core.arrays import Allocator, Array, Form, operand
from gradkernels._core.call import Call
from gradkernels._core.dtypes import DType
from gradkernels._core.plan import ABSENT, FIRST_ARRAY, WORKSPACE, Location

MOST_ARRAYS = 256
"""The most arrays among the arguments and the results of a call that can be replayed."""

_LARGEST_SHARED_ARENA = 32 << 20
"""The largest arena that is a part of the workspace, which is kept, and not allocated anew."""


class Route(NamedTuple):
    """The steps that repeat one call of a function. Native code reads the fields by their order."""

    words: int
    """The address of some int64s: the workspace's size, the number of calls, and four for each
    call. Those are the addresses of its plan's table (`_cpu/runner.py`), of its threads' `Team` and
    of its `ledger.cell`, and what it adds to the count in that cell."""
    stock: Callable[..., Any] | None
    """A function that takes the call instead, such as PyTorch's own. Its time goes to the one
    cell in `words`."""
    allocators: tuple[Callable[[], Array] | None, ...]
    """A function that allocates each result, and then perhaps one for the arena."""
    result_count: int
    """The length of the tuple of results; -1 for one array that is not in a tuple."""
    resume: Callable[[int, bytes], None] | None
    """Python's way to run a call, given its index and the bases. It is for one that has no table,
    or whose kernels have objected to the values."""
    owned: Any
    """The memory that `words` leads to."""


class _Recorded(NamedTuple):
    """One call of the kernels."""

    binding: dispatch.Binding
    slots: list[int | None]
    """For each of the plan's slots, an index among the recorder's arrays."""
    account: ledger.Account | None
    is_first: bool
    """Whether it is the first call under its account, and so counts."""


class _Life:
    """An array that a call has made: its bytes, and the numbers of the first and last to use it."""

    def __init__(self, size: int, first: int) -> None:
        self.size, self.first, self.last = size, first, first


class Recorder:
    """Runs a function's calls of the kernels. It must change no array in any other way.

    Args:
        arguments: The address of each array among the function's arguments.
        is_recording: Whether a route is wanted. If not, the calls are only run.
    """

    def __init__(self, arguments: Sequence[int] = (), is_recording: bool = False) -> None:
        self.maker: Callable[[Allocator, bool], Callable[[], Array]] = lambda it, _: it.maker()
        """Gives the function that allocates an array in a replay. The flag marks the arena."""
        self.keep: Callable[[Hashable, int], Any] | None = None
        """Gives memory that outlasts the call, as `FilterCache.item` does."""
        self._arguments = len(arguments)
        self._live = {address: index for index, address in enumerate(arguments) if address}
        """The index of the array at each address. The arguments come first. If two of them have
        one address, the key says so, and either will do."""
        self.is_recording = is_recording
        """Whether a replay could do all that has been done so far."""
        self._made: list[_Life] = []
        self._alive: dict[int, Array] = {}
        self._calls: list[_Recorded] = []
        self._account: ledger.Account | None = None
        self._is_first = False
        self._stock: Callable[..., Any] | None = None

    @property
    def call_count(self) -> int:
        """How many calls of the kernels it has recorded."""
        return len(self._calls)

    def count_as(self, account: ledger.Account) -> None:
        """In a replay, count the calls that follow as one call under `account`."""
        self._account, self._is_first = account, True

    def fall_back(
        self, stock: Callable[..., Any] | None, account: ledger.Account | None = None
    ) -> None:
        """If the calls cannot be replayed, let a replay call `stock` with its arguments instead."""
        self._stock, self._account = stock, account

    def give_up(self) -> None:
        """Note that the function has done something that a replay could not."""
        self.is_recording = False

    def run(self, call: Call[Any], channels_last: bool, *dtypes: Any) -> Any:
        """Run a call on tensors, with results of the given layout and torch types."""
        home = cast("Any", call.inputs[0]).form.device
        forms = tuple(
            port
            and layouts.dense_form(port.shape, port.order(channels_last), DType.of_torch(it), home)
            for port, it in zip(call.problem.results, dtypes, strict=True)
        )
        binding = call.bind(outs=forms)
        addresses = call.addresses()
        results = [None] * len(forms)
        for index, form in enumerate(forms):
            if form:
                results[index], addresses[len(call.inputs) + index] = Allocator(form)()
        return self._run(
            call, binding, addresses, results[0] if len(forms) == 1 else tuple(results)
        )

    def run_as_it_is(self, call: Call[Any], is_in_place: bool = False) -> Any:
        """Run a call in its own layout and types. One that `is_in_place` writes to arguments."""
        return self._run(call, *call.prepare(), is_in_place)

    def _run(
        self,
        call: Call[Any],
        binding: dispatch.Binding,
        addresses: list[int],
        results: Any,
        is_in_place: bool = False,
    ) -> Any:
        binding.run(addresses)
        if binding.gpu:  # Native code neither launches on a device nor has a workspace there.
            self.give_up()
        if not self.is_recording:
            return results
        number, listed = len(self._calls), _listed(results)
        arrays: Any = *(it and it.array for it in call.inputs), *listed
        slots: list[int | None] = []
        for slot, (given, address) in enumerate(zip(arrays, addresses, strict=True)):
            if given is None or not given.nbytes:
                slots.append(None)
                continue
            if slot >= len(call.inputs) and not is_in_place:
                self._live[address], self._alive[address] = self._arguments + len(self._made), given
                self._made.append(_Life(given.nbytes, number))
            slots.append(index := self._live.get(address))
            if index is None:
                self.give_up()
            elif index >= self._arguments:
                self._made[index - self._arguments].last = number
        self._calls.append(_Recorded(binding, slots, self._account, self._is_first))
        self._is_first = False
        return results

    def keep_only(self, arrays: Sequence[Array]) -> None:
        """Let go of all that the calls have made but `arrays`, since nothing else is read again."""
        for address in self._alive.keys() - {it.data_ptr() for it in arrays}:
            del self._alive[address], self._live[address]

    def route(self, returned: Any) -> Route | None:
        """The route of the function that gave `returned`; None if it has to run every time."""
        if self.is_recording and self._calls and (route := self._own_route(returned)):
            return route
        words = array("q", [0, 1, 0, 0, ledger.cell(self._account), 1])
        return self._stock and Route(words.buffer_info()[0], self._stock, (), 0, None, words)

    def _own_route(self, returned: Any) -> Route | None:
        """None unless each result is the whole of an array that a call has made, and no other's."""
        results = [
            it if it is None else operand("result", it, "int64" in str(it.dtype))
            for it in _listed(returned)
        ]
        places = {index: (FIRST_ARRAY + index, 0) for index in range(self._arguments)}
        base = FIRST_ARRAY + self._arguments
        for result in filter(None, results):
            if result.form.nbytes:
                index = self._live.get(result.address("result"), 0)
                if (
                    index in places
                    or self._made[index - self._arguments].size != result.form.nbytes
                ):
                    return None
                places[index] = base, 0
            base += 1
        if base >= MOST_ARRAYS:
            return None
        allocators = [self.maker(Allocator(it.form), False) if it else None for it in results]
        between = {i: it for i, it in enumerate(self._made, self._arguments) if i not in places}
        offsets, size = _packed(between)
        plans = [it.binding.plan for it in self._calls]
        start = workspace.whole_lines(
            max(it.workspace_bytes * hasattr(it, "table") for it in plans)
        )
        if size <= _LARGEST_SHARED_ARENA:
            places |= {index: (WORKSPACE[0], start + it) for index, it in offsets.items()}
        else:
            places |= {index: (base, offset) for index, offset in offsets.items()}
            arena, size = Form((size,), (1,), DType.HIFLOAT8, "cpu"), 0
            allocators.append(self.maker(Allocator(arena), True))
        count = len(results) if isinstance(returned, tuple) else -1
        owned, calls = self._table(places, start + size)
        words, in_python = owned[0].buffer_info()[0], functools.partial(resume, calls)
        return Route(words, None, tuple(allocators), count, in_python, owned)

    def _table(self, places: dict[int, Location], size: int) -> tuple[list[Any], list[Any]]:
        """A route's words with all that they lead to, and each call's binding and arrays."""
        words = array("q", [size, len(self._calls)])
        calls, owned = [], [words]
        for number, (binding, slots, account, is_first) in enumerate(self._calls):
            located = [ABSENT if index is None else places[index] for index in slots]
            calls.append((binding, located))
            plan, table, team = cast("Any", binding.plan), 0, 0
            if hasattr(plan, "table"):
                keep = self.keep and functools.partial(_kept, self.keep, number, owned)
                owned.append(plan.table([ABSENT, WORKSPACE, *located], keep))
                table, team = owned[-1].buffer_info()[0], ctypes.addressof(plan.team())
            words.extend([table, team, ledger.cell(account), is_first])
        return owned, calls


def _kept(keep: Any, number: int, owned: list[Any], key: Hashable, size: int) -> int | None:
    """The address of memory from `keep` for call `number`. The route owns it from now on."""
    owned.append(memory := keep((number, key), size))
    return None if memory is None else int(memory.ctypes.data)


def resume(calls: Sequence[Any], index: int, bases: bytes) -> None:
    """Run one of a route's calls from Python, by its more cautious plan if it has one."""
    (binding, located), known = calls[index], array("q", bases)
    again = binding.fallback if binding.plan.fallback else binding
    again.run([known[base] + offset for base, offset in located])


def _listed(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _packed(lives: dict[int, _Life]) -> tuple[dict[int, int], int]:
    """The offset of each array in an arena, and that arena's size. The largest are placed first.

    Two whose lives do not overlap may share memory.
    """
    spans: dict[int, tuple[int, int]] = {}
    for index, life in sorted(lives.items(), key=lambda item: -item[1].size):
        offset, size = 0, workspace.whole_lines(life.size)
        meeting = [i for i in spans if lives[i].first <= life.last and life.first <= lives[i].last]
        for start, end in sorted(map(spans.__getitem__, meeting)):
            offset = offset if offset + size <= start else max(offset, end)
        spans[index] = offset, offset + size
    size = max((end for _, end in spans.values()), default=0)
    return {index: start for index, (start, _) in spans.items()}, size
