"""`explain`: what a call would do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradkernels._core.call import Call
from gradkernels._core.operator import operator_of


@dataclass(frozen=True)
class Explanation:
    """How a call would run. This is a diagnostic, which may change between releases."""

    implementation: str
    tiling: str
    workspace_bytes: int
    declined: dict[str, str]
    """Why each earlier implementation passed the call on."""
    copied: tuple[str, ...]
    """The arrays that go through the workspace because of how they are stored."""

    def __str__(self) -> str:
        lines = [
            f"implementation: {self.implementation}",
            f"tiling: {self.tiling}",
            f"workspace: {self.workspace_bytes} bytes",
            *(f"copied: {name}" for name in self.copied),
            *(f"declined: {name}: {reason}" for name, reason in self.declined.items()),
        ]
        return "\n".join(lines)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say how `function(*args, **kwargs)` would run, without compiling or computing anything.

    Returns the implementation, its tiling, the workspace in bytes, and why each earlier
    implementation declined.

    Raises:
        InvalidArgumentError: `function` is not one of the operators, or would refuse the call.

    Example:
        >>> import numpy as np, gradkernels as gk
        >>> dy = np.ones((1, 4, 2, 2, 2), np.float32)
        >>> gk.explain(gk.avg_pool3d_grad, dy, (1, 4, 4, 4, 4), 2).implementation
        'spread'
    """
    return operator_of(function).serve(_explained, args, kwargs)


def _explained(call: Call[Any]) -> Explanation:
    binding = call.within_limits().bind()
    call.addresses()
    return Explanation(
        binding.implementation,
        binding.plan.tiling,
        binding.workspace_bytes,
        dict(binding.declined),
        tuple(stage.name for stage in binding.stages),
    )
