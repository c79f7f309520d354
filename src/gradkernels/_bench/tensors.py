"""The benchmark's NumPy data as torch tensors."""

import numpy as np
import torch

from gradkernels._bench.layers import Arrays
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.dtypes import DType


def tensor(array: NumpyArray) -> torch.Tensor:
    """A view of the same memory. torch does not know NumPy's bfloat16."""
    if array.dtype == DType.BFLOAT16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_torch_takes_them(arrays: Arrays, last: bool, dtype: DType) -> Arrays:
    """Tensors of `dtype` in the same layout, with their axes channels-first."""
    tensors = {name: a if torch.is_tensor(a) else tensor(a) for name, a in arrays.items()}
    return {
        name: (t.movedim(-1, 1) if last and t.ndim > 2 else t).to(dtype.torch)
        for name, t in tensors.items()
    }
