# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The conventions of this library's Triton kernels, and the device functions that they share.

A kernel's parameters are pointers (`*_ptr`), numbers, and compile-time constants (`UPPER_CASE`).
Triton would compile anew whenever a number became 1 or a multiple of 16. `kernel` turns that off,
and what a wide access needs to know of a size is stated with `multiple` instead. The exceptions are
trip counts (`*_loops`), whose loop disappears when they are 1.

Offsets take their type from the program's number, which `program` gives as int32 or int64. So a
product of sizes starts with an index, never with two parameters.
"""

import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for an entry point."""
    names = inspect.signature(function).parameters
    numbers = [name for name in names if not (name.isupper() or name.endswith(("_ptr", "_loops")))]
    counts = [name for name in names if name.endswith("_loops")]
    return triton.jit(function, do_not_specialize=numbers, do_not_specialize_on_alignment=counts)


@functools.cache
def device_function(function: Callable[..., Any]) -> Any:
    """`triton.jit` for an activation's formula, whose module does not import Triton."""
    jitted = triton.jit(types.FunctionType(function.__code__, function.__globals__ | {"tl": tl}))
    if triton.__version__.startswith("3.2."):  # Ascend's. It leaves `m` wrapped in a `constexpr`.
        jitted.src = re.sub(r"\bm\.", "m.value.", jitted.src)
        # It also tells functions among a kernel's constants apart by their bare names.
        jitted.fn.__name__ = function.__qualname__.replace(".", "_")
    return jitted


@triton.jit
def program(first_program, INDEX: tl.constexpr):
    """This program's number. Grids have one axis, since CUDA limits the others to 65,535.

    Where a chip limits that axis too, each of several launches starts at its `first_program`.
    """
    number = tl.program_id(0).to(INDEX)
    if first_program is not None:
        number += first_program
    return number


@triton.jit
def multiple(size, FACTOR: tl.constexpr):
    """`size`, which FACTOR divides, in a form that shows the compiler so."""
    return size // FACTOR * FACTOR


@triton.jit
def ceiling(size, step):
    """How many steps cover `size`, which is positive. Unlike `tl.cdiv` it cannot overflow."""
    return (size - 1) // step + 1


@triton.jit
def _split_tf32(value):
    """The 11 leading bits that TF32 holds, and the exact remainder."""
    high = (value.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return high, value - high


@triton.jit
def dot(a, b, total, TF32: tl.constexpr):
    """total + a @ b on the matrix units. TF32 counts the products that stand for a float32 one.

    With none, the units take float32 itself. NVIDIA's do not, and three are good to 2^-20. Triton's
    "tf32x3" does the same, with a second accumulator and a select for each sum to keep an infinity
    from turning into NaN. This one lacks that guard. One product is good to 2^-9: the units
    truncate its operands, which could not go straight there from memory if they were rounded.
    """
    if a.dtype != tl.float32:
        total = tl.dot(a, b, total)
    elif TF32 == 3:
        a_high, a_low = _split_tf32(a)
        b_high, b_low = _split_tf32(b)
        total = tl.dot(a_low, b_high, total, input_precision="tf32")
        total = tl.dot(a_high, b_low, total, input_precision="tf32")
        total = tl.dot(a_high, b_high, total, input_precision="tf32")
    elif TF32 == 1:
        total = tl.dot(a, b, total, input_precision="tf32")
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def compensated_add(total, excess, term):
    """A step of Kahan's sum, whose error does not grow with its length. `excess` starts at zero.

    A sum that has become infinite has no excess, and so stays infinite.
    """
    term -= excess
    rounded = total + term
    excess = (rounded - total) - term
    return rounded, tl.where(excess - excess == 0.0, excess, 0.0)


@triton.jit
def sum_partials(partials_ptr, first, wanted, count, stride, PARTIALS: tl.constexpr):
    """Σ partials[first + i · stride] over i < count, for a vector of offsets `first`.

    Partial i goes to compensated sum i mod PARTIALS, and these meet in a tree.
    """
    totals = tl.zeros((PARTIALS, first.shape[0]), tl.float32)
    excess = tl.zeros((PARTIALS, first.shape[0]), tl.float32)
    for done in range(0, count, PARTIALS):
        index = done + tl.arange(0, PARTIALS)[:, None].to(first.dtype)
        inside = (index < count) & wanted[None, :]
        partials = tl.load(partials_ptr + (first[None, :] + index * stride), inside, 0.0)
        totals, excess = compensated_add(totals, excess, partials)
    return tl.sum(totals, 0)
