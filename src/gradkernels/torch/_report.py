"""The count of what ran where, and why."""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

from gradkernels._core import ledger
from gradkernels._core.arguments import flag
from gradkernels._core.errors import invalid
from gradkernels._core.ledger import OURS, PYTORCHS, Account
from gradkernels._core.statement import statement

operators: set[str] = set()
"""The names that calls are counted under."""


class _Thread(threading.local):
    is_in_trial = False
    """Whether this thread runs a trial on a GPU. Its calls do not count."""


this_thread = _Thread()


def record(operator: str, reason: str | None = None, start: float | None = None) -> None:
    """Count a call that the kernels ran, or that went to PyTorch for `reason`.

    `start` is when it began, by `ledger.now`.
    """
    if this_thread.is_in_trial:
        return
    account = Account(operator, PYTORCHS, reason) if reason else Account(operator, OURS)
    ledger.add(account, 0.0 if start is None else max(ledger.now() - start, 0.0))


def clear() -> None:
    """Start counting anew."""
    ledger.clear()


class Row(NamedTuple):
    operator: str
    ran_on: str
    """Either "gradkernels" or "PyTorch"."""
    calls: int
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """A diagnostic that prints as a table; its fields and text may change between releases."""

    rows: tuple[Row, ...]
    _text: str = field(default="", compare=False)

    def count(self, operator: str | None = None, ran_on: str = "gradkernels") -> int:
        """The calls of one operator, or of all, that ran on "gradkernels" or on "PyTorch".

        Raises:
            InvalidArgumentError: No operator, or no side, has that name.
        """
        if operator is not None and operator not in sorted(operators):
            raise invalid("operator", operator, f"be one of {', '.join(sorted(operators))}")
        if ran_on not in ("gradkernels", "PyTorch"):
            raise invalid("ran_on", ran_on, 'be "gradkernels" or "PyTorch"')
        rows = [row for row in self.rows if operator in (None, row.operator)]
        return sum(row.calls for row in rows if row.ran_on == ran_on)

    def __repr__(self) -> str:
        return self._text


def report(*, times: bool = False) -> Report:
    """What ran where, and why, since `enable` last switched the kernels on. Print it.

    It counts the ATen operators that `enable` takes over, and the calls of this module's own
    functions and operators. With `times` it also shows their seconds, and apart from those the
    time that compiling kernels took.

    Raises:
        InvalidArgumentError: `times` is not a bool.

    Example:
        >>> import torch, gradkernels.torch as gkt
        >>> with gkt.enable():
        ...     for dtype in torch.float32, torch.float64:
        ...         y = torch.nn.functional.avg_pool2d(torch.ones(8, 8, 64, 64, dtype=dtype), 2)
        >>> gkt.report()
        operator    ran on         calls  why
        avg_pool2d  PyTorch            1  float64
        avg_pool2d  gradkernels        1
    """
    totals = ledger.totals()
    rows = [
        Row(operator, ran_on, total.calls, reason)
        for (operator, ran_on, reason), total in totals.items()
        if ran_on in (OURS, PYTORCHS)
    ]
    return Report(tuple(sorted(rows)), statement(totals, flag("times", times)))
