"""An operator's declaration, and the registry from which every front end takes its operators."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast, get_args

from gradkernels._core import replay, signature
from gradkernels._core.arrays import Array
from gradkernels._core.call import Call
from gradkernels._core.derivative import Rule
from gradkernels._core.errors import InvalidArgumentError, invalid
from gradkernels._core.optional import never_traced
from gradkernels._core.plan import BackEnds
from gradkernels._core.recording import Recorder
from gradkernels._core.settings import torch_threads

P = ParamSpec("P")
R = TypeVar("R")

Formula: TypeAlias = Callable[..., Sequence[Array]]
"""A reference: from a problem and the inputs that it reads (None if absent) to all its results.

Activations are channels-first with a batch axis, whatever the call's format; other arrays keep the
caller's axes. A formula must not write to its inputs.
"""


@dataclass(frozen=True)
class Operator:
    """An operator's declaration. `declare` describes the fields."""

    check: Callable[..., Call[Any]]
    """The declared function: it has the name and the signature, and checks a call's arguments."""
    reference: Formula
    back_ends: BackEnds
    derivative: Sequence[Rule]
    example: Callable[[int], dict[str, Any]]

    @property
    def name(self) -> str:
        return self.check.__name__

    def describe(self, *args: Any, **kwargs: Any) -> Call[Any]:
        """The checked call, ready to be run or inspected."""
        call = self.check(*args, **kwargs)
        call.back_ends = self.back_ends
        return call

    def serve(self, action: Callable[[Call[Any]], R], args: Any, kwargs: Any) -> R:
        """Apply `action` to a user's call, and add advice on `data_format` to its errors."""
        try:
            return action(self.describe(*args, **kwargs))
        except InvalidArgumentError as error:
            self._suggest_other_format(error, args, kwargs)
            raise

    def _suggest_other_format(self, error: InvalidArgumentError, args: Any, kwargs: Any) -> None:
        """Add to the error of a call whose shapes would fit with the channels at the other end."""
        bound = inspect.signature(self.check).bind(*args, **kwargs)
        bound.apply_defaults()

        def fits(data_format: str) -> bool:
            try:
                call = self.check(**bound.arguments | {"data_format": data_format})
                signature.check_shapes(call.problem, *call.forms())
            except InvalidArgumentError:
                return False
            return True

        given = bound.arguments.get("data_format")
        if isinstance(given, str) and not fits(given):
            spatial, is_last = given.upper().strip("NC"), given.upper().endswith("C")
            place, other = ("first", f"NC{spatial}") if is_last else ("last", f"N{spatial}C")
            if fits(other):
                advice = f'The shapes fit channels {place}: pass data_format="{other}"'
                error.args = (f"{error}. {advice}",)


OPERATORS: dict[Callable[..., Any], Operator] = {}
"""The declarations, by function. A name with a leading underscore serves only the front ends."""


def _count_vectors(values: Iterable[Any]) -> int:
    return sum(getattr(it, "ndim", None) in (0, 1) for it in values)


def run_recorded(recorder: Recorder, args: Any, kwargs: Any, call: Call[R]) -> R:
    """Run the `call` that was described from `args` and `kwargs`, and record it for a replay.

    Two kinds are never replayed: one with `out`, since whether that overlaps an input varies, and
    one with a shape or an attribute in an array, since a replay reads no array's values.
    """
    if any(call.outs):
        return call.run()
    inputs = [it.array for it in call.inputs if it]
    if _count_vectors([*args, *kwargs.values()]) > _count_vectors(inputs):
        recorder.give_up()
    results: R = recorder.run_as_it_is(call)
    return results


def declare(
    *,
    reference: Formula,
    back_ends: BackEnds,
    example: Callable[[int], dict[str, Any]],
    derivative: Sequence[Rule] = (),
) -> Callable[[Callable[P, Call[R]]], Callable[P, R]]:
    """Make an operator of a function that checks its arguments and returns a `Call`.

    The function then runs that call. Its signature and docstring are the operator's, and front
    ends read its annotations, so those must be of the kinds in `arguments` and `arrays`.

    Args:
        reference: The formula that defines it.
        back_ends: Where its implementations are.
        example: From a batch size to the arguments of a small channels-first call, with a shape in
            each array's place. Sizes should all differ, so that a mix-up shows in the tests.
        derivative: How its first result's gradient reaches each input that it reads. With no rules,
            and for further results, `reference` is differentiated, so it must work on tensors.
    """

    def register(check: Callable[P, Call[R]]) -> Callable[P, R]:
        operator = Operator(check, reference, back_ends, derivative, example)

        def first_time(recorder: Recorder, /, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(run_recorded, recorder, args, kwargs)
            return operator.serve(lambda call: run(call.within_limits()), args, kwargs)

        function = functools.wraps(check)(never_traced(replay.replayer(first_time, torch_threads)))
        declared = inspect.signature(check, eval_str=True)
        (returned,) = get_args(declared.return_annotation)
        vars(function)["__signature__"] = declared.replace(return_annotation=returned)
        if not operator.name.startswith("_"):
            function.__module__ = "gradkernels"  # For pickles, whichever file it moves to.
        OPERATORS[function] = operator
        return function

    return register


def operator_of(function: Callable[..., Any]) -> Operator:
    """The declaration behind an operator's function."""
    if inspect.isfunction(function):
        function = inspect.unwrap(function, stop=OPERATORS.__contains__)
        if function in OPERATORS:
            return OPERATORS[function]
    raise invalid("function", function, "be one of gradkernels' top-level operators")


def describer(function: Callable[P, R]) -> Callable[P, Call[R]]:
    """The function that checks `function`'s call without running it."""
    return cast("Callable[P, Call[R]]", OPERATORS[function].describe)
