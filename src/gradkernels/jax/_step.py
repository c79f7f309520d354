"""One call of a declared operator on JAX's arrays: its results' types, its kernels, its formula.

JAX has no int64 by default, so indices travel as pairs of int32 along a further axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from gradkernels._core import signature
from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._core.call import Call
from gradkernels._core.dtypes import DType
from gradkernels._core.operator import OPERATORS, Operator
from gradkernels._core.problem import Port
from gradkernels._cpu import teams


def _blank(array: Any) -> NumpyArray:
    """Zeros of an array's shape and type that take no memory."""
    if array.dtype == np.int32:
        return np.broadcast_to(np.zeros((), np.int64), array.shape[:-1])
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def _viewed(buffer: Any) -> NumpyArray:
    """A NumPy view of one of XLA's buffers."""
    array = np.asarray(buffer)
    return array.view(np.int64)[..., 0] if array.dtype == np.int32 else array


@dataclass(frozen=True)
class Step:
    """An operator and its attributes. Its arrays are passed in the order of `names`."""

    function: Callable[..., Any]
    attributes: tuple[tuple[str, Any], ...]
    names: tuple[str, ...]

    def __repr__(self) -> str:
        return self.operator.name.strip("_")

    @property
    def operator(self) -> Operator:
        return OPERATORS[self.function]

    def named(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, arrays, strict=True))

    def call(self, arrays: Sequence[Any]) -> Call[Any]:
        """The checked call, on stand-ins for arrays of which only the types are known."""
        call = self.operator.describe(**dict(self.attributes), **self.named([*map(_blank, arrays)]))
        signature.check(call.problem, *call.forms())
        return call

    def result_types(self, arrays: Sequence[Any]) -> list[tuple[tuple[int, ...], Any]]:
        """The shape and type of each result that is not None."""
        call = self.call(arrays)
        return [
            ((*it.shape, 2), np.int32) if it.dtype is DType.INT64 else (it.shape, it.dtype.numpy)
            for it in filter(None, signature.result_forms(call.problem, call.forms()[0]))
        ]

    def with_nones(self, arrays: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """The results, with None in the place of each that this call does not give."""
        each = iter(results)
        return [port and next(each) for port in self.call(arrays).problem.results]

    def by_kernels(self, *arrays: Array) -> Sequence[Array]:
        """The results by the kernels, which fill the buffers that XLA calls back with."""
        types = [jax.ShapeDtypeStruct(*it) for it in self.result_types(arrays)]
        places, attributes = self.with_nones(arrays, range(len(types))), dict(self.attributes)

        def fill(_context: Any, results: Sequence[Any], *inputs: Any) -> None:
            out = [None if place is None else _viewed(results[place]) for place in places]
            given = self.named([*map(_viewed, inputs)]) | attributes
            with teams.on_own_pool():
                self.operator.describe(**given, out=out if len(out) > 1 else out[0]).run()

        results: Sequence[Array] = buffer_callback(fill, types)(*arrays)
        return results

    def by_formula(self, *arrays: Array) -> Sequence[Array]:
        """The results by JAX's own operations in float32, for derivatives that have no kernel."""

        def canonical(port: Port) -> Array:
            array = self.named(arrays).get(port.name)
            return None if array is None else array.astype(np.float32).transpose(port.order(False))

        problem = self.call(arrays).problem
        computed = self.operator.reference(problem, *map(canonical, problem.inputs))
        results = [
            it.transpose(np.argsort(port.order(False)))
            for port, it in zip(problem.results, computed, strict=True)
            if port
        ]
        types = self.result_types(arrays)
        return [it.astype(dtype) for it, (_, dtype) in zip(results, types, strict=True)]
