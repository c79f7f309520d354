"""What the overrides share."""

from collections.abc import Callable, Sequence
from typing import Any

from gradkernels._core.errors import DeclinedError

Sizes = Sequence[int]

Override = Callable[..., Any]
"""It takes a recorder, then ATen's arguments. The first of those has a kernel type."""


def decline_for(reason: str | None) -> None:
    """Leave the call to PyTorch, if there is a reason to."""
    if reason:
        raise DeclinedError(reason)
