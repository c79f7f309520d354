"""A call: a problem with its arrays. Every front end builds one, then runs or inspects it."""

import functools
from typing import Any, Generic, TypeVar, cast

import numpy as np

from gradkernels._core import dispatch, layouts, signature
from gradkernels._core.arrays import Operand, operand, raw_view
from gradkernels._core.errors import InvalidArgumentError, invalid, named
from gradkernels._core.optional import loaded_torch
from gradkernels._core.plan import BackEnds, Caution
from gradkernels._core.problem import Problem
from gradkernels._core.settings import default_caution, get_num_threads

R = TypeVar("R")

_OVERLAP_WORK = 1_000_000
"""Steps allowed for proving that two interleaved arrays are disjoint; the question is NP-hard."""


class Call(Generic[R]):
    """A problem, its inputs, and the caller's `out` and `implementation`. `R` is its result."""

    back_ends: BackEnds
    """Where the implementations are. `Operator.describe` sets this."""

    __slots__ = ("back_ends", "implementation", "inputs", "outs", "problem")

    def __init__(
        self,
        problem: Problem,
        inputs: tuple[Operand | None, ...],
        out: Any,
        implementation: str | None,
    ) -> None:
        if implementation is not None and not isinstance(implementation, str):
            raise invalid("implementation", implementation, "be None or a name")
        self.problem = problem
        self.inputs = inputs
        self.outs = _outs(problem, out)
        self.implementation = implementation

    def within_limits(self) -> "Call[R]":
        """The call itself, once checked against the limits of its top-level function."""
        if excess := self.problem.past_limit:
            raise invalid(*excess)
        return self

    def forms(self) -> tuple[signature.Forms, signature.Forms]:
        """The forms of the inputs and of the `out` arrays."""
        inputs = tuple([array.form if array else None for array in self.inputs])
        return inputs, tuple([array.form if array else None for array in self.outs])

    def bind(self, caution: Caution = Caution.NONE, outs: signature.Forms = ()) -> dispatch.Binding:
        """Finish validating, and plan for the current settings, with at least `caution`.

        `outs` are the forms of results that the caller will allocate, if the call has no `out`.
        """
        settings = self.implementation, get_num_threads(), caution or default_caution()
        inputs, given = self.forms()
        return dispatch.bind(self.back_ends, self.problem, inputs, outs or given, *settings)

    def addresses(self) -> list[int]:
        """The inputs' and results' addresses, 0 where absent. Refuses an overlapping `out`."""
        ports = zip(self.problem.inputs, self.inputs, strict=True)
        addresses = [array.address(port.name) if array else 0 for port, array in ports]
        for index, out in enumerate(self.outs):
            addresses.append(self._out_address(index, out, addresses) if out else 0)
        return addresses

    def _out_address(self, index: int, out: Operand, earlier: list[int]) -> int:
        """The address of an `out`, which must not overlap the arrays at the `earlier` addresses."""
        names = [port.name for port in self.problem.inputs]
        names += [signature.out_name(self.problem, i) for i in range(index + 1)]
        address = out.address(names[-1])
        for name, other, theirs in zip(names, self.inputs + self.outs, earlier, strict=False):
            if other and overlap(out, address, other, theirs):
                message = f"{named(names[-1])} must not overlap {named(name)}, but it does"
                raise InvalidArgumentError(message)
        return address

    def mark_written(self) -> None:
        """Let autograd know that the `out` tensors changed, so that it refuses stale saved ones."""
        for out in self.outs:
            if out and out.form.device is not None:
                loaded_torch().autograd.graph.increment_version(out.array)

    def prepare(self) -> tuple[dispatch.Binding, list[int], R]:
        """The plan, the inputs' and results' addresses, and the results, not yet filled."""
        binding = self.bind()
        addresses = self.addresses()
        results = [out and out.array for out in self.outs]
        for index, allocate in enumerate(binding.allocators):
            if allocate:
                results[index], addresses[len(self.inputs) + index] = allocate()
        return binding, addresses, cast("R", results[0] if len(results) == 1 else tuple(results))

    def run(self) -> R:
        """Compute the results in the library's own workspace."""
        binding, addresses, results = self.prepare()
        binding.run(addresses)
        self.mark_written()
        return results


def _outs(problem: Problem, out: Any) -> tuple[Operand | None, ...]:
    count = len(problem.results)
    if out is None:
        return (None,) * count
    if count > 1 and not (isinstance(out, (tuple, list)) and len(out) == count):
        raise invalid("out", type(out).__name__, f"be a tuple of {count} arrays or Nones")
    return tuple(
        None if array is None else _writable(problem, index, array)
        for index, array in enumerate(out if count > 1 else [out])
    )


def _writable(problem: Problem, index: int, array: Any) -> Operand:
    name, port = signature.out_name(problem, index), problem.results[index]
    out = operand(name, array, port is not None and port.holds_indices)
    if out.form.device is None:
        if not out.array.flags.writeable:
            raise InvalidArgumentError(f"{named(name)} must be writable, got a read-only array")
    elif out.array.requires_grad and loaded_torch().is_grad_enabled():
        raise InvalidArgumentError(f"{named(name)} must not require grad: no history is recorded")
    return out


@functools.lru_cache(maxsize=1024)
def _span(form: Any) -> tuple[int, int]:
    return (0, 0) if 0 in form.shape else layouts.span(form)


def overlap(a: Operand, a_address: int, b: Operand, b_address: int) -> bool:
    """Whether two arrays may share memory."""
    (a_low, a_high), (b_low, b_high) = _span(a.form), _span(b.form)
    if min(a_address + a_high, b_address + b_high) <= max(a_address + a_low, b_address + b_low):
        return False
    views = raw_view(a_address, a.form), raw_view(b_address, b.form)
    return np.may_share_memory(*views, max_work=cast("Any", _OVERLAP_WORK))
