"""A picture of where an output is wrong."""

from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from gradkernels._conformance.judging import Standard
from gradkernels._conformance.rounding import half_step
from gradkernels._conformance.verdict import printable
from gradkernels._core.arrays import NumpyArray

_RANGE = 1e3
"""The colours cover errors from a bound over this factor to a bound times it."""


def draw(title: str, names: list[str], standard: Standard, actual: NumpyArray, path: Path) -> None:
    """Save a heat map of error over bound for each two neighbouring axes: the worst of the rest."""
    with np.errstate(all="ignore"):
        allowed = standard.bound + half_step(standard.expected.astype(np.float64), standard.dtype)
        ratio = np.nan_to_num(standard.excess(actual) / allowed, nan=0.0) + standard.wrong(actual)
    ratio = np.atleast_2d(np.clip(ratio, 1 / _RANGE, _RANGE))
    names = [""] * (ratio.ndim - len(names)) + names
    figure = Figure((1 + 3.2 * (ratio.ndim - 1), 3.6), layout="constrained")
    panels = figure.subplots(1, ratio.ndim - 1, squeeze=False)[0]
    for axis, panel in enumerate(panels):
        worst = ratio.max(axis=tuple(it for it in range(ratio.ndim) if it not in (axis, axis + 1)))
        colours = LogNorm(1 / _RANGE, _RANGE)
        image = panel.imshow(worst, "coolwarm", colours, aspect="auto", interpolation="nearest")
        panel.set(ylabel=names[axis], xlabel=names[axis + 1])
        panel.locator_params(integer=True, min_n_ticks=1)
    figure.colorbar(image, ax=list(panels), label="error over its bound: red is wrong")
    figure.suptitle(printable(title), parse_math=False, fontsize="medium")
    figure.savefig(path)
