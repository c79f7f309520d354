# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The kernels of GroupNorm+Swish's gradients."""

import triton
import triton.language as tl

from gradkernels._gpu import primitives
from gradkernels._gpu.language import device_function, kernel, program, sum_partials
from gradkernels._ops.activations import Swish
from gradkernels._ops.normalisation.gpu.tile import group_averages, offsets, parameter, share

TERMS = 2
"""For each group: avg(gamma · g) and avg(gamma · g · x̂)."""

_swish_gradient = device_function(Swish.gradient)


@triton.jit
def _coefficients(mean_ptr, rstd_ptr, gamma_ptr, beta_ptr, group, channel, exists):
    mean = tl.load(mean_ptr + group, exists, 0.0).to(tl.float32)
    rstd = tl.load(rstd_ptr + group, exists, 0.0).to(tl.float32)
    gamma = parameter(gamma_ptr, channel, exists, 1.0)
    return mean, rstd, gamma, parameter(beta_ptr, channel, exists, 0.0)


@triton.jit
def _recompute(x_ptr, dy_ptr, inside, mean, rstd, gamma, beta, swish_scale, ACTIVATE: tl.constexpr):
    """x̂ and g for a tile. Both are zero outside it, as long as the coefficients are finite."""
    x = tl.load(x_ptr, inside, 0.0).to(tl.float32)
    g = tl.load(dy_ptr, inside, 0.0).to(tl.float32)
    normalised = tl.where(inside, (x - mean) * rstd, 0.0)
    if ACTIVATE:
        z = tl.fma(normalised, gamma, beta)
        g *= _swish_gradient(primitives, 1.0, z, swish_scale)
    return normalised, g


@kernel
def differentiate(
    first_program,
    dy_ptr, mean_ptr, rstd_ptr, x_ptr, gamma_ptr, beta_ptr, dx_ptr, partials_ptr, terms_ptr,
    channels, positions, group_channels, split_positions, share_channels, share_positions,
    swish_scale,
    SUM: tl.constexpr, REDUCE: tl.constexpr, WRITE: tl.constexpr, ACTIVATE: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, VECTOR: tl.constexpr,
    CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
    PARTIALS: tl.constexpr, MEMBERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dx = rstd · (gamma · g - avg(gamma · g) - x̂ · avg(gamma · g · x̂)).

    Here x̂ = (x - mean) · rstd, z = gamma · x̂ + beta, and g = dy · σ · (1 + swish_scale · z · (1 -
    σ)) is the gradient of z. A launch runs one of three phases, or all three where each program
    holds whole groups.

    SUM adds up g and g · x̂ for each channel over the program's positions, in float32. Position p
    goes to running sum p mod POSITIONS, and these meet in a tree. REDUCE turns a group's partial
    sums into its terms. WRITE computes g again, which is cheaper than keeping it.
    """
    sample, row, first_channel, end_channel, first_position, end_position = share(
        first_program, channels, positions, share_channels, share_positions,
        CHANNELS_LAST, VECTOR, not SUM, INDEX,
    )  # fmt: skip
    first_group = sample * (channels // group_channels)

    if SUM:
        for block in range(first_channel, end_channel, CHANNELS):
            channel = block + tl.arange(0, CHANNELS)[:, None]
            exists, group = channel < end_channel, first_group + channel // group_channels
            mean, rstd, gamma, beta = _coefficients(
                mean_ptr, rstd_ptr, gamma_ptr, beta_ptr, group, channel, exists
            )
            sums = tl.zeros((CHANNELS, POSITIONS), tl.float32)
            moments = tl.zeros((CHANNELS, POSITIONS), tl.float32)
            for step in range(first_position, end_position, POSITIONS):
                position = step + tl.arange(0, POSITIONS)[None, :]
                inside = exists & (position < end_position)
                at = offsets(sample, channel, position, channels, positions, CHANNELS_LAST, VECTOR)
                normalised, g = _recompute(
                    x_ptr + at, dy_ptr + at, inside, mean, rstd, gamma, beta, swish_scale, ACTIVATE
                )
                sums += g
                moments = tl.fma(g, normalised, moments)
            sums_ptr = partials_ptr + row * 2 * channels + channel
            tl.store(sums_ptr, tl.sum(sums, 1)[:, None], exists)
            tl.store(sums_ptr + channels, tl.sum(moments, 1)[:, None], exists)

    if REDUCE:
        if SUM:
            tl.debug_barrier()
        for whole in range(first_channel // group_channels, end_channel // group_channels):
            average, moment = group_averages(
                partials_ptr, gamma_ptr, sample, whole, channels, positions, group_channels,
                split_positions, PARTIALS, MEMBERS,
            )  # fmt: skip
            tl.store(terms_ptr + 2 * (first_group + whole), average)
            tl.store(terms_ptr + 2 * (first_group + whole) + 1, moment)

    if WRITE:
        if REDUCE:
            tl.debug_barrier()
        for block in range(first_channel, end_channel, CHANNELS):
            channel = block + tl.arange(0, CHANNELS)[:, None]
            exists, group = channel < end_channel, first_group + channel // group_channels
            mean, rstd, gamma, beta = _coefficients(
                mean_ptr, rstd_ptr, gamma_ptr, beta_ptr, group, channel, exists
            )
            offset = tl.load(terms_ptr + 2 * group, exists, 0.0)
            slope = tl.load(terms_ptr + 2 * group + 1, exists, 0.0)
            for step in range(first_position, end_position, POSITIONS):
                position = step + tl.arange(0, POSITIONS)[None, :]
                inside = exists & (position < end_position)
                at = offsets(sample, channel, position, channels, positions, CHANNELS_LAST, VECTOR)
                normalised, g = _recompute(
                    x_ptr + at, dy_ptr + at, inside, mean, rstd, gamma, beta, swish_scale, ACTIVATE
                )
                # gamma · g is rounded like its average, so a group of one element gives exactly 0.
                tl.store(dx_ptr + at, rstd * tl.fma(normalised, -slope, gamma * g - offset), inside)


@kernel
def sum_parameters(
    first_program,
    partials_ptr, dgamma_ptr, dbeta_ptr, channels, rows,
    CHANNELS: tl.constexpr, PARTIALS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dbeta = Σ g and dgamma = Σ g · x̂, from the [rows, summand, channel] partial sums."""
    channel = program(first_program, INDEX) * CHANNELS + tl.arange(0, CHANNELS)
    exists, stride = channel < channels, 2 * channels.to(INDEX)
    if dbeta_ptr is not None:
        dbeta = sum_partials(partials_ptr, channel, exists, rows, stride, PARTIALS)
        tl.store(dbeta_ptr + channel, dbeta, exists)
    if dgamma_ptr is not None:
        dgamma = sum_partials(partials_ptr, channels + channel, exists, rows, stride, PARTIALS)
        tl.store(dgamma_ptr + channel, dgamma, exists)
