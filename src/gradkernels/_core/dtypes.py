"""Element types."""

from enum import Enum
from typing import Any, cast

import numpy as np

from gradkernels._core.optional import loaded_torch


class DType(Enum):
    """An element type: its name and its size in bytes."""

    FLOAT32 = "float32", 4
    FLOAT16 = "float16", 2
    BFLOAT16 = "bfloat16", 2
    HIFLOAT8 = "hifloat8", 1
    FLOAT64 = "float64", 8
    INT32 = "int32", 4
    INT64 = "int64", 8

    __hash__ = object.__hash__  # Enum's own is written in Python, and types are in every cache key.

    def __init__(self, label: str, size: int) -> None:
        self.label = label
        self.size = size

    def __repr__(self) -> str:
        return self.label

    __str__ = __repr__

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type that stores it."""
        if self is DType.BFLOAT16:
            import ml_dtypes  # Importing it can take a second, and tensors never need it.

            return cast("np.dtype[Any]", np.dtype(ml_dtypes.bfloat16))
        return np.dtype("uint8" if self is DType.HIFLOAT8 else self.label)

    @staticmethod
    def of_torch(dtype: Any) -> "DType":
        """The element type of one of torch's."""
        return DType[str(dtype).removeprefix("torch.").upper()]

    @property
    def torch(self) -> Any:
        """The torch type that stores it."""
        return getattr(loaded_torch(), "uint8" if self is DType.HIFLOAT8 else self.label)


KERNEL_TYPES = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)
"""The types that every kernel reads and writes."""

FLOAT_TYPES = {dtype.label: dtype for dtype in (*KERNEL_TYPES, DType.HIFLOAT8, DType.FLOAT64)}
