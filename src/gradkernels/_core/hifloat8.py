"""The HiFloat8 format (arXiv 2409.16626): each code's value, and the array that holds codes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkernels._core.errors import invalid
from gradkernels._core.optional import is_tensor

NAN_CODE = 0x80
INFINITY_CODE = 0x6F
SIGN_BIT = 0x80

# Bits 6..0 of a normal number: a prefix, the exponent's sign, its magnitude less the leading one,
# and the mantissa.
_MANTISSA_BITS = {"11": 1, "10": 2, "01": 3, "001": 3}


def _magnitude(code: int) -> float:
    bits = f"{code:07b}"
    for prefix, mantissa_bits in _MANTISSA_BITS.items():
        if bits.startswith(prefix):
            negative = bits[len(prefix)] == "1"
            exponent = int("1" + bits[len(prefix) + 1 : -mantissa_bits], 2)
            fraction = int(bits[-mantissa_bits:], 2) / 2**mantissa_bits
            return math.ldexp(1 + fraction, -exponent if negative else exponent)
    if code >= 8:
        return code / 8
    return math.ldexp(1, code - 23) if code else 0.0


def _values() -> np.ndarray[Any, np.dtype[np.float32]]:
    magnitudes = np.array([_magnitude(code) for code in range(SIGN_BIT)], np.float32)
    magnitudes[INFINITY_CODE] = np.inf
    values = np.concatenate([magnitudes, -magnitudes])
    values[NAN_CODE] = np.nan
    values.flags.writeable = False
    return values


VALUES = _values()
"""The value of each of the 256 codes."""


@dataclass(frozen=True, eq=False, repr=False)
class Array:
    """HiFloat8 numbers, held as NumPy or torch uint8 codes. Made by `encode` or `from_bits`."""

    __module__ = "gradkernels.hifloat8"

    _bits: Any

    def __post_init__(self) -> None:
        if not (isinstance(self._bits, np.ndarray) or is_tensor(self._bits)):
            raise invalid("bits", type(self._bits).__name__, "be a NumPy array or a torch tensor")
        if str(self._bits.dtype).removeprefix("torch.") != "uint8":
            raise invalid("bits", str(self._bits.dtype), "be uint8")

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return tuple(self._bits.shape)

    def __repr__(self) -> str:
        return f"hifloat8.Array(shape={self.shape})"
