"""Results as a picture: a panel for each suite, a row for each layer, a mark for each race."""

import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from gradkernels._bench.cases import DTYPES
from gradkernels._bench.peers import PEERS
from gradkernels._bench.results import LayerResult, Result, StepResult, grouped

_PALETTE = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"
"""Okabe and Ito's colours, which colour-blind readers can tell apart: for types, or for peers."""
_INK, _FAINT_INK, _RULE = "#1f2328", "#656d76", "#e4e7eb"
_DIRECTIONS = {"grad": "gradient", "input-grad": "input gradient", "step": "training step"}

_PANEL_INCHES, _ROW_INCHES, _BAR_INCHES, _HEADER_INCHES = 4.3, 0.34, 0.16, 0.85


class _Measure(NamedTuple):
    """What the horizontal axis shows. 1 is level with the peer, or with the hardware's limit."""

    title: str
    of: Callable[[Result], float | None]
    """A result's value on the axis, if it has one."""
    label: Callable[[float], str]


def _speedup(result: Result) -> float | None:
    return min(map(result.speedup, result.peer_seconds), default=None)


def _share(result: Result) -> float | None:
    return result.share_of_limit if isinstance(result, LayerResult) else None


def _measure(results: Sequence[Result]) -> _Measure:
    peers = list(dict.fromkeys(PEERS[p].title for result in results for p in result.peer_seconds))
    if not peers:
        return _Measure("Share of the hardware's limit", _share, "{:.0%}".format)
    rival = f"the fastest of {', '.join(peers)}" if len(peers) > 1 else peers[0]
    return _Measure(f"Speed-up over {rival}", _speedup, lambda value: f"{float(f'{value:.3g}'):g}×")


def _dot(dtype: str, layout: str) -> dict[str, Any]:
    """The style of a result's dot: coloured by type, and hollow for channels-last."""
    colour = dict(zip(DTYPES, _PALETTE, strict=False)).get(dtype, _FAINT_INK)
    fill = colour if layout == "first" else "white"
    return {"marker": "o", "ms": 5.5, "ls": "", "color": colour, "mfc": fill, "mew": 1.3}


def _frame(axes: Axes, title: str, names: Sequence[str], figures: str) -> None:
    """Draw a panel's heading, its striped rows, and the line at 1."""
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_yticks(range(len(names)), names)
    axes.tick_params(length=0, labelsize=9, labelcolor=_INK)
    axes.spines[:].set_visible(False)
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f6f8fa", linewidth=0, zorder=0)
    axes.axvline(1, color=_INK, linewidth=1, zorder=1.8)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold", color=_INK, pad=18)
    axes.annotate(figures, (0, 1), (0, 5), "axes fraction", "offset points", size=9, c=_FAINT_INK)


def _dots(axes: Axes, title: str, points: list[tuple[Result, float]], measure: _Measure) -> None:
    """Draw a panel of layers, with a dot for each type and layout."""
    names = list(dict.fromkeys(result.name for result, _ in points))
    dtypes = list(dict.fromkeys(result.dtype for result, _ in points))
    for result, value in points:
        offset = 0.22 * (dtypes.index(result.dtype) - (len(dtypes) - 1) / 2)
        axes.plot(value, names.index(result.name) + offset, **_dot(result.dtype, result.layout))

    values = [value for _, value in points]
    low, high = min(*values, 1) / 1.25, max(*values, 1) * 1.25
    axes.set(xscale="log", xlim=(low, high))
    steps = (1, 1.5, 2, 3, 4, 6) if high < 8 * low else (1, 2, 5) if high < 300 * low else (1,)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=steps, numticks=100))
    axes.xaxis.set_major_formatter(lambda value, _: measure.label(value))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    mean = statistics.geometric_mean(values)
    axes.axvline(mean, color=_FAINT_INK, linewidth=1, linestyle=":", zorder=1.8)
    axes.grid(axis="x", color=_RULE)
    figures = f"geometric mean {measure.label(mean)}, worst {measure.label(min(values))}"
    _frame(axes, title, names, figures)


def _bars(axes: Axes, title: str, results: Sequence[Result], colours: dict[str, str]) -> None:
    """Draw a panel of models, with a labelled bar for each peer."""
    peers = list(dict.fromkeys(peer for result in results for peer in result.peer_seconds))
    height, means = min(0.84 / len(peers), 0.6), []
    for index, peer in enumerate(peers):
        offset = height * (index - (len(peers) - 1) / 2)
        raced = {row: r.speedup(peer) for row, r in enumerate(results) if peer in r.peer_seconds}
        rows, values = [row + offset for row in raced], list(raced.values())
        bars = axes.barh(rows, values, 0.9 * height, color=colours[peer])
        axes.bar_label(bars, fmt="{:.1f}×", padding=3, size=8, color=_INK)
        mean = f"{statistics.geometric_mean(values):.1f}×"
        means.append(mean if len(raced) == len(results) else f"{mean} ({len(raced)} of them)")
    axes.set(xticks=[1], xticklabels=["1×"], xmargin=0.12)
    _frame(axes, title, [result.name for result in results], f"geometric mean {', '.join(means)}")


def _figure(title: str, subtitle: str, panels: int, inches: float) -> tuple[Figure, list[Axes]]:
    """A figure with its heading, and empty panels that are so many `inches` high."""
    columns = min(max(panels, 1), 2 if panels == 4 else 3)
    rows = max(math.ceil(panels / columns), 1)
    width, height = max(columns * _PANEL_INCHES, 8), rows * (inches + 0.9) + _HEADER_INCHES + 0.4
    figure = Figure((width, height), dpi=150)
    figure.set_layout_engine(
        "constrained", rect=(0, 0, 1, 1 - _HEADER_INCHES / height), w_pad=0.15, h_pad=0.1
    )
    figure.text(0.15 / width, 1 - 0.38 / height, title, size=14, weight="bold", color=_INK)
    figure.text(0.15 / width, 1 - 0.63 / height, subtitle, size=10, color=_FAINT_INK)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def _model_chart(results: Sequence[Result], subtitle: str) -> tuple[Figure, list[Artist]]:
    panels = grouped(results)
    peers = dict.fromkeys(peer for result in results for peer in result.peer_seconds)
    colours = dict(zip(peers, _PALETTE, strict=False))
    inches = max(map(len, panels.values())) * max(_ROW_INCHES, len(peers) * _BAR_INCHES)
    subtitle += f", {results[0].dtype}, channels {results[0].layout}"
    figure, places = _figure("Speed-up of whole networks", subtitle, len(panels), inches)
    for axes, ((suite, _), group) in zip(places, panels.items(), strict=True):
        _bars(axes, suite, group, colours)
    return figure, [Patch(color=colours[p], label=f"over {PEERS[p].title}") for p in peers]


def _layer_chart(results: Sequence[Result], subtitle: str) -> tuple[Figure, list[Artist]]:
    measure = _measure(results)
    panels = {
        f"{suite}: {_DIRECTIONS.get(direction, direction)}": points
        for (suite, direction), group in grouped(results).items()
        if (points := [(result, value) for result in group if (value := measure.of(result))])
    }
    layers = max((len({r.name for r, _ in points}) for points in panels.values()), default=1)
    figure, places = _figure(measure.title, subtitle, len(panels), layers * _ROW_INCHES)
    for axes, (title, points) in zip(places, panels.items(), strict=True):
        _dots(axes, title, points, measure)
    keys = {result.dtype: _dot(result.dtype, "first") for result in results}
    keys |= {f"channels {result.layout}": _dot("", result.layout) for result in results}
    return figure, [Line2D([], [], label=label, **style) for label, style in keys.items()]


def draw(results: Sequence[Result], hardware: str, path: Path) -> None:
    """Write the chart, in the format that `path`'s suffix names."""
    are_models = all(isinstance(result, StepResult) and result.peer_seconds for result in results)
    has_one_row_each = len({(result.dtype, result.layout) for result in results}) == 1
    make = _model_chart if are_models and has_one_row_each else _layer_chart
    figure, keys = make(results, f"gradkernels on {hardware}")
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path)
