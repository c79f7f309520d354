# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The Triton kernels of layer norm and RMS norm, whose sums are for each position.

A tile is [POSITIONS, CHANNELS] in either layout, and the `positions` of all samples are numbered
through. The statistics are [position], and the terms [position, term]. An RMS norm has no
`mean_ptr`. `channel_loops` tiles cover the channels; if one does, x is read once.
"""

import triton
import triton.language as tl

from gradkernels._gpu.language import ceiling, kernel, multiple, program
from gradkernels._gpu.primitives import primitives
from gradkernels._ops.normalisation.gpu.elements import (
    SUMMANDS,
    moments,
    offsets,
    parameter,
    parameters,
    recompute,
    rstd_of,
)


@triton.jit
def _sizes(channels, positions, LAYOUT: tl.constexpr, VECTOR: tl.constexpr, INDEX: tl.constexpr):
    """Both sizes, in a form that shows the compiler which of them VECTOR divides."""
    if LAYOUT == "last":
        channels = multiple(channels, VECTOR)
    else:
        positions = multiple(positions, VECTOR)
    return channels.to(INDEX), positions.to(INDEX)


@triton.jit
def _channels(block, CHANNELS: tl.constexpr, COPIES: tl.constexpr):
    """A block's channels, in so many rows.

    With a row for each position, each thread loads its own parameters. Channels last, Triton would
    pass a single row of them round through shared memory.
    """
    channel = block * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return tl.broadcast_to(channel, (COPIES, CHANNELS))


@kernel
def normalise_positions(
    first_program,
    x_ptr, gamma_ptr, beta_ptr, slopes_ptr, y_ptr, mean_ptr, rstd_ptr,
    channels, positions, run, channel_loops, slope, root_eps, largest_rstd,
    ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr, VECTOR: tl.constexpr, COPIES: tl.constexpr,
    CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, STAGES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y = activation(gamma · (x - mean) · rstd + beta), from each position's `moments`.

    A program takes POSITIONS positions. With several tiles, it reads them again from the cache.
    """
    channels, positions = _sizes(channels, positions, LAYOUT, VECTOR, INDEX)
    position = program(first_program, INDEX) * POSITIONS + tl.arange(0, POSITIONS)[:, None]
    exists = position < positions
    pivot, shift, spread = moments(
        x_ptr, 0, position, exists, 0, channels, channel_loops, channels, run, root_eps,
        mean_ptr is not None, True, LAYOUT, VECTOR, CHANNELS, STAGES,
    )  # fmt: skip
    rstd = rstd_of(spread, root_eps)
    rstd = tl.where(rstd > largest_rstd, largest_rstd, rstd)
    for loop in tl.range(0, channel_loops, num_stages=STAGES):
        channel = _channels(loop, CHANNELS, COPIES).to(INDEX)
        gamma, beta, slopes = parameters(
            gamma_ptr, beta_ptr, slopes_ptr, slope, channel, channel < channels
        )
        at = offsets(0, channel, position, channels, run, LAYOUT, VECTOR)
        inside = exists & (channel < channels)
        x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
        if mean_ptr is not None:
            x = (x - pivot) - shift
        tl.store(y_ptr + at, ACTIVATION(primitives, tl.fma(x * rstd, gamma, beta), slopes), inside)
    if mean_ptr is not None:
        tl.store(mean_ptr + position, pivot + shift, exists)
    tl.store(rstd_ptr + position, rstd, exists)


@kernel
def sum_positions(
    first_program,
    dy_ptr, mean_ptr, rstd_ptr, x_ptr, gamma_ptr, beta_ptr, slopes_ptr, terms_ptr,
    channels, positions, run, channel_loops, slope,
    ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr, VECTOR: tl.constexpr, COPIES: tl.constexpr,
    CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, STAGES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Each position's terms Σ gamma · g and Σ gamma · g · x̂, where no tile holds all channels.

    Channel c goes to running sum c mod CHANNELS, and these meet in a tree.
    """
    channels, positions = _sizes(channels, positions, LAYOUT, VECTOR, INDEX)
    position = program(first_program, INDEX) * POSITIONS + tl.arange(0, POSITIONS)[:, None]
    exists = position < positions
    mean = parameter(mean_ptr, position, exists, 0.0)
    rstd = parameter(rstd_ptr, position, exists, 0.0)
    offset = tl.zeros((POSITIONS, CHANNELS), tl.float32)
    along = offset
    for loop in tl.range(0, channel_loops, num_stages=STAGES):
        channel = _channels(loop, CHANNELS, COPIES).to(INDEX)
        gamma, beta, slopes = parameters(
            gamma_ptr, beta_ptr, slopes_ptr, slope, channel, channel < channels
        )
        at = offsets(0, channel, position, channels, run, LAYOUT, VECTOR)
        inside = exists & (channel < channels)
        normalised, g, _ = recompute(
            x_ptr, dy_ptr, None, at, inside, mean, rstd, gamma, beta, slopes, ACTIVATION
        )
        offset += gamma * g
        along = tl.fma(gamma * g, normalised, along)
    tl.store(terms_ptr + 2 * position, tl.sum(offset, 1)[:, None], exists)
    tl.store(terms_ptr + 2 * position + 1, tl.sum(along, 1)[:, None], exists)


@kernel
def differentiate_positions(
    first_program,
    dy_ptr, mean_ptr, rstd_ptr, x_ptr, gamma_ptr, beta_ptr, slopes_ptr,
    dx_ptr, partials_ptr, terms_ptr,
    channels, positions, run, split_positions, slope, clamped_from,
    ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr, VECTOR: tl.constexpr, COPIES: tl.constexpr,
    CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, STAGES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dx = rstd · (gamma · g - avg(gamma · g) - x̂ · avg(gamma · g · x̂)), with `recompute`'s g.

    The first average drops out of an RMS norm, and the second where rstd was clamped. Their sums
    come from `terms_ptr`, or without it from the tile, in a tree.

    A program takes a tile's channels over a split, which is a run of `split_positions`, and leaves
    its row of the parameters' partial sums. Position p goes to running sum p mod POSITIONS, and
    these meet in a tree.
    """
    channels, positions = _sizes(channels, positions, LAYOUT, VECTOR, INDEX)
    number, blocks = program(first_program, INDEX), ceiling(channels, CHANNELS)
    channel = number % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    split, split_positions = number // blocks, multiple(split_positions, POSITIONS)
    first, is_channel = split * split_positions, channel < channels
    own = _channels(number % blocks, CHANNELS, COPIES)
    gamma, beta, slopes = parameters(gamma_ptr, beta_ptr, slopes_ptr, slope, own, own < channels)
    share = 1.0 / channels.to(tl.float32)
    dbeta = tl.zeros((POSITIONS, CHANNELS), tl.float32)
    dgamma, dslopes = dbeta, dbeta
    end = first + tl.minimum(split_positions, positions - first)
    for step in tl.range(first, end, POSITIONS, num_stages=STAGES):
        position = step + tl.arange(0, POSITIONS)[:, None]
        exists = position < positions
        mean = parameter(mean_ptr, position, exists, 0.0)
        rstd = parameter(rstd_ptr, position, exists, 0.0)
        at = offsets(0, channel, position, channels, run, LAYOUT, VECTOR)
        inside = exists & is_channel
        normalised, g, dslope = recompute(
            x_ptr, dy_ptr, None, at, inside, mean, rstd, gamma, beta, slopes, ACTIVATION
        )
        if beta_ptr is not None:
            dbeta += g
        if gamma_ptr is not None:
            dgamma = tl.fma(g, normalised, dgamma)
        if slopes_ptr is not None:
            dslopes += dslope
        g *= gamma
        if terms_ptr is None:
            offset, along = tl.sum(g, 1)[:, None], tl.sum(g * normalised, 1)[:, None]
        else:
            offset = tl.load(terms_ptr + 2 * position, exists, 0.0)
            along = tl.load(terms_ptr + 2 * position + 1, exists, 0.0)
        if mean_ptr is not None:
            g -= offset * share
        along = tl.where(rstd >= clamped_from, 0.0, along * share)
        tl.store(dx_ptr + at, rstd * tl.fma(normalised, -along, g), inside)
    sums_ptr = partials_ptr + split * SUMMANDS * channels + channel
    if beta_ptr is not None:
        tl.store(sums_ptr, tl.sum(dbeta, 0)[None, :], is_channel)
    if gamma_ptr is not None:
        tl.store(sums_ptr + channels, tl.sum(dgamma, 0)[None, :], is_channel)
    if slopes_ptr is not None:
        tl.store(sums_ptr + 2 * channels, tl.sum(dslopes, 0)[None, :], is_channel)
