# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The Triton kernels of GroupNorm+Swish and of its gradients.

A tile is [CHANNELS, POSITIONS] of one sample in either layout; only its strides differ. x, y, dy
and dx are dense, gamma and beta are [channel], mean and rstd [sample, group], the partial sums
[sample, split of the positions, summand, channel], and the terms [sample, group, term].
"""

import triton
import triton.language as tl

from gradkernels._gpu import primitives
from gradkernels._gpu.language import (
    ceiling,
    compensated_add,
    device_function,
    kernel,
    multiple,
    program,
    sum_partials,
)
from gradkernels._ops.activations import Swish


@triton.jit
def share(
    first_program, channels, positions, share_channels, share_positions,
    CHANNELS_LAST: tl.constexpr, VECTOR: tl.constexpr, REVERSED: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """This program's sample, its row of partial sums, and its channels and positions as ranges.

    Programs are numbered in memory's order. REVERSED starts from the end, which is still in cache.
    """
    number = program(first_program, INDEX)
    if REVERSED:
        number += tl.num_programs(0) - 1 - tl.program_id(0) - tl.program_id(0)
    bundles, splits = ceiling(channels, share_channels), ceiling(positions, share_positions)
    sample = number // bundles // splits
    if CHANNELS_LAST:
        bundle, split = number % bundles, number // bundles % splits
        channels, share_channels = multiple(channels, VECTOR), multiple(share_channels, VECTOR)
    else:
        bundle, split = number // splits % bundles, number % splits
        positions, share_positions = multiple(positions, VECTOR), multiple(share_positions, VECTOR)
    first_channel, first_position = bundle * share_channels, split * share_positions
    end_channel = first_channel + tl.minimum(share_channels, channels - first_channel)
    end_position = first_position + tl.minimum(share_positions, positions - first_position)
    return sample, sample * splits + split, first_channel, end_channel, first_position, end_position


@triton.jit
def offsets(
    sample, channel, position, channels, positions,
    CHANNELS_LAST: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """The offsets of elements in a dense activation."""
    if CHANNELS_LAST:
        offset = (sample * positions + position) * multiple(channels, VECTOR) + channel
    else:
        offset = (sample * channels + channel) * multiple(positions, VECTOR) + position
    return offset


@triton.jit
def parameter(values_ptr, channel, wanted, default):
    """gamma or beta in float32, which is `default` where the call has none."""
    if values_ptr is None:
        values = tl.full(channel.shape, default, tl.float32)
    else:
        values = tl.load(values_ptr + channel, wanted, 0.0).to(tl.float32)
    return values


@triton.jit
def group_averages(
    partials_ptr, weights_ptr, sample, group, channels, positions, group_channels, share_positions,
    PARTIALS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The averages of the two summands over a sample's group, each times its channel's weight.

    The partial sums are added to a [PARTIALS, CHANNELS] tile of compensated sums, then in a tree.
    """
    SUM: tl.constexpr = partials_ptr.dtype.element_ty
    splits = ceiling(positions, share_positions)
    firsts, first_excess = tl.zeros((PARTIALS, CHANNELS), SUM), tl.zeros((PARTIALS, CHANNELS), SUM)
    seconds, second_excess = firsts, first_excess
    for done in range(0, group_channels, CHANNELS):
        member = done + tl.arange(0, CHANNELS)[None, :]
        channel, exists = group * group_channels + member, member < group_channels
        weight = parameter(weights_ptr, channel, exists, 1.0)
        for first_split in range(0, splits, PARTIALS):
            split = first_split + tl.arange(0, PARTIALS)[:, None]
            at = (sample * splits + split) * 2 * channels + channel
            wanted = exists & (split < splits)
            first = weight * tl.load(partials_ptr + at, wanted, 0.0)
            second = weight * tl.load(partials_ptr + (at + channels), wanted, 0.0)
            firsts, first_excess = compensated_add(firsts, first_excess, first)
            seconds, second_excess = compensated_add(seconds, second_excess, second)
    count = group_channels.to(SUM) * positions.to(SUM)
    return tl.sum(tl.sum(firsts, 1), 0) / count, tl.sum(tl.sum(seconds, 1), 0) / count


FORWARD_TERMS = 5
"""The floats kept for each group: its mean, what rounding added to that, and rstd. Without float64,
also the rough mean and the reciprocal of the rough spread."""

_swish = device_function(Swish.value)


@triton.jit
def _origin(first_ptr, own_terms_ptr, wanted, SUMS: tl.constexpr, ROUGH: tl.constexpr):
    """The pivot and the unit of a group's deviations. `first_ptr` has the group's first element."""
    if ROUGH or SUMS == tl.float64:  # noqa: SIM300 (Ascend's Triton needs the constant first.)
        pivot, unit = tl.load(first_ptr, wanted, 0.0).to(tl.float32).to(SUMS), 1.0
    else:
        pivot = tl.load(own_terms_ptr + 3, wanted, 0.0)
        unit = tl.load(own_terms_ptr + 4, wanted, 0.0)
    return pivot, unit


@kernel
def normalise(
    first_program,
    x_ptr, gamma_ptr, beta_ptr, y_ptr, mean_ptr, rstd_ptr, partials_ptr, terms_ptr,
    channels, positions, group_channels, split_positions, share_channels, share_positions,
    swish_scale, eps,
    SUM: tl.constexpr, REDUCE: tl.constexpr, WRITE: tl.constexpr, ACTIVATE: tl.constexpr,
    ROUGH: tl.constexpr, CHANNELS_LAST: tl.constexpr, VECTOR: tl.constexpr,
    CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
    PARTIALS: tl.constexpr, MEMBERS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y = z · sigmoid(swish_scale · z), where z = gamma · (x - mean) · rstd + beta.

    A launch runs one of three phases, or all three where each program holds whole groups.

    SUM adds up d and d² for each channel over the program's positions, with d = x - the group's
    first element. That is done in float64, so that neither a large mean nor constant data cancels.
    Position p goes to running sum p mod POSITIONS, and these meet in a tree. REDUCE turns a group's
    partial sums into its terms. WRITE computes y.

    A chip without float64 first runs SUM and REDUCE on d and |d|, for a ROUGH mean and spread. Then
    d = (x - rough mean) / rough spread, whose sums in float32 neither cancel nor overflow.
    """
    sample, row, first_channel, end_channel, first_position, end_position = share(
        first_program, channels, positions, share_channels, share_positions,
        CHANNELS_LAST, VECTOR, not SUM, INDEX,
    )  # fmt: skip
    first_group = sample * (channels // group_channels)
    SUMS: tl.constexpr = partials_ptr.dtype.element_ty

    if SUM:
        for block in range(first_channel, end_channel, CHANNELS):
            channel = block + tl.arange(0, CHANNELS)[:, None]
            exists = channel < end_channel
            group_start = channel - channel % group_channels
            at_pivot = offsets(sample, group_start, 0, channels, positions, CHANNELS_LAST, VECTOR)
            own_terms_ptr = terms_ptr + 5 * (first_group + channel // group_channels)
            pivot, unit = _origin(x_ptr + at_pivot, own_terms_ptr, exists, SUMS, ROUGH)
            sums = tl.zeros((CHANNELS, POSITIONS), SUMS)
            squares = tl.zeros((CHANNELS, POSITIONS), SUMS)
            for step in range(first_position, end_position, POSITIONS):
                position = step + tl.arange(0, POSITIONS)[None, :]
                inside = exists & (position < end_position)
                at = offsets(sample, channel, position, channels, positions, CHANNELS_LAST, VECTOR)
                x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
                deviation = tl.where(inside, (x.to(SUMS) - pivot) * unit, 0.0)
                sums += deviation
                if ROUGH:
                    squares += tl.abs(deviation)
                else:
                    squares = tl.fma(deviation, deviation, squares)
            sums_ptr = partials_ptr + row * 2 * channels + channel
            tl.store(sums_ptr, tl.sum(sums, 1)[:, None], exists)
            tl.store(sums_ptr + channels, tl.sum(squares, 1)[:, None], exists)

    if REDUCE:
        if SUM:
            tl.debug_barrier()
        for group in range(first_channel // group_channels, end_channel // group_channels):
            shift, square = group_averages(
                partials_ptr, None, sample, group, channels, positions, group_channels,
                split_positions, PARTIALS, MEMBERS,
            )  # fmt: skip
            at_first = offsets(
                sample, group * group_channels, 0, channels, positions, CHANNELS_LAST, VECTOR
            )
            number = first_group + group
            group_terms_ptr = terms_ptr + 5 * number
            origin, factor = _origin(x_ptr + at_first, group_terms_ptr, True, SUMS, ROUGH)
            group_mean = (origin + shift / factor).to(tl.float32)
            if ROUGH:
                tl.store(group_terms_ptr + 3, group_mean)
                tl.store(group_terms_ptr + 4, 1.0 / tl.maximum(square + tl.sqrt(eps), 1e-30))
            else:
                variance = square - shift * shift
                variance = tl.where(variance < 0.0, 0.0, variance)
                group_rstd = (factor / tl.sqrt(variance + eps * factor * factor)).to(tl.float32)
                rounding = (group_mean - origin) - shift / factor
                tl.store(mean_ptr + number, group_mean)
                tl.store(rstd_ptr + number, group_rstd)
                tl.store(group_terms_ptr, group_mean)
                tl.store(group_terms_ptr + 1, rounding.to(tl.float32))
                tl.store(group_terms_ptr + 2, group_rstd)

    if WRITE:
        if REDUCE:
            tl.debug_barrier()
        for block in range(first_channel, end_channel, CHANNELS):
            channel = block + tl.arange(0, CHANNELS)[:, None]
            exists = channel < end_channel
            own_terms_ptr = terms_ptr + 5 * (first_group + channel // group_channels)
            mean = tl.load(own_terms_ptr, exists, 0.0)
            excess = tl.load(own_terms_ptr + 1, exists, 0.0)
            rstd = tl.load(own_terms_ptr + 2, exists, 0.0)
            scale = parameter(gamma_ptr, channel, exists, 1.0) * rstd
            beta = tl.fma(excess, scale, parameter(beta_ptr, channel, exists, 0.0))
            for step in range(first_position, end_position, POSITIONS):
                position = step + tl.arange(0, POSITIONS)[None, :]
                inside = exists & (position < end_position)
                at = offsets(sample, channel, position, channels, positions, CHANNELS_LAST, VECTOR)
                z = tl.fma(tl.load(x_ptr + at, inside, 0.0).to(tl.float32) - mean, scale, beta)
                tl.store(y_ptr + at, _swish(primitives, z, swish_scale) if ACTIVATE else z, inside)


GRADIENT_TERMS = 2
"""The floats kept for each group: avg(gamma · g) and avg(gamma · g · x̂)."""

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
