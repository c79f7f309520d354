"""The questions that an operator asks of a device. Each answer is a reason against a call, or None.

A reason is the text that `report` shows. These rules on speed are static: they look at types, sizes
and the processor, never at a clock. A GPU mostly holds trials instead (`_trials`).
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Device:
    """A kind of device. This base has no kernels, and no rules on speed."""

    dispatch_key: str | None = None
    """The dispatch key under which `enable` always replaces ATen's kernels, if there is one."""
    is_gpu = False
    """Whether Triton's kernels serve it. No call is replayed there, and trials choose the route."""
    statistics_type: torch.dtype | None = None
    """The type in which ATen's layer norm keeps its statistics, if not in its parameters'."""
    group_norm_keeps_layout = True
    """Whether PyTorch's group norm gives a channels-last result for such an input."""
    autocast_widens: tuple[str, ...] = ()
    """The functions that PyTorch's autocast runs in float32 there."""
    fewest_channels = 8
    """The fewest channels that a compiled graph keeps channels-last. Fewer fill no vector."""

    def key_to_override(self) -> str | None:
        """The dispatch key under which `enable` would now replace ATen's kernels, if any."""
        return self.dispatch_key

    def has_inductor(self) -> bool:
        """Whether the compile back end hands graphs with tensors on this device to Inductor."""
        return False

    def obstacle(self, device: torch.device) -> str | None:
        """The reason against all kernels on one card."""
        return None

    def needs_trial(self, operator: str) -> bool:
        """Whether even a call by one of the library's functions counts as implicit there."""
        return False

    def refusal(self, operator: str, is_implicit: bool) -> str | None:
        """The reason against any call of one of the library's operators.

        A call `is_implicit` if the program did not ask for it by one of the library's functions.
        """
        return "no kernel for the device"

    def few_flops(self, input: Tensor, flops: int) -> str | None:
        """The reason against fusing a convolution of so many operations in eager mode."""
        return None

    def slower_type(self, input: Tensor) -> str | None:
        """The reason against any convolution in the input's type."""
        return None

    def slower_by_model(
        self, problem: Any, input: Tensor, is_last: bool, has_library: Callable[[], bool]
    ) -> str | None:
        """The reason against a convolution, by the planner's cost model.

        `has_library` tells whether PyTorch would run the chip maker's kernels, and not its own.
        """
        return None

    def slower_product(self, input: Tensor, sizes: Sequence[int], is_weight: bool) -> str | None:
        """The reason against a matrix product, given its rows, its depth and its columns.

        The right matrix `is_weight` if it is dense along the depth, as a linear layer has it.
        """
        return None

    def slower_chain(self, elements: int, steps: int, varies: bool) -> str | None:
        """The reason against one kernel for elementwise steps, whose shape perhaps `varies`."""
        return None

    def few_elements(self, family: str, input: Tensor) -> str | None:
        """The reason against fusing a norm of this input in eager mode."""
        return None

    def few_rows(self, input: Tensor, elements: int, longest: int) -> str | None:
        """The reason against a pooling or resizing, given also its result's longest axis."""
        return None

    def lone_image(self, input: Tensor, size: Sequence[int]) -> str | None:
        """The reason against a linear or nearest resizing to `size`, whose shape may not recur."""
        return None

    def slower_scatter(self, problem: Any, input: Tensor, is_last: bool) -> str | None:
        """The reason against a max pooling's gradient."""
        return None


class Meta(Device):
    """Tensors without values. The library's functions infer their results' shapes."""

    def refusal(self, operator: str, is_implicit: bool) -> str | None:
        return super().refusal(operator, is_implicit) if is_implicit else None
