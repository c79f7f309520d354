"""Converting between stored types and those that kernels compute in, rounding to nearest even."""

import math
from typing import Any, cast

from gradkernels._core import hifloat8
from gradkernels._core.dtypes import DType
from gradkernels._cpu.jit import module
from gradkernels._cpu.jit.control import Var, when
from gradkernels._cpu.jit.values import (
    Type,
    Value,
    constant,
    convert,
    emit,
    intrinsic,
    select,
    shuffle,
    splat,
)

STORED_AS = {
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
    DType.FLOAT16: "i16",
    DType.BFLOAT16: "i16",
    DType.HIFLOAT8: "i8",
    DType.INT32: "i32",
    DType.INT64: "i64",
}

_FLOAT32_INFINITY = 0x7F800000
_SUBNORMAL = 0x20
"""The bit that selects subnormal numbers in AVX-512's test of a number's class."""
_EXPONENT_SHIFT = (127 - 15) << 23
"""The difference of the float32 and float16 exponent biases, in place."""


def widen(stored: Value, dtype: DType) -> Value:
    """A stored value ready for arithmetic: narrow floats as float32, a scalar int32 as int64."""
    if dtype is DType.BFLOAT16:
        return (_unsigned(stored) << 16).reinterpret("float")
    if dtype is DType.FLOAT16:
        return _from_float16(stored)
    if dtype is DType.HIFLOAT8:
        return _from_hifloat8(stored)
    wide: Value = convert(stored, "i64") if dtype is DType.INT32 and not stored.lanes else stored
    return wide


def narrow(value: Value, dtype: DType) -> Value:
    """The bits that memory of type `dtype` holds for `value`."""
    if dtype is DType.BFLOAT16:
        value = _to_bfloat16(convert(value, "float"))
    elif dtype is DType.FLOAT16:
        value = _to_float16(convert(value, "float"))
    stored: Value = convert(value, STORED_AS[dtype])
    return stored


def _unsigned(stored: Value) -> Value:
    bits: Value = convert(stored, "i32", signed=False)
    return bits


def _round_off(bits: Value, dropped: int) -> Value:
    return (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped


def _to_bfloat16(value: Value) -> Value:
    def rounded() -> Value:
        bits = select(value == value, value, math.nan).reinterpret("i32")  # A NaN could round up.
        return cast("Value", convert(_round_off(bits, 16), "i16"))

    if "avx512bf16" not in module.current().target.features or value.lanes < 16:
        return rounded()
    # The instruction for this takes subnormal numbers for zero.
    subnormal: Any = False
    for first in range(0, value.lanes, 16):
        part, kinds = shuffle(value, None, range(first, first + 16)), constant(_SUBNORMAL, "i32")
        subnormal |= intrinsic("x86.avx512.fpclass.ps.512", Type("i1", 16), part, kinds)
    if value.lanes == 32:
        low, high = (shuffle(value, None, range(first, first + 16)) for first in (0, 16))
        nearest = intrinsic("x86.avx512bf16.cvtne2ps2bf16.512", Type("bfloat", 32), high, low)
    else:
        nearest = convert(value, "bfloat")
    result: Var[Value] = Var(nearest.reinterpret("i16"))
    with when(subnormal.reinterpret("i16", 0) != 0):
        result.value = rounded()
    return result.value


def _from_float16(stored: Value) -> Value:
    if module.current().target.converts_float16:
        value: Value = convert(stored.reinterpret("half"), "float")
        return value
    bits = _unsigned(stored)
    magnitude = bits & 0x7FFF
    subnormal = (convert(magnitude, "float") * 2.0**-24).reinterpret("i32")
    normal = (magnitude << 13) + _EXPONENT_SHIFT
    wide = select(magnitude < 0x400, subnormal, normal)
    wide = select(magnitude < 0x7C00, wide, normal | _FLOAT32_INFINITY)
    signed: Value = wide | ((bits & 0x8000) << 16)
    return signed.reinterpret("float")


def _to_float16(value: Value) -> Value:
    if module.current().target.converts_float16:
        half: Value = convert(value, "half")
        return half.reinterpret("i16")
    bits = value.reinterpret("i32")
    magnitude = bits & 0x7FFFFFFF
    size = magnitude.reinterpret("float")
    # Next to 0.5, float32 has the spacing of float16's subnormals, so the addition rounds.
    subnormal = (size + 0.5).reinterpret("i32") & 0x7FF
    rounded = select(size < 2.0**-14, subnormal, _round_off(magnitude - _EXPONENT_SHIFT, 13))
    rounded = select(size < 2.0**16, rounded, 0x7C00)
    return select(value == value, rounded, 0x7E00) | ((bits >> 16) & 0x8000)


def _from_hifloat8(codes: Value) -> Value:
    if "avx512vbmi" in module.current().target.features and codes.lanes == 16:
        return _permute_hifloat8(_unsigned(codes))
    table = constant(hifloat8.VALUES.tolist(), "float")
    module.current().globals["hifloat8"] = f"@hifloat8 = private constant {table}"
    pointers, result = Type("ptr", codes.lanes), Type("float", codes.lanes)
    entries = emit(pointers, f"getelementptr float, ptr @hifloat8, {_unsigned(codes)}")
    if not codes.lanes:
        return emit(result, f"load float, {entries}")
    name = f"masked.gather.{result.suffix}.v{codes.lanes}p0"
    everywhere = splat(True, codes.lanes)
    return intrinsic(name, result, entries, constant(4, "i32"), everywhere, Value("poison", result))


def _permute_hifloat8(codes: Value) -> Value:
    """Decode HiFloat8: each of a float32's two top bytes comes from a table in two registers."""
    magnitudes = hifloat8.VALUES[: hifloat8.SIGN_BIT].view("u4")
    bits = (codes & hifloat8.SIGN_BIT) << 24
    for shift in (16, 24):
        low, high = (
            constant(half.tolist(), "i8") for half in (magnitudes >> shift & 255).reshape(2, 64)
        )
        picks = (codes << shift).reinterpret("i8", 64)
        picked = intrinsic("x86.avx512.vpermi2var.qi.512", picks.type, low, picks, high)
        bits |= picked.reinterpret("i32", 16)
    return select(codes != hifloat8.NAN_CODE, bits.reinterpret("float"), math.nan)
