"""Results as text, a row at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from gradkernels._bench.results import LayerResult, Result, StepResult, Summary


class _Cell(NamedTuple):
    heading: str
    text: str
    alignment: str


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2 if seconds < 1 else 0}f}"


def _bytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{-(-size // 2**10)} KiB"


def _cells(result: Result, peers: Sequence[str]) -> list[_Cell]:
    cells = [
        _Cell("", result.name, "<18"),
        _Cell("type", result.dtype, "<8"),
        _Cell("layout", result.layout, "<6"),
        _Cell("ours ms", _milliseconds(result.seconds), ">8"),
    ]
    for peer in peers:
        ran, heading = peer in result.peer_seconds, f"{peer} ms"
        time = _milliseconds(result.peer_seconds[peer]) if ran else "-"
        cells.append(_Cell(heading, time, f">{len(heading)}"))
        cells.append(_Cell("speed-up", f"{result.speedup(peer):.2f}x" if ran else "-", ">8"))
    cells.append(_Cell("error", f"{result.error:.1e}", ">7"))
    if isinstance(result, LayerResult):
        unit, work = ("GFLOP/s", result.flops) if result.flops else ("GB/s", result.traffic_bytes)
        cells += [
            _Cell(unit, f"{work / result.seconds / 1e9:.1f}", ">8"),
            _Cell("of limit", f"{result.share_of_limit:.0%}", ">8"),
            _Cell("workspace", _bytes(result.workspace_bytes), ">9"),
            _Cell("kernel", result.implementation, "<"),
        ]
    elif isinstance(result, StepResult):
        peaks = {"our": result.peak_bytes, **result.peer_peak_bytes}
        for who in "our", *peers:
            cells.append(_Cell(f"{who} peak", _bytes(peaks[who]) if who in peaks else "-", ">12"))
    return cells


def heading(result: Result, peers: Sequence[str]) -> str:
    """The title and column names of the table that starts with `result`."""
    subject = result.function if isinstance(result, LayerResult) else "forward and backward"
    columns = "  ".join(f"{cell.heading:{cell.alignment}}" for cell in _cells(result, peers))
    return f"\n{result.suite}: {subject}\n{columns}"


def row(result: Result, peers: Sequence[str]) -> str:
    """One line of the table."""
    line = "  ".join(f"{cell.text:{cell.alignment}}" for cell in _cells(result, peers))
    return line if result.is_right else f"{line}  WRONG: the error must be under {result.tolerance}"


def summary(summaries: Sequence[Summary]) -> str:
    """Each suite's geometric mean and worst speed-up."""
    lines = [f"\n{'speed-up':26}{'over':15}{'geometric mean':>14}{'worst':>9}"]
    for s in summaries:
        figures = f"{s.geometric_mean:13.2f}x{s.worst:8.2f}x"
        lines.append(f"{s.suite:15}{s.direction:11}{s.peer:15}{figures}  {s.worst_case}")
    return "\n".join(lines)
