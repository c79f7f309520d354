# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""What every normalisation kernel does to a tile: address it, take its moments, differentiate it.

Activations are dense, with `channels` channels and `run` positions in each sample. LAYOUT is
"last" or "first" for where the channels lie. "joined" is channels first, with the positions
numbered through all samples as if there were one. VECTOR divides the innermost of the two sizes.
ACTIVATION is the formula of an activation's value or gradient, as a device function.
"""

import triton
import triton.language as tl

from gradkernels._gpu.language import multiple
from gradkernels._gpu.primitives import primitives

SUMMANDS = tl.constexpr(3)
"""The floats that a program leaves for each channel. Partial sums are [row, summand, channel]."""


@triton.jit
def offsets(sample, channel, position, channels, run, LAYOUT: tl.constexpr, VECTOR: tl.constexpr):
    """The offsets of elements in an activation."""
    if LAYOUT == "last":
        offset = (sample * run + position) * multiple(channels, VECTOR) + channel
    else:
        run = multiple(run, VECTOR)
        if LAYOUT == "joined":
            position += position // run * run * (channels - 1)
        offset = (sample * channels + channel) * run + position
    return offset


@triton.jit
def parameter(values_ptr, index, wanted, default):
    """Entries of a vector in float32, which are `default` where the call has no such vector."""
    if values_ptr is None:
        values = tl.full(index.shape, default, tl.float32)
    else:
        values = tl.load(values_ptr + index, wanted, 0.0).to(tl.float32)
    return values


@triton.jit
def parameters(gamma_ptr, beta_ptr, slopes_ptr, slope, channel, exists):
    """gamma, beta and the activation's slope for some channels."""
    gamma = parameter(gamma_ptr, channel, exists, 1.0)
    beta = parameter(beta_ptr, channel, exists, 0.0)
    return gamma, beta, parameter(slopes_ptr, channel, exists, slope)


@triton.jit
def _element(
    x_ptr, sample, line, index, inside, channels, run,
    BY_POSITION: tl.constexpr, LAYOUT: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    if BY_POSITION:
        at = offsets(sample, index, line, channels, run, LAYOUT, VECTOR)
    else:
        at = offsets(sample, line, index, channels, run, LAYOUT, VECTOR)
    return tl.load(x_ptr + at, inside, 0.0).to(tl.float32)


@triton.jit
def _deviations(
    x_ptr, sample, line, exists, first, end, loops, channels, run, pivot, unit,
    CENTRED: tl.constexpr, BY_POSITION: tl.constexpr, LAYOUT: tl.constexpr, VECTOR: tl.constexpr,
    STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The averages of d and d² along each line, where d = (x - pivot) · unit."""
    sums = tl.zeros((line.shape[0], STEP), tl.float32)
    squares = tl.zeros((line.shape[0], STEP), tl.float32)
    for loop in tl.range(0, loops, num_stages=STAGES):
        index = first + loop * STEP + tl.arange(0, STEP)[None, :]
        inside = exists & (index < end)
        x = _element(x_ptr, sample, line, index, inside, channels, run, BY_POSITION, LAYOUT, VECTOR)
        if CENTRED:
            x = tl.where(index < end, x - pivot, 0.0)
        deviation = x * unit
        sums += deviation
        squares = tl.fma(deviation, deviation, squares)
    share = 1.0 / (end - first).to(tl.float32)
    shift = tl.sum(sums, 1)[:, None] * share if CENTRED else pivot
    return shift, tl.sum(squares, 1)[:, None] * share


@triton.jit
def spread_of(shift, square):
    """The standard deviation, from the averages of d and d². A NaN stays."""
    variance = square - shift * shift
    return tl.sqrt(tl.where(variance < 0.0, 0.0, variance))


@triton.jit
def moments(
    x_ptr, sample, line, exists, first, end, loops, channels, run, root_eps,
    CENTRED: tl.constexpr, BY_POSITION: tl.constexpr, LAYOUT: tl.constexpr, VECTOR: tl.constexpr,
    STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """For a column of lines of x: a pivot, the mean's shift from it, and the standard deviation.

    A line is a channel's positions from `first` to `end`, or BY_POSITION a position's channels.
    It is read in `loops` steps: element i goes to running sum i mod STEP, and these meet in a tree.
    Unless it is CENTRED, its mean counts as zero.

    The pivot is the median of three elements, so neither a large mean nor constant data cancels.
    Rarely, x is read again: around the mean just found, if the pivot was so far from it that three
    bits cancelled, or in another unit, if the squares left float32's range.
    """
    pivot = tl.zeros(line.shape, tl.float32)
    if CENTRED:
        gap = (end - first) // 7  # Sevenths seldom fall on an image's border.
        a = _element(
            x_ptr, sample, line, first + gap, exists, channels, run, BY_POSITION, LAYOUT, 1
        )
        b = _element(
            x_ptr, sample, line, first + 3 * gap, exists, channels, run, BY_POSITION, LAYOUT, 1
        )
        c = _element(
            x_ptr, sample, line, first + 5 * gap, exists, channels, run, BY_POSITION, LAYOUT, 1
        )
        pivot = tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))
    shift, square = _deviations(
        x_ptr, sample, line, exists, first, end, loops, channels, run, pivot, 1.0,
        CENTRED, BY_POSITION, LAYOUT, VECTOR, STEP, STAGES,
    )  # fmt: skip
    spread = spread_of(shift, square)
    cancels = shift * shift > 0.875 * square
    unit = tl.where(square + root_eps * root_eps < 2.0**-100, 2.0**64, 1.0)
    unit = tl.where(square > 2.0**100, 2.0**-80, unit)
    if tl.sum(tl.sum(tl.where(cancels | (unit != 1.0), 1.0, 0.0), 1), 0) > 0.0:
        pivot = tl.where(cancels, pivot + shift, pivot)
        shift, square = _deviations(
            x_ptr, sample, line, exists, first, end, loops, channels, run, pivot, unit,
            CENTRED, BY_POSITION, LAYOUT, VECTOR, STEP, 1,
        )  # fmt: skip
        shift, spread = shift / unit, spread_of(shift, square) / unit
    return pivot, shift, spread


@triton.jit
def rstd_of(spread, root_eps):
    """1 / √(spread² + root_eps²), without forming either square."""
    is_below = spread < root_eps
    larger, smaller = tl.where(is_below, root_eps, spread), tl.where(is_below, spread, root_eps)
    reciprocal = 1.0 / larger
    ratio = tl.where(smaller == 0.0, 0.0, smaller * reciprocal)
    return reciprocal * tl.rsqrt(tl.fma(ratio, ratio, 1.0))


@triton.jit
def recompute(
    x_ptr, dy_ptr, z_ptr, at, inside, mean, rstd, gamma, beta, slope, ACTIVATION: tl.constexpr
):
    """For a tile: x̂ = (x - mean) · rstd, the gradient g of z, and the summand of dslopes.

    z = gamma · x̂ + beta unless it is given. Outside the tile all are zero, if z is finite there.
    """
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    dy = tl.load(dy_ptr + at, inside, 0.0).to(tl.float32)
    normalised = tl.where(inside, (x - mean) * rstd, 0.0)
    if z_ptr is None:
        z = tl.fma(normalised, gamma, beta)
    else:
        z = tl.load(z_ptr + at, inside, 0.0).to(tl.float32)
    return normalised, ACTIVATION(primitives, dy, z, slope), tl.where(z > 0.0, 0.0, dy * z)
