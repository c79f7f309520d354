"""Plain-text tables: the library's one way to draw them, and the report of what ran where."""

import io
from collections.abc import Container, Mapping, Sequence

from gradkernels._core.ledger import OURS, PREPARATION, PYTORCHS, UNCOVERED, Account, Total

_MOST_UNCOVERED = 10
"""The most operators that the report lists of those that the kernels do not cover."""


def table(
    rows: Sequence[Sequence[str]],
    widths: Mapping[str, int] = {"ran on": len(OURS), "calls": 7},
    numbers: Container[str] = ("calls", "seconds"),
) -> list[str]:
    """The lines of a table whose first row has the headings.

    By heading, `widths` gives a column's least width, and `numbers` those that are aligned right.
    """
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=None, pad_edge=False, show_header=False)
    for name in rows[0]:
        grid.add_column(justify="right" if name in numbers else "left", min_width=widths.get(name))
    for row in rows:
        grid.add_row(*row)
    console = Console(file=io.StringIO(), width=10_000, markup=False, emoji=False)
    lines = console.render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def _seconds(total: Total) -> str:
    """A total's time, or "-": a function that hands its call to PyTorch does not time it."""
    return f"{total.seconds:.3f}" if total.seconds else "-"


def statement(totals: Mapping[Account, Total], times: bool) -> str:
    """The report of which calls ran on the kernels, which on PyTorch, and why.

    With `times` the costliest come first, and tables of other operators and of compiling follow.
    """
    entries = sorted(totals.items(), key=lambda entry: (-entry[1].seconds * times, entry[0]))
    rows = [
        [it.operator, it.ran_on, str(total.calls), *[_seconds(total)] * times, it.reason]
        for it, total in entries
        if it.ran_on in (OURS, PYTORCHS)
    ]
    headings = "operator", "ran on", "calls", *["seconds"] * times, "why"
    lines = table([headings, *rows]) if rows else ["no calls yet"]
    if not times:
        return "\n".join(lines)
    for side, title in (UNCOVERED, "costliest operators not covered"), (PREPARATION, "kernels"):
        rows = [[it.operator, str(n.calls), _seconds(n)] for it, n in entries if it.ran_on == side]
        if side == PREPARATION and not any(row[0] == "compiling" for row in rows):
            rows.append(["compiling", "0", "0.000"])
        if rows:
            lines += ["", *table([(title, "calls", "seconds"), *rows[:_MOST_UNCOVERED]])]
    return "\n".join(lines)
