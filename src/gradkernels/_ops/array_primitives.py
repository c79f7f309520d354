"""The activations' primitives on whole arrays, be they NumPy's, PyTorch's or JAX's.

The reference formulas use them, and second derivatives are taken from those formulas.
"""

import math
import sys
from typing import Any

import numpy as np

from gradkernels._core.arrays import Array
from gradkernels._core.optional import is_tensor, loaded_torch


def _library(array: Array) -> Any:
    return loaded_torch() if is_tensor(array) else array.__array_namespace__()


class _OnArrays:
    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return _library(condition).where(condition, if_true, if_false)

    def fma(self, a: Array, b: Array, c: Array) -> Array:
        return a * b + c

    def relu(self, z: Array) -> Array:
        return self.where(z <= 0.0, 0.0, z)

    def sigmoid(self, z: Array, scale: Array) -> Array:
        if isinstance(z, (np.ndarray, np.generic)):  # In this form nothing overflows.
            return np.exp(-np.logaddexp(0, -scale * z))
        return (scale * z).sigmoid() if is_tensor(z) else sys.modules["jax"].nn.sigmoid(scale * z)

    def normal_distribution(self, z: Array) -> Array:
        t = -z * math.sqrt(0.5)
        if isinstance(z, np.ndarray):
            return np.vectorize(math.erfc)(t) / 2
        return (t.erfc() if is_tensor(z) else sys.modules["jax"].lax.erfc(t)) / 2

    def normal_density(self, z: Array) -> Array:
        return _library(z).exp(-z * z / 2) / math.sqrt(2 * math.pi)


ON_ARRAYS = _OnArrays()
