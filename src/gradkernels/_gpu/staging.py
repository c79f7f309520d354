# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The GPU's back end, which copies oddly strided arrays to and from dense ones around a plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import triton.language as tl

from gradkernels._core import layouts
from gradkernels._core.arrays import Form
from gradkernels._core.dtypes import DType
from gradkernels._core.plan import Implementations, Plan, Stage
from gradkernels._gpu.language import kernel, program
from gradkernels._gpu.launch import Extent, TritonLaunch
from gradkernels._gpu.program import TritonProgram, index_type
from gradkernels._gpu.tables import Table
from gradkernels._gpu.tiles import ceiling

_BLOCK = 1024
"""The elements that a program copies: eight in flight for each thread."""


@kernel
def copy_strided(
    first_program,
    strided_ptr, dense_ptr, axes_ptr, elements, rank,
    TO_DENSE: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Copy between a strided array and a dense one, or with no dense one write zeros.

    `axes_ptr` holds each axis's size and stride, from the dense array's innermost outwards.
    """
    index = program(first_program, INDEX) * BLOCK + tl.arange(0, BLOCK)
    inside = index < elements
    rest, offset = index, tl.zeros((BLOCK,), INDEX)
    for axis in range(rank):
        size = tl.load(axes_ptr + 2 * axis).to(INDEX)
        offset += rest % size * tl.load(axes_ptr + 2 * axis + 1).to(INDEX)
        rest //= size
    if dense_ptr is None:
        tl.store(strided_ptr + offset, 0.0, inside)
    elif TO_DENSE:
        tl.store(dense_ptr + index, tl.load(strided_ptr + offset, inside), inside)
    else:
        tl.store(strided_ptr + offset, tl.load(dense_ptr + index, inside), inside)


def _axes(form: Form, dense: Form) -> list[int]:
    """Sizes and strides for `copy_strided`. Each costs a division, so neighbours are merged."""
    axes = [1, 0]
    for _, size, stride in sorted(zip(dense.strides, form.shape, form.strides, strict=True)):
        step = stride // form.dtype.size
        if axes[-2] == 1:
            axes[-2:] = size, step
        elif step == axes[-2] * axes[-1]:
            axes[-2] *= size
        elif size > 1:
            axes += size, step
    return axes


def _copy(slot: int, form: Form, dense: Form, copy: Extent | None, to_dense: bool) -> TritonLaunch:
    axes, elements, (_, reach) = _axes(form, dense), math.prod(form.shape), layouts.span(form)
    arguments = {
        "strided_ptr": Extent(form.dtype, reach, slot),
        "dense_ptr": copy,
        "axes_ptr": Table(axes, DType.INT64),
        "elements": elements,
        "rank": len(axes) // 2,
        "TO_DENSE": to_dense,
        "BLOCK": _BLOCK,
        "INDEX": index_type(elements, reach // form.dtype.size),
    }
    return TritonLaunch(copy_strided, ceiling(elements, _BLOCK), arguments)


@dataclass(frozen=True)
class Triton:
    """The `BackEnd` of tensors on a GPU."""

    implementations: Implementations

    def staged(self, plan: Plan, stages: Sequence[Stage], plan_offset: int) -> Plan:
        assert isinstance(plan, TritonProgram)
        copies = {
            s.slot: Extent(s.form.dtype, layouts.span(s.dense)[1], None, s.offset) for s in stages
        }
        moved = plan.on_copies(copies, plan_offset)
        launches = list(moved.launches)
        for stage in stages:
            to_dense = not stage.is_result
            copy = _copy(stage.slot, stage.form, stage.dense, copies[stage.slot], to_dense)
            launches.insert(0 if to_dense else len(launches), copy)
        return replace(moved, launches=launches)

    def zeros(self, results: dict[int, Form], device: str | None) -> Plan:
        assert device is not None
        launches = [_copy(slot, form, form, None, False) for slot, form in results.items()]
        return TritonProgram("nothing to compute", device, launches)
