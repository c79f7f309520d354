"""Results as text."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from gradkernels._bench.peers import RUNTIMES
from gradkernels._bench.results import LayerResult, Result, StepResult, Summary

_Row = list[tuple[str, str]]
"""Each cell, with its column's heading."""

_WORDS = "", "type", "layout", "kernel", "suite", "direction", "over"
"""The headings of the columns that hold no numbers."""

_WIDTHS = {"": 18, "layout": 6, "our peak": 10}
"""Of columns, by default 9. Rows are printed one at a time, so their cells cannot set these."""


def _drawn(rows: Sequence[_Row], headed: bool) -> str:
    table = Table(box=None, pad_edge=False, show_header=headed)
    for name, _ in rows[0]:
        width = max(_WIDTHS.get(name, 9), len(name))
        table.add_column(name, justify="left" if name in _WORDS else "right", min_width=width)
    for row in rows:
        table.add_row(*(text for _, text in row))
    lines = Console(width=1000, markup=False).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2 if seconds < 1 else 0}f}"


def _bytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{-(-size // 2**10)} KiB"


def _row(result: Result, peers: Sequence[str]) -> _Row:
    row = [("", result.name), ("type", result.dtype), ("layout", result.layout)]
    row.append(("ours ms", _milliseconds(result.seconds)))
    for peer in peers:
        ran = peer in result.peer_seconds
        row.append((f"{peer} ms", _milliseconds(result.peer_seconds[peer]) if ran else "-"))
        row.append(("speed-up", f"{result.speedup(peer):.2f}x" if ran else "-"))
    row.append(("error", f"{result.error:.1e}"))
    if isinstance(result, LayerResult):
        unit, work = ("GFLOP/s", result.flops) if result.flops else ("GB/s", result.traffic_bytes)
        row.append((unit, f"{work / result.seconds / 1e9:.1f}"))
        row.append(("of limit", f"{result.share_of_limit:.0%}"))
        row += ("workspace", _bytes(result.workspace_bytes)), ("kernel", result.implementation)
    elif isinstance(result, StepResult):
        peaks = {"our": result.peak_bytes, **result.peer_peak_bytes}
        peers = [peer for peer in peers if peer not in RUNTIMES]
        row += [(f"{w} peak", _bytes(peaks[w]) if w in peaks else "-") for w in ("our", *peers)]
    verdict = "" if result.is_right else f"WRONG: the error must be under {result.tolerance}"
    return [*row, ("", verdict)]


def line(result: Result, peers: Sequence[str], is_first: bool) -> str:
    """A result's row. The first of its suite and direction comes with a title and headings."""
    whole = "forward and backward" if result.direction == "step" else result.direction
    subject = result.function if isinstance(result, LayerResult) else whole
    title = f"\n{result.suite}: {subject}\n" if is_first else ""
    return title + _drawn([_row(result, peers)], headed=is_first)


def summary(summaries: Sequence[Summary]) -> str:
    """Each suite's geometric mean and worst speed-up."""
    headings = "suite", "direction", "over", "geometric mean", "worst", ""
    cells = [
        (*s[:3], f"{s.geometric_mean:.2f}x", f"{s.worst:.2f}x", s.worst_case) for s in summaries
    ]
    return f"\nspeed-ups\n{_drawn([list(zip(headings, row, strict=True)) for row in cells], True)}"
