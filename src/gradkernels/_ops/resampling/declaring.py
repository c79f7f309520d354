"""The declaration that average pooling and resizing share: a linear operator and its transpose."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ParamSpec

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array
from gradkernels._core.caching import remembered
from gradkernels._core.call import Call
from gradkernels._core.derivative import Rule, Tape
from gradkernels._core.operator import declare
from gradkernels._core.plan import BackEnd, BackEnds, Implementations
from gradkernels._ops.resampling.formats import Dimensions, dimensions
from gradkernels._ops.resampling.problem import Axis, Names, Resampling
from gradkernels._ops.resampling.reference import resample

P = ParamSpec("P")

_resampling = remembered(Resampling)


@dataclass(eq=False)
class LinearPair:
    """Declares a linear operator and its gradient, each of which is the other's derivative."""

    implementations: tuple[str, ...]
    example: tuple[Shape, Shape]
    """The spatial sizes of the input and the result in the declarations' examples."""
    window: dict[str, Shape] = field(default_factory=dict)
    """The examples' pooling window. Without one, the forward takes the result's `size`."""
    names: Names = field(default_factory=Names)

    def forward(self, check: Callable[P, Call[Array]]) -> Callable[P, Array]:
        """The decorator that declares the operator."""
        x, size = self.names.x, {} if self.window else {"size": self.example[1]}
        rule = Rule([x], [], self._backwards)
        self._forward: Callable[..., Array] = self._declare(rule, [x], size)(check)
        return self._forward

    def gradient(self, check: Callable[P, Call[Array]]) -> Callable[P, Array]:
        """The decorator that declares its gradient."""
        arrays = [self.names.original, self.names.dy]
        rule = Rule([self.names.dy], [], self._forwards)
        self._gradient: Callable[..., Array] = self._declare(rule, arrays, {})(check)
        return self._gradient

    def problem(self, x: Dimensions, axes: Iterable[Axis], backward: bool = False) -> Resampling:
        """The problem of the operator on `x`, or of its gradient."""
        return _resampling(self.names, backward, x, tuple(axes))

    def _declare(
        self, rule: Rule, arrays: list[str], size: dict[str, Shape]
    ) -> Callable[[Callable[..., Call[Array]]], Callable[..., Array]]:
        def example(batch: int) -> dict[str, Any]:
            shapes = {name: (batch, 6, *it) for name, it in zip(arrays, self.example, strict=False)}
            data_format = "NCDHW" if len(self.example[0]) == 3 else "NCHW"
            return shapes | size | self.window | {"data_format": data_format}

        ends = BackEnds(self._on_cpu, self._on_gpu)
        return declare(reference=resample, back_ends=ends, example=example, derivative=[rule])

    def _backwards(self, tape: Tape, dy: Array) -> Any:
        x, _, dy_name, original, *_ = self.names
        arrays = {dy_name: tape.stored_like(x, dy), original: tape.shape(x)}
        return tape.apply(self._gradient, **arrays)

    def _forwards(self, tape: Tape, ddx: Array) -> Any:
        dy = dimensions(self.names.dy, tape.shape(self.names.dy), tape.attributes["data_format"])
        size = {} if self.window else {"size": dy.spatial}
        return tape.apply(self._forward, **{self.names.x: ddx}, **size)

    def _on_cpu(self) -> Implementations:
        from gradkernels._ops.resampling.cpu.plans import implementations

        return implementations(self.implementations)

    def _on_gpu(self) -> BackEnd:
        from gradkernels._ops.resampling.gpu.plans import back_end

        return back_end(self.implementations)
