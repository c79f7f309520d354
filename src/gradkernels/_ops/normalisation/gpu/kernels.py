# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The kernel of GroupNorm+Swish."""

import triton
import triton.language as tl

from gradkernels._gpu import primitives
from gradkernels._gpu.language import device_function, kernel
from gradkernels._ops.activations import Swish
from gradkernels._ops.normalisation.gpu.tile import group_averages, offsets, parameter, share

TERMS = 5
"""For each group: its mean in float32, what rounding added to that, and rstd. Without float64, also
the rough mean and the reciprocal of the rough spread."""

_swish = device_function(Swish.value)


@triton.jit
def _origin(first_ptr, own_terms_ptr, wanted, SUMS: tl.constexpr, ROUGH: tl.constexpr):
    """The pivot and the unit of a group's deviations. `first_ptr` has the group's first element."""
    if ROUGH or SUMS == tl.float64:  # noqa: SIM300 (Ascend's Triton needs the constant first.)
        pivot, unit = tl.load(first_ptr, wanted, 0.0).to(tl.float32).to(SUMS), 1.0
    else:
        pivot, unit = (
            tl.load(own_terms_ptr + 3, wanted, 0.0),
            tl.load(own_terms_ptr + 4, wanted, 0.0),
        )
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
            leader = channel - channel % group_channels
            at_pivot = offsets(sample, leader, 0, channels, positions, CHANNELS_LAST, VECTOR)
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
