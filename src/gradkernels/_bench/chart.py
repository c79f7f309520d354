"""Results as a picture: a panel for each suite, a row for each layer, a dot for each race."""

import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from gradkernels._bench.peers import PEERS
from gradkernels._bench.results import LayerResult, Result, grouped

_COLOURS = {
    "float32": "#0072b2",
    "bfloat16": "#e69f00",
    "float16": "#009e73",
    "hifloat8": "#cc79a7",
}
"""Okabe and Ito's, which colour-blind readers can tell apart."""
_INK, _FAINT_INK, _RULE = "#1f2328", "#656d76", "#e4e7eb"
_DIRECTIONS = {"grad": "gradient", "input-grad": "input gradient", "step": "training step"}

_PANEL_INCHES, _ROW_INCHES, _HEADER_INCHES = 4.3, 0.34, 0.85


class _Measure(NamedTuple):
    """What the horizontal axis shows. 1 is level with the peer, or with the hardware's limit."""

    title: str
    of: Callable[[Result], float | None]
    label: Callable[[float], str]


def _speedup(result: Result) -> float | None:
    return min(map(result.speedup, result.peer_seconds), default=None)


def _share(result: Result) -> float | None:
    return result.share_of_limit if isinstance(result, LayerResult) else None


def _measure(results: Sequence[Result]) -> _Measure:
    peers = list(dict.fromkeys(PEERS[p].title for result in results for p in result.peer_seconds))
    if not peers:
        return _Measure("Share of the hardware's limit", _share, lambda value: f"{value:.0%}")
    rival = f"the fastest of {', '.join(peers)}" if len(peers) > 1 else peers[0]
    return _Measure(f"Speed-up over {rival}", _speedup, lambda value: f"{float(f'{value:.3g}'):g}×")


def _dot(dtype: str, layout: str) -> dict[str, Any]:
    colour = _COLOURS.get(dtype, _FAINT_INK)
    fill = colour if layout == "first" else "white"
    return {
        "marker": "o",
        "markersize": 5.5,
        "linestyle": "",
        "color": colour,
        "mfc": fill,
        "mew": 1.3,
    }


def _panel(
    axes: Axes, title: str, points: Sequence[tuple[Result, float]], measure: _Measure
) -> None:
    names = list(dict.fromkeys(result.name for result, _ in points))
    dtypes = list(dict.fromkeys(result.dtype for result, _ in points))
    for result, value in points:
        offset = 0.22 * (dtypes.index(result.dtype) - (len(dtypes) - 1) / 2)
        axes.plot(value, names.index(result.name) + offset, **_dot(result.dtype, result.layout))

    values = [value for _, value in points]
    low, high = min(*values, 1) / 1.25, max(*values, 1) * 1.25
    axes.set(xscale="log", xlim=(low, high), ylim=(len(names) - 0.5, -0.5))
    steps = (1, 1.5, 2, 3, 4, 6) if high < 8 * low else (1, 2, 5) if high < 300 * low else (1,)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=steps, numticks=100))
    axes.xaxis.set_major_formatter(lambda value, _: measure.label(value))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_yticks(range(len(names)), names)
    axes.tick_params(length=0, labelsize=9, labelcolor=_INK)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color=_RULE)
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f6f8fa", linewidth=0, zorder=0)

    mean = statistics.geometric_mean(values)
    axes.axvline(1, color=_INK, linewidth=1, zorder=1.8)
    axes.axvline(mean, color=_FAINT_INK, linewidth=1, linestyle=":", zorder=1.8)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold", color=_INK, pad=18)
    figures = f"geometric mean {measure.label(mean)}, worst {measure.label(min(values))}"
    axes.annotate(figures, (0, 1), (0, 5), "axes fraction", "offset points", size=9, c=_FAINT_INK)


def draw(results: Sequence[Result], hardware: str, path: Path) -> None:
    """Write the chart, in the format that `path`'s suffix names."""
    measure = _measure(results)
    panels = {
        f"{suite}: {_DIRECTIONS.get(direction, direction)}": points
        for (suite, direction), group in grouped(results).items()
        if (points := [(result, value) for result in group if (value := measure.of(result))])
    }
    columns = min(max(len(panels), 1), 2 if len(panels) == 4 else 3)
    rows = max(math.ceil(len(panels) / columns), 1)
    layers = max((len({r.name for r, _ in points}) for points in panels.values()), default=1)
    width = max(columns * _PANEL_INCHES, 8)
    height = rows * (layers * _ROW_INCHES + 0.9) + _HEADER_INCHES + 0.4

    figure = Figure((width, height), dpi=150)
    figure.set_layout_engine(
        "constrained", rect=(0, 0, 1, 1 - _HEADER_INCHES / height), w_pad=0.15, h_pad=0.1
    )
    for index, (title, points) in enumerate(panels.items()):
        _panel(figure.add_subplot(rows, columns, index + 1), title, points, measure)
    left = 0.15 / width
    figure.text(left, 1 - 0.38 / height, measure.title, size=14, weight="bold", color=_INK)
    figure.text(left, 1 - 0.63 / height, f"gradkernels on {hardware}", size=10, color=_FAINT_INK)

    keys = {result.dtype: _dot(result.dtype, "first") for result in results}
    keys |= {f"channels {result.layout}": _dot("", result.layout) for result in results}
    handles = [Line2D([], [], label=label, **style) for label, style in keys.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path)
