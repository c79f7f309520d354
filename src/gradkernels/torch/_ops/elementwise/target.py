"""The target of a node that stands for a chain of elementwise steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._core.recording import Recorder
from gradkernels._ops.elementwise import calls, problem
from gradkernels.torch import _route
from gradkernels.torch._graph.nodes import Kernel, dense_strides
from gradkernels.torch._ops.elementwise.expressions import Reduction

NAME = "elementwise"


class Output(NamedTuple):
    """One of a chain's values that the rest of the graph reads, perhaps reduced."""

    value: int
    dtype: torch.dtype
    order: Shape
    """Its own axes, from the outermost in memory to the innermost."""
    reduction: Reduction | None

    def laid_out(self, whole: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
        """Its shape and its strides, and then its strides along the chain's `whole` shape."""
        _, summed, keeps = self.reduction or (None, (), True)
        axes = [it for it in range(len(whole)) if keeps or it not in summed]
        shape = [1 if it in summed else whole[it] for it in axes]
        strides = dense_strides(shape, self.order)
        along = [0 if it in summed else strides[axes.index(it)] for it in range(len(whole))]
        return shape, strides, along


@dataclass(frozen=True)
class Chain(Kernel):
    """Steps on tensors that broadcast to one shape. Its arguments are those, and then numbers."""

    steps: tuple[problem.Step, ...]
    constants: tuple[str, ...]
    """The numbers that follow those among the arguments, in hexadecimal."""
    order: Shape
    """The order in which the axes lie in memory."""
    outputs: tuple[Output, ...]
    stock: Callable[..., Any] = field(compare=False, repr=False)
    """PyTorch's own steps. Equality leaves them out, since equal `steps` compute the same."""

    def __call__(self, *arguments: Any) -> Any:
        return self.stock(*arguments)

    def run(self, recorder: Recorder, *arguments: Any) -> Any:
        tensors, rank = [it for it in arguments if isinstance(it, Tensor)], len(self.order)
        whole, sources, spans = [1] * rank, [], []
        for tensor in tensors:
            _route.decline_for(_route.unreadable(tensor))
            along = [0] * rank
            for axis, size in enumerate(tensor.shape, rank - tensor.ndim):
                if size > 1:
                    whole[axis], along[axis] = size, tensor.stride(axis - rank)
            sources.append(problem.Source(DType.of_torch(tensor.dtype), self._ordered(along)))
            spans.append(tensor.as_strided([problem.span(tensor.shape, tensor.stride())], [1]))
        forms = [it.laid_out(whole) for it in self.outputs]
        stored = tuple(
            problem.Result(it.value, self._ordered(along), it.reduction and it.reduction.name)
            for it, (_, _, along) in zip(self.outputs, forms, strict=True)
        )
        numbers = *(float(it).hex() for it in arguments[len(tensors) :]), *self.constants
        chain = problem.Chain(self._ordered(whole), tuple(sources), numbers, self.steps, stored)
        made = recorder.run(calls.chain(chain, spans), False, *(it.dtype for it in self.outputs))
        results = zip(made if len(forms) > 1 else [made], forms, strict=True)
        return tuple(it.as_strided_(shape, strides) for it, (shape, strides, _) in results)

    def _ordered(self, values: Sequence[int]) -> Shape:
        return tuple([values[axis] for axis in self.order])
