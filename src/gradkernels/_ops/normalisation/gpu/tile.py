# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The device functions that the forward and the gradient share.

A tile is [CHANNELS, POSITIONS] of one sample in either layout; only its strides differ.
"""

import triton
import triton.language as tl

from gradkernels._gpu.language import ceiling, compensated_add, multiple, program


@triton.jit
def share(
    first_program, channels, positions, share_channels, share_positions,
    CHANNELS_LAST: tl.constexpr, VECTOR: tl.constexpr, REVERSED: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """This program's sample, its row of partial sums, and its channels and positions as ranges.

    Programs follow memory. REVERSED starts from the end, which the last pass left in the L2 cache.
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
    """Of the elements of a dense activation."""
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
    """Of the two summands over a sample's group, each times its channel's weight.

    The partial sums are [sample, split of the positions, summand, channel]. They are added in their
    own type, to a [PARTIALS, CHANNELS] tile of compensated sums that then meet in a tree.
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
