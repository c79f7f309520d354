"""The steps that every algorithm's plan ends with."""

import math

from gradkernels._core.dtypes import DType
from gradkernels._cpu.clear import clearing_step
from gradkernels._cpu.indexing import ceil_div, round_up
from gradkernels._cpu.partials import adding_step
from gradkernels._cpu.product import SHORT_SUM
from gradkernels._cpu.program import Memory, Prelude, Program, Step
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.designs import Design
from gradkernels._ops.convolution.cpu.filters import Filter, PackFilter
from gradkernels._ops.convolution.cpu.kernels import (
    BrickFilterGradient,
    BrickForward,
    FilterGradientKernel,
    ForwardKernel,
    Review,
)
from gradkernels._ops.convolution.cpu.tasks import Cut

_MIDDLE_SUM = 64
"""Sums from registers that are added up in float32 before they go to float64."""

_KEPT_SHARE = 0.04
"""The share of a forward's time from which packing the filter is worth the memory to keep it."""


def forward_program(
    design: Design, cut: Cut, memory: Memory, steps: list[Step], algorithm: BrickForward
) -> Program:
    """`steps`, which pack the filter, and then the loop over bricks."""
    kernel = ForwardKernel(algorithm, cut.bricks, cut.blocks, memory.optional_array("bias"))
    main = Step(kernel, cut.bricks.total * cut.blocks.total, cut.cycles)
    prelude = None
    for count, step in enumerate(steps, 1):
        if isinstance(step.kernel, PackFilter) and step.cycles > _KEPT_SHARE * cut.cycles:
            prelude = Prelude(count, "filter", design.geometry.filter.size)
    return Program("", memory, [*steps, main], prelude)


def bricks_per_carry(depth: int) -> int:
    """How many bricks of a filter gradient, each of `depth` terms, are added up in float32."""
    return max(_MIDDLE_SUM // ceil_div(depth, SHORT_SUM), 1)


def filter_gradient_program(
    design: Design,
    cut: Cut,
    memory: Memory,
    steps: list[Step],
    algorithm: BrickFilterGradient,
    sums: View,
    depth: int,
    review: Review | None,
) -> Program:
    """`steps`, a partial gradient for each split, and the sum of those in order.

    `algorithm` collects into `sums`, and adds `depth` terms to each of them for a brick.
    """
    geometry, (_, bricks, blocks, _, splits) = design.geometry, cut
    size, sum_count = geometry.filter.size, blocks.step.groups * sums.strides[0]
    split_stride, dw = round_up(size, 16), memory.array("dw")
    partial = memory.shared(splits * split_stride) if splits > 1 else dw
    kernel = FilterGradientKernel(
        algorithm,
        sums,
        sum_count,
        memory.scratch(sum_count, DType.FLOAT64),
        bricks,
        bricks_per_carry(depth),
        splits,
        blocks,
        Filter.of(geometry, partial),
        split_stride,
        review,
    )
    if geometry.taps * math.prod(geometry.channels) < size:  # Some taps meet only padding.
        steps.append(clearing_step(partial, (splits - 1) * split_stride + size))
    steps.append(Step(kernel, splits * blocks.total, cut.cycles))
    if splits > 1:
        steps.append(adding_step(splits, split_stride, size, (partial, dw)))
    return Program("", memory, steps)
