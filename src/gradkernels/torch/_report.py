"""The count of what ran where, and why."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from gradkernels._core.errors import invalid

# Keyed by operator and the reason why PyTorch ran it, None if the kernels did. Reasons are fixed
# texts, so the table stays small however long a job runs.
_calls: Counter[tuple[str, str | None]] = Counter()

operators: set[str] = set()
"""The names that calls are counted under."""


def record(operator: str, reason: str | None = None) -> None:
    """Count a call that the kernels ran, or that went to PyTorch for `reason`."""
    _calls[operator, reason] += 1


def clear() -> None:
    """Start counting anew."""
    _calls.clear()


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
        if not self.rows:
            return "no calls yet"
        width = max(len("operator"), *(len(row.operator) for row in self.rows))
        lines = [("operator", "ran on", "calls", "why"), *self.rows]
        return "\n".join(f"{a:{width}}  {b:11}  {c:>7}  {d}".rstrip() for a, b, c, d in lines)


def report() -> Report:
    """What ran where, and why, since `enable` last switched the kernels on. Print it.

    It counts the ATen operators that `enable` takes over, and the calls of this module's own
    functions and operators.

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
    rows = [
        Row(operator, "PyTorch" if reason else "gradkernels", calls, reason or "")
        for (operator, reason), calls in list(_calls.items())
    ]
    return Report(tuple(sorted(rows)))
