# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The Triton kernels of group, instance and batch norm, whose sums are for each channel.

A tile is [CHANNELS, POSITIONS] of one sample in either layout; only its strides differ. A batch
norm is the instance norm of one sample that has the whole batch's `positions`. The parameters are
[channel], the statistics [sample, group], and the terms [sample, group, term]. A row of partial
sums is a sample's split, which is a run of `split_positions` positions.
"""

import triton
import triton.language as tl

from gradkernels._gpu.language import (
    ceiling,
    compensated_add,
    kernel,
    multiple,
    program,
    sum_partials,
)
from gradkernels._gpu.primitives import primitives
from gradkernels._ops.normalisation.gpu.elements import (
    SUMMANDS,
    moments,
    offsets,
    parameter,
    parameters,
    recompute,
    rstd_of,
    spread_of,
)

TERMS = tl.constexpr(3)
"""The floats kept for each group. In the forward: its mean, what rounding added to that, and rstd.
In the gradient: avg(gamma · g) and avg(gamma · g · x̂)."""


@triton.jit
def share(
    first_program, channels, positions, share_channels, share_positions,
    LAYOUT: tl.constexpr, VECTOR: tl.constexpr, REVERSED: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """This program's sample, its row of partial sums, and its channels and positions as ranges.

    Programs are numbered in memory's order. REVERSED starts from the end, which is still in cache.
    """
    number = program(first_program, INDEX)
    if REVERSED:
        number += tl.num_programs(0) - 1 - tl.program_id(0) - tl.program_id(0)
    bundles, splits = ceiling(channels, share_channels), ceiling(positions, share_positions)
    sample = number // bundles // splits
    if LAYOUT == "last":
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
def _parts(sample, group, exists, done, channels, splits, group_channels, PARTS: tl.constexpr):
    """A step of some groups' parts, each a split of a channel: offset, split, channel and mask."""
    part = done + tl.arange(0, PARTS)[None, :].to(group.dtype)
    split, channel = part // group_channels, group * group_channels + part % group_channels
    at = (sample * splits + split) * SUMMANDS * channels + channel
    return at, split, channel, exists & (split < splits)


@triton.jit
def _group_deviations(
    partials_ptr, sample, group, exists, channels, positions, group_channels, split_positions,
    origin, unit, ROUGH: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """From the parts' moments, the groups' averages of d = (x - origin) · unit and of d².

    If ROUGH, the second is about that of |d|, which cannot overflow. Part i goes to compensated sum
    i mod PARTS, and these meet in a tree.
    """
    splits = ceiling(positions, split_positions).to(group.dtype)
    count = group_channels.to(tl.float32) * positions.to(tl.float32)
    shifts = tl.zeros((group.shape[0], PARTS), tl.float32)
    shift_excess, sizes, size_excess = shifts, shifts, shifts
    for done in range(0, splits * group_channels, PARTS):
        at, split, _, inside = _parts(
            sample, group, exists, done, channels, splits, group_channels, PARTS
        )
        pivot = tl.load(partials_ptr + at, inside, 0.0)
        shift = tl.load(partials_ptr + (at + channels), inside, 0.0)
        spread = tl.load(partials_ptr + (at + channels + channels), inside, 0.0) * unit
        shift = tl.where(inside, ((pivot - origin) + shift) * unit, 0.0)
        size = tl.abs(shift) + spread if ROUGH else tl.fma(shift, shift, spread * spread)
        weight = tl.minimum(split_positions, positions - split * split_positions) / count
        shifts, shift_excess = compensated_add(shifts, shift_excess, weight * shift)
        sizes, size_excess = compensated_add(sizes, size_excess, weight * size)
    return tl.sum(shifts, 1)[:, None], tl.sum(sizes, 1)[:, None]


@triton.jit
def _running(running_mean_ptr, running_variance_ptr, channel, exists, root_eps):
    """The mean and rstd from running statistics. A GPU's root takes a subnormal eps for zero."""
    variance = parameter(running_variance_ptr, channel, exists, 0.0)
    rstd = tl.rsqrt(variance + root_eps * root_eps)
    rstd = tl.where(variance == 0.0, rstd_of(variance, root_eps), rstd)
    return parameter(running_mean_ptr, channel, exists, 0.0), rstd


@kernel
def normalise(
    first_program,
    x_ptr, gamma_ptr, beta_ptr, slopes_ptr, running_mean_ptr, running_variance_ptr, residual_ptr,
    y_ptr, mean_ptr, rstd_ptr, variance_ptr, z_ptr, partials_ptr, terms_ptr,
    channels, positions, run, group_channels, split_positions, share_channels, share_positions,
    slope, root_eps,
    SUM: tl.constexpr, REDUCE: tl.constexpr, WRITE: tl.constexpr, ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr, VECTOR: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
    GROUPS: tl.constexpr, PARTS: tl.constexpr, STAGES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y = activation(z), where z = gamma · (x - mean) · rstd + beta + residual.

    A launch runs one of three phases, or all three where each program holds whole groups. With
    running statistics there is only the last.

    SUM takes each channel's `moments` over the program's positions. REDUCE joins a group's moments
    twice: for a rough mean and spread, and then in deviations from those, whose sums in float32
    neither cancel nor overflow. WRITE computes y.
    """
    sample, row, first_channel, end_channel, first_position, end_position = share(
        first_program, channels, positions, share_channels, share_positions,
        LAYOUT, VECTOR, not SUM, INDEX,
    )  # fmt: skip
    first_group = sample * (channels // group_channels)

    if SUM:
        for block in range(first_channel, end_channel, CHANNELS):
            channel = block + tl.arange(0, CHANNELS)[:, None]
            exists = channel < end_channel
            pivot, shift, spread = moments(
                x_ptr, sample, channel, exists, first_position, end_position,
                ceiling(end_position - first_position, POSITIONS), channels, run, root_eps,
                True, False, LAYOUT, VECTOR, POSITIONS, STAGES,
            )  # fmt: skip
            moments_ptr = partials_ptr + row * SUMMANDS * channels + channel
            tl.store(moments_ptr, pivot, exists)
            tl.store(moments_ptr + channels, shift, exists)
            tl.store(moments_ptr + channels + channels, spread, exists)

    if REDUCE:
        if SUM:
            tl.debug_barrier()
        end_group = end_channel // group_channels
        for done in range(first_channel // group_channels, end_group, GROUPS):
            group = done + tl.arange(0, GROUPS)[:, None].to(INDEX)
            is_own, number = group < end_group, first_group + group
            first_row = sample * ceiling(positions, split_positions)
            at_first = first_row * SUMMANDS * channels + group * group_channels
            origin = tl.load(partials_ptr + at_first, is_own, 0.0)
            distance, size = _group_deviations(
                partials_ptr, sample, group, is_own, channels, positions, group_channels,
                split_positions, origin, 1.0, True, PARTS,
            )  # fmt: skip
            origin, size = origin + distance, tl.maximum(size, 1e-37)
            distance, square = _group_deviations(
                partials_ptr, sample, group, is_own, channels, positions, group_channels,
                split_positions, origin, 1.0 / size, False, PARTS,
            )  # fmt: skip
            distance, group_spread = distance * size, spread_of(distance, square) * size
            group_mean, group_rstd = origin + distance, rstd_of(group_spread, root_eps)
            tl.store(mean_ptr + number, group_mean, is_own)
            tl.store(rstd_ptr + number, group_rstd, is_own)
            if variance_ptr is not None:
                tl.store(variance_ptr + number, group_spread * group_spread, is_own)
            tl.store(terms_ptr + number * TERMS, group_mean, is_own)
            tl.store(terms_ptr + number * TERMS + 1, (group_mean - origin) - distance, is_own)
            tl.store(terms_ptr + number * TERMS + 2, group_rstd, is_own)

    if WRITE:
        if REDUCE:
            tl.debug_barrier()
        for block in range(first_channel, end_channel, CHANNELS):
            channel = block + tl.arange(0, CHANNELS)[:, None]
            exists = channel < end_channel
            gamma, beta, slopes = parameters(
                gamma_ptr, beta_ptr, slopes_ptr, slope, channel, exists
            )
            if running_mean_ptr is None:
                own_terms_ptr = terms_ptr + (first_group + channel // group_channels) * TERMS
                mean = tl.load(own_terms_ptr, exists, 0.0)
                scale = gamma * tl.load(own_terms_ptr + 2, exists, 0.0)
                beta = tl.fma(tl.load(own_terms_ptr + 1, exists, 0.0), scale, beta)
            else:
                mean, rstd = _running(
                    running_mean_ptr, running_variance_ptr, channel, exists, root_eps
                )
                scale = gamma * rstd
            for step in tl.range(first_position, end_position, POSITIONS, num_stages=STAGES):
                position = step + tl.arange(0, POSITIONS)[None, :]
                inside = exists & (position < end_position)
                at = offsets(sample, channel, position, channels, run, LAYOUT, VECTOR)
                z = tl.fma(tl.load(x_ptr + at, inside, 0.0).to(tl.float32) - mean, scale, beta)
                if residual_ptr is not None:
                    z += tl.load(residual_ptr + at, inside, 0.0).to(tl.float32)
                if z_ptr is not None:
                    tl.store(z_ptr + at, z, inside)
                tl.store(y_ptr + at, ACTIVATION(primitives, z, slopes), inside)


@kernel
def differentiate(
    first_program,
    dy_ptr, mean_ptr, rstd_ptr, x_ptr, gamma_ptr, beta_ptr, slopes_ptr,
    running_mean_ptr, running_variance_ptr, z_ptr, dx_ptr, dresidual_ptr, partials_ptr, terms_ptr,
    channels, positions, run, group_channels, split_positions, share_channels, share_positions,
    slope, root_eps,
    SUM: tl.constexpr, REDUCE: tl.constexpr, WRITE: tl.constexpr, ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr, VECTOR: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
    GROUPS: tl.constexpr, PARTS: tl.constexpr, STAGES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """dx = rstd · (gamma · g - avg(gamma · g) - x̂ · avg(gamma · g · x̂)), and dresidual = g.

    `recompute` gives x̂ and g. A launch runs one of three phases, or all three where each program
    holds whole groups. With running statistics the averages drop out, so SUM writes dx by itself.

    SUM adds up g, g · x̂ and the summand of dslopes for each channel over the program's positions.
    Position p goes to running sum p mod POSITIONS, and these meet in a tree. REDUCE turns a group's
    partial sums into its terms: part i goes to compensated sum i mod PARTS. WRITE computes g again,
    which is cheaper than keeping it.
    """
    sample, row, first_channel, end_channel, first_position, end_position = share(
        first_program, channels, positions, share_channels, share_positions,
        LAYOUT, VECTOR, not SUM, INDEX,
    )  # fmt: skip
    first_group = sample * (channels // group_channels)

    if SUM:
        for block in range(first_channel, end_channel, CHANNELS):
            channel = block + tl.arange(0, CHANNELS)[:, None]
            exists, number = channel < end_channel, first_group + channel // group_channels
            gamma, beta, slopes = parameters(
                gamma_ptr, beta_ptr, slopes_ptr, slope, channel, exists
            )
            if running_mean_ptr is None:
                mean = parameter(mean_ptr, number, exists, 0.0)
                rstd, factor = parameter(rstd_ptr, number, exists, 0.0), 1.0
            else:  # Nothing bounds x̂ here, and it could overflow where z does not.
                mean, factor = _running(
                    running_mean_ptr, running_variance_ptr, channel, exists, root_eps
                )
                rstd, gamma = 1.0, gamma * factor
            dbeta = tl.zeros((CHANNELS, POSITIONS), tl.float32)
            dgamma, dslopes = dbeta, dbeta
            for step in tl.range(first_position, end_position, POSITIONS, num_stages=STAGES):
                position = step + tl.arange(0, POSITIONS)[None, :]
                inside = exists & (position < end_position)
                at = offsets(sample, channel, position, channels, run, LAYOUT, VECTOR)
                normalised, g, dslope = recompute(
                    x_ptr, dy_ptr, z_ptr, at, inside, mean, rstd, gamma, beta, slopes, ACTIVATION
                )
                dbeta += g
                dgamma = tl.fma(g, normalised, dgamma)
                if slopes_ptr is not None:
                    dslopes += dslope
                if running_mean_ptr is not None:
                    tl.store(dx_ptr + at, gamma * g, inside)
                    if dresidual_ptr is not None:
                        tl.store(dresidual_ptr + at, g, inside)
            sums_ptr = partials_ptr + row * SUMMANDS * channels + channel
            tl.store(sums_ptr, tl.sum(dbeta, 1)[:, None], exists)
            tl.store(sums_ptr + channels, tl.sum(dgamma, 1)[:, None] * factor, exists)
            if slopes_ptr is not None:
                tl.store(sums_ptr + channels + channels, tl.sum(dslopes, 1)[:, None], exists)

    if REDUCE:
        if SUM:
            tl.debug_barrier()
        end_group = end_channel // group_channels
        splits = ceiling(positions, split_positions).to(INDEX)
        count = group_channels.to(tl.float32) * positions.to(tl.float32)
        for groups_done in range(first_channel // group_channels, end_group, GROUPS):
            group = groups_done + tl.arange(0, GROUPS)[:, None].to(INDEX)
            is_own = group < end_group
            firsts = tl.zeros((GROUPS, PARTS), tl.float32)
            first_excess, seconds, second_excess = firsts, firsts, firsts
            for done in range(0, splits * group_channels, PARTS):
                part, _, member, wanted = _parts(
                    sample, group, is_own, done, channels, splits, group_channels, PARTS
                )
                weight = parameter(gamma_ptr, member, wanted, 1.0)
                first = weight * tl.load(partials_ptr + part, wanted, 0.0)
                second = weight * tl.load(partials_ptr + (part + channels), wanted, 0.0)
                firsts, first_excess = compensated_add(firsts, first_excess, first)
                seconds, second_excess = compensated_add(seconds, second_excess, second)
            group_terms_ptr = terms_ptr + (first_group + group) * TERMS
            tl.store(group_terms_ptr, tl.sum(firsts, 1)[:, None] / count, is_own)
            tl.store(group_terms_ptr + 1, tl.sum(seconds, 1)[:, None] / count, is_own)

    if WRITE:
        if REDUCE:
            tl.debug_barrier()
        for block in range(first_channel, end_channel, CHANNELS):
            channel = block + tl.arange(0, CHANNELS)[:, None]
            exists, number = channel < end_channel, first_group + channel // group_channels
            gamma, beta, slopes = parameters(
                gamma_ptr, beta_ptr, slopes_ptr, slope, channel, exists
            )
            mean = parameter(mean_ptr, number, exists, 0.0)
            rstd = parameter(rstd_ptr, number, exists, 0.0)
            offset = tl.load(terms_ptr + number * TERMS, exists, 0.0)
            along = tl.load(terms_ptr + number * TERMS + 1, exists, 0.0)
            for step in tl.range(first_position, end_position, POSITIONS, num_stages=STAGES):
                position = step + tl.arange(0, POSITIONS)[None, :]
                inside = exists & (position < end_position)
                at = offsets(sample, channel, position, channels, run, LAYOUT, VECTOR)
                normalised, g, _unused = recompute(
                    x_ptr, dy_ptr, z_ptr, at, inside, mean, rstd, gamma, beta, slopes, ACTIVATION
                )
                # gamma · g is rounded like its average, so a group of one element gives exactly 0.
                tl.store(dx_ptr + at, rstd * tl.fma(normalised, -along, gamma * g - offset), inside)
                if dresidual_ptr is not None:
                    tl.store(dresidual_ptr + at, g, inside)


@kernel
def sum_parameters(
    first_program,
    partials_ptr, dbeta_ptr, dgamma_ptr, dslopes_ptr, channels, rows,
    CHANNELS: tl.constexpr, PARTIALS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The parameters' gradients: each is the sum of its summand over the rows of partial sums."""
    channel = program(first_program, INDEX) * CHANNELS + tl.arange(0, CHANNELS)
    exists, stride = channel < channels, channels.to(INDEX) * SUMMANDS
    if dbeta_ptr is not None:
        dbeta = sum_partials(partials_ptr, channel, exists, rows, stride, PARTIALS)
        tl.store(dbeta_ptr + channel, dbeta, exists)
    if dgamma_ptr is not None:
        dgamma = sum_partials(partials_ptr, channel + channels, exists, rows, stride, PARTIALS)
        tl.store(dgamma_ptr + channel, dgamma, exists)
    if dslopes_ptr is not None:
        third = channel + channels + channels
        dslopes = sum_partials(partials_ptr, third, exists, rows, stride, PARTIALS)
        tl.store(dslopes_ptr + channel, dslopes, exists)


@kernel
def blend(
    first_program,
    found_ptr, running_ptr, channels, taken, kept,
    KEEPS: tl.constexpr, CHANNELS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """running = found · taken + running · kept in float32, or the first term unless it KEEPS."""
    channel = program(first_program, INDEX) * CHANNELS + tl.arange(0, CHANNELS)
    exists = channel < channels
    found = parameter(found_ptr, channel, exists, 0.0)
    if KEEPS:
        blended = tl.fma(found, taken, parameter(running_ptr, channel, exists, 0.0) * kept)
    else:
        blended = found * taken
    tl.store(running_ptr + channel, blended, exists)
