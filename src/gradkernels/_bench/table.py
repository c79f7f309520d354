"""The benchmark's results as text: a row for each race, and a summary at the end."""

from collections.abc import Sequence

from gradkernels._bench.peers import RUNTIMES
from gradkernels._bench.results import LayerResult, Result, StepResult, Summary
from gradkernels._core.statement import table

_WORDS = {"", "type", "layout", "kernel", "suite", "direction", "over"}
"""The headings of the columns that hold no numbers."""

_WIDTHS = {"": 18, "layout": 6, "our peak": 10}
"""Column widths other than 9. Rows are printed one at a time, so their cells cannot set these."""


def _lines(headings: Sequence[str], *rows: Sequence[str]) -> list[str]:
    return table([headings, *rows], dict.fromkeys(headings, 9) | _WIDTHS, set(headings) - _WORDS)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2 if seconds < 1 else 0}f}"


def _bytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{-(-size // 2**10)} KiB"


def _row(result: Result, peers: Sequence[str]) -> list[tuple[str, str]]:
    """A result's cells, each after its column's heading."""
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
        row.append(("serial", f"{result.serial_share:.1%}"))
        firsts = {"our": result.first_seconds, **result.peer_first_seconds}
        row += [(f"{w} 1st s", f"{firsts[w]:.2f}" if w in firsts else "-") for w in ("our", *peers)]
        peaks = {"our": result.peak_bytes, **result.peer_peak_bytes}
        peers = [peer for peer in peers if peer not in RUNTIMES]
        row += [(f"{w} peak", _bytes(peaks[w]) if w in peaks else "-") for w in ("our", *peers)]
    verdict = "" if result.is_right else f"WRONG: the error must be under {result.tolerance}"
    return [*row, ("", verdict)]


def line(result: Result, peers: Sequence[str], is_first: bool) -> str:
    """A result's row. The first of its suite and direction comes with a title and headings."""
    whole = "forward and backward" if result.direction == "step" else result.direction
    subject = result.function if isinstance(result, LayerResult) else whole
    headings, cells = _lines(*zip(*_row(result, peers), strict=True))
    return f"\n{result.suite}: {subject}\n{headings}\n{cells}" if is_first else cells


def summary(summaries: Sequence[Summary]) -> str:
    """The table of each suite's geometric mean and worst speed-up."""
    headings = "suite", "direction", "over", "geometric mean", "worst", ""
    rows = [(*s[:3], f"{s.geometric_mean:.2f}x", f"{s.worst:.2f}x", s[-1]) for s in summaries]
    return "\n".join(["", "speed-ups", *_lines(headings, *rows)])
