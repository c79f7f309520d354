"""What the benchmark knows about any layer. Throughout, `last` means channels-last memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array, NumpyArray
from gradkernels._core.call import Call
from gradkernels._core.operator import describer

DIRECTIONS = "grad", "forward", "input-grad"
"""The passes to time. A convolution's "grad" is its filter's, and only it has an "input-grad"."""
GRAD, FORWARD, _ = DIRECTIONS

Arrays: TypeAlias = dict[str, Array]
Invocation: TypeAlias = partial[Any]
"""One of our public functions with all of its arguments."""


@dataclass(frozen=True)
class Layer(ABC):
    """An operator's sizes and attributes. The fields are what a user types after its name."""

    operator: ClassVar[str]
    """The kind's name on the command line."""
    ranks: ClassVar[range]
    """The numbers of axes that `x` may have."""
    directions: ClassVar[tuple[str, ...]] = GRAD, FORWARD

    x: Shape
    """The forward input, channels first."""

    @property
    def operands(self) -> dict[str, Shape]:
        """The shapes of the forward pass's arrays, channels first."""
        return {"x": self.x}

    @property
    def problem(self) -> Any:
        """The forward pass's problem, channels first. Raises if the library refuses the layer."""
        blanks = {name: np.broadcast_to(np.float32(0), s) for name, s in self.operands.items()}
        return described(self.ours(FORWARD, blanks, last=False)).problem

    @property
    def y(self) -> Shape:
        """The shape of the forward result."""
        return tuple(self.problem.results[0].shape)

    def arrays(self, fill: Callable[[Shape], NumpyArray]) -> Arrays:
        """The arrays that any direction reads, channels first, made by `fill` from their shapes."""
        return {name: fill(shape) for name, shape in (self.operands | {"dy": self.y}).items()}

    def differentiated(self, direction: str) -> tuple[str, ...]:
        """The operands whose gradients `direction` computes."""
        return tuple(self.operands)

    def takes_hifloat8(self, direction: str) -> bool:
        """Whether `x` and `dy` may be HiFloat8."""
        return False

    def variants(self) -> list["Layer"]:
        """Similar layers that need other kernels, which `gradkernels warmup` compiles too."""
        return []

    def data_format(self, last: bool) -> str:
        """The name of a layout at this layer's rank."""
        spatial = {4: "HW", 5: "DHW"}.get(len(self.x), "L")
        return f"N{spatial}C" if last else f"NC{spatial}"

    def per_axis(self, values: Shape) -> Shape:
        """`values` for each spatial axis, where one stands for all."""
        return values * (len(self.x) - 2) if len(values) == 1 else values

    def all_axes(self, values: tuple[Any, ...], other: Any, last: bool) -> tuple[Any, ...]:
        """Spatial `values`, and `other` for the batch and the channels, in the layout's order."""
        spatial = self.per_axis(values)
        return (other, *spatial, other) if last else (other, other, *spatial)

    @abstractmethod
    def ours(self, direction: str, arrays: Arrays, last: bool) -> Invocation:
        """Our call, on arrays whose axes are in the layout's order."""

    def in_torch(self) -> Callable[[Arrays], Array]:
        """The forward pass in PyTorch. Axes are channels-first, whatever the memory."""
        from gradkernels.torch._ops.spellings import equivalent

        return equivalent(self.problem)

    @abstractmethod
    def jax_forward(self, arrays: Arrays, last: bool) -> Array:
        """The forward pass in JAX, on arrays whose axes are in the layout's order."""


def described(invocation: Invocation) -> Call[Any]:
    """The validated problem and arrays of a call, which is not run."""
    return describer(invocation.func)(*invocation.args, **invocation.keywords)
