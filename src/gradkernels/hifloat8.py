"""HiFloat8 (arXiv 2409.16626), the 8-bit float that `conv3d_backprop_filter` takes.

It has three mantissa bits near 1 and fewer further out, from 2**-22 to 32768, with one zero, one
NaN and two infinities. Every value is exact in bfloat16. Arrays of `en_dtypes.hifloat8` are
accepted wherever an `Array` is.
"""

import functools
import math
from typing import Any

import numpy as np

from gradkernels._core import arrays, workspace
from gradkernels._core.arguments import flag
from gradkernels._core.dtypes import FLOAT_TYPES, DType
from gradkernels._core.errors import invalid
from gradkernels._core.hifloat8 import INFINITY_CODE, NAN_CODE, SIGN_BIT, VALUES, Array
from gradkernels._core.optional import is_tensor, loaded_torch

__all__ = ["Array", "decode", "encode", "from_bits", "to_bits"]

_PAST_LARGEST = 49152.0
"""The value that infinity's code would have as a number, which sets where rounding overflows."""

_WORKING_BYTES = 8
"""Roughly the bytes that a conversion holds for each element, intermediate arrays included."""


def encode(values: Any, *, saturate: bool = False) -> Array:
    """Round to HiFloat8: to nearest, with ties away from zero.

    Magnitudes below 2**-23 become zero, and those of 40960 or more become infinite.

    Args:
        values: Real numbers: a NumPy array, a torch tensor, a nested list or one number.
        saturate: Turn finite values that overflow into ±32768. NaN and infinity are kept, so that
            loss scaling still sees them.

    Returns:
        An array of the same shape and order in memory, on torch codes if `values` is a tensor.

    Raises:
        InvalidArgumentError: `values` does not hold real numbers or is too large for memory, or
            `saturate` is not a bool.

    Example:
        >>> from gradkernels import hifloat8
        >>> hifloat8.decode(hifloat8.encode([1.0625, -17.0, 1e6])).tolist()
        [1.125, -16.0, inf]
        >>> hifloat8.decode(hifloat8.encode([1e6], saturate=True)).tolist()
        [32768.0]
    """
    saturate = flag("saturate", saturate)
    return Array(_round(_floats(values), saturate))


def decode(array: Array | arrays.NumpyArray) -> arrays.Array:
    """An array's exact values in float32: a NumPy array or a torch tensor, as its codes are.

    Raises:
        InvalidArgumentError: `array` is not a HiFloat8 array, or is too large for memory.

    Example:
        >>> from gradkernels import hifloat8
        >>> hifloat8.decode(hifloat8.encode([0.3, 100.0]))
        array([ 0.3125, 96.    ], dtype=float32)
    """
    bits = to_bits(array)
    _check_convertible("array", bits)
    return _look_up(VALUES, bits)


def from_bits(bits: arrays.Array) -> Array:
    """Take a uint8 NumPy array or torch tensor as HiFloat8 codes. Nothing is copied.

    Raises:
        InvalidArgumentError: `bits` is not a uint8 array or tensor.

    Example:
        >>> import numpy as np
        >>> from gradkernels import hifloat8
        >>> hifloat8.decode(hifloat8.from_bits(np.array([0x08, 0x80, 0xEF], np.uint8))).tolist()
        [1.0, nan, -inf]
    """
    return Array(bits)


def to_bits(array: Array | arrays.NumpyArray) -> arrays.Array:
    """An array's uint8 codes, as a NumPy array or a torch tensor. Nothing is copied.

    Raises:
        InvalidArgumentError: `array` is not a HiFloat8 array.

    Example:
        >>> from gradkernels import hifloat8
        >>> hifloat8.to_bits(hifloat8.encode([0.0, 1.0, -1.0])).tolist()
        [0, 8, 136]
    """
    if isinstance(array, Array):
        return array._bits
    if _is_encoded(array):
        return array.view(np.uint8)
    given = str(getattr(array, "dtype", type(array).__name__))
    raise invalid("array", given, "be a hifloat8.Array (from_bits wraps uint8 codes)")


def _is_encoded(value: object) -> bool:
    in_numpy = isinstance(value, np.ndarray) and value.dtype.name == DType.HIFLOAT8.label
    return in_numpy or isinstance(value, Array)


def _check_convertible(name: str, array: arrays.Array) -> None:
    if is_tensor(array):
        if str(array.layout) != "torch.strided" or array.is_nested or array.is_quantized:
            raise invalid(name, array.layout, "be a strided tensor, not nested or quantized")
        if array.is_meta:
            raise invalid(name, array.device, "be on a device that holds values")
        if not array.is_cpu:
            return
    shape = tuple(array.shape)
    workspace.check_fits(f"converting {name} of shape {shape}", _WORKING_BYTES * math.prod(shape))


def _floats(values: Any) -> arrays.Array:
    """`values` in float32 or float64, with no rounding that could change a code."""
    if _is_encoded(values):
        return decode(values)
    if is_tensor(values):
        if values.is_complex():
            raise invalid("values", values.dtype, "hold real numbers")
        _check_convertible("values", values)
        wide = values.element_size() == 8
        return (values.double() if wide else values.float()).detach().resolve_neg()
    if hasattr(values, "mask"):
        raise invalid("values", type(values).__name__, "be an array without a mask")
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        raise invalid("values", values, "be an array of real numbers") from None
    if array.dtype.kind not in "biu" and array.dtype.name not in FLOAT_TYPES:
        advice = arrays.BFLOAT16_ADVICE if array.dtype.name == "void16" else ""
        raise invalid("values", str(array.dtype), "hold real numbers of at most 64 bits", advice)
    _check_convertible("values", array)
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN warns.
        return array.astype(np.float64 if array.itemsize == 8 else np.float32, copy=False)


def _look_up(table: arrays.NumpyArray, indices: arrays.Array) -> arrays.Array:
    """`table[indices]`, on the indices' device, and with their axes' order in memory."""
    if is_tensor(indices):
        torch = loaded_torch()
        entries = torch.from_numpy(table.copy()).to(indices.device, non_blocking=True)
        return torch.empty_like(indices, dtype=entries.dtype).copy_(entries[indices.int()])
    result = np.empty_like(indices, table.dtype, subok=False)
    result[...] = table[indices]
    return result


def _round(floats: arrays.Array, saturate: bool) -> arrays.Array:
    """Each float's code. Its top 16 bits decide: no tie has more than four mantissa bits."""
    size = floats.itemsize
    signed = getattr(loaded_torch() if is_tensor(floats) else np, f"int{8 * size}")
    top_bits = (floats.view(signed) >> (8 * size - 16)) & 0xFFFF
    table = _codes_by_top_bits(size, saturate)
    if is_tensor(floats):
        return _look_up(table, top_bits).masked_fill_(floats.isnan(), NAN_CODE)
    codes = _look_up(table, np.asarray(top_bits))
    codes[np.isnan(floats)] = NAN_CODE
    return codes


@functools.cache
def _codes_by_top_bits(size: int, saturate: bool) -> arrays.NumpyArray:
    """The code of each float of `size` bytes whose lower bits are zero, NaNs excepted."""
    ascending = np.argsort(VALUES[:SIGN_BIT]).astype(np.uint8)
    steps = np.minimum(VALUES[ascending], _PAST_LARGEST)
    ties = (steps[:-1] + steps[1:]) / 2
    magnitudes = (np.arange(1 << 15, dtype=f"u{size}") << (8 * size - 16)).view(f"f{size}")
    codes = ascending[np.searchsorted(ties, magnitudes, side="right")]
    if saturate:
        codes[(codes == INFINITY_CODE) & np.isfinite(magnitudes)] = ascending[-2]
    negatives = np.where(codes == 0, codes, codes | SIGN_BIT)
    return np.concatenate([codes, negatives])
