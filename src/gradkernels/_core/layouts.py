"""What an array's strides say about its layout in memory."""

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Form
from gradkernels._core.dtypes import DType


def dense_form(shape: Shape, order: Shape, dtype: DType, device: str | None) -> Form:
    """The form of a gapless array whose axes lie in `order`, the outermost first."""
    strides = [0] * len(shape)
    step = dtype.size
    for axis in reversed(order):
        strides[axis] = step
        step = step * max(shape[axis], 1)
    return Form(shape, tuple(strides), dtype, device)


def is_dense(form: Form, order: Shape) -> bool:
    """Whether a kernel can use the array in place as a gapless one with axes in `order`."""
    (shape, strides, _, _, aligned, swapped), step = form, form.dtype.size
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != step:
            return False
        step = step * max(shape[axis], 1)
    return aligned and not swapped


def follows(form: Form, order: Shape) -> bool:
    """Whether the axes lie in `order`, with or without gaps. Broadcast axes have no say."""
    steps = [abs(form.strides[axis]) for axis in order if form.shape[axis] > 1]
    steps = [step for step in steps if step != 0]
    return steps == sorted(steps, reverse=True)


def span(form: Form) -> tuple[int, int]:
    """The range of bytes that a non-empty array touches, relative to its address."""
    reaches = [(size - 1) * stride for size, stride in zip(form.shape, form.strides, strict=True)]
    return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + form.dtype.size


def may_overlap_itself(form: Form) -> bool:
    """Whether two elements may share memory. That is never so in a slice of a dense array."""
    covered = form.dtype.size
    for step, size in sorted(zip(map(abs, form.strides), form.shape, strict=True)):
        if size > 1 and step < covered:
            return 0 not in form.shape
        covered += (size - 1) * step
    return False
