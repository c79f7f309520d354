"""A ledger's totals as text."""

from collections.abc import Mapping, Sequence

from gradkernels._core.ledger import OURS, PREPARATION, PYTORCHS, UNCOVERED, Account, Total

_MOST_UNCOVERED = 10


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose first row has the headings."""
    columns = [
        [
            cell.rjust(max(width, 7)) if cells[0] in ("calls", "seconds") else cell.ljust(width)
            for cell in cells
        ]
        for cells in zip(*rows, strict=True)
        for width in [max(map(len, cells))]
    ]
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _seconds(total: Total) -> str:
    """The time, or "-": a function that hands its call to PyTorch does not time it."""
    return f"{total.seconds:.3f}" if total.seconds else "-"


def statement(totals: Mapping[Account, Total], times: bool) -> str:
    """What ran where and why. With `times`, the costliest comes first, and all else follows."""
    entries = sorted(totals.items())
    if times:
        entries.sort(key=lambda entry: -entry[1].seconds)
    rows = [
        [
            it.operator,
            it.ran_on.ljust(len(OURS)),
            str(total.calls),
            *[_seconds(total)] * times,
            it.reason,
        ]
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
