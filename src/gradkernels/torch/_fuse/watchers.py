"""Whether anything watches a call closely enough to notice that a kernel took its layers' place.

Hooks, patched functions, tensor subclasses and modes expect to see each layer. So does activation
checkpointing, which needs its second run to save what its first did, whatever has changed between.
"""

from typing import Any

import torch
from torch import Tensor

from gradkernels.torch import _internals
from gradkernels.torch._internals import is_pytorchs, qualified
from gradkernels.torch._ops.spellings import Originals

_TRACERS = "torch.FakeTensor", "torch.FunctionalTensor"

METHODS = "forward", "_call_impl", "_compiled_call_impl"
"""The methods that a layer's call goes through. An attribute of its own would hide them."""


def is_untouched(module: Any) -> bool:
    """Whether calling the module runs the methods of its class, and nothing else."""
    if any(name in module.__dict__ for name in METHODS) or _internals.has_call_hooks(module):
        return False
    calls = type(module).__call__, type(module)._call_impl
    return _internals.is_tracing() or all(map(is_pytorchs, calls))


def _is_plain(tensor: object) -> bool:
    """Whether it is a tensor that gives operators no meaning of its own."""
    kind: Any = type(tensor)
    if kind is Tensor or kind is torch.nn.Parameter or qualified(kind) in _TRACERS:
        return True
    if not isinstance(tensor, Tensor) or _internals.has_own_dispatch(tensor):
        return False
    handler = getattr(kind.__torch_function__, "__func__", None)
    # MONAI's only passes the input's metadata on.
    return handler is Tensor.__torch_function__.__func__ or qualified(kind) == "monai.MetaTensor"  # type: ignore[attr-defined]


def would_notice(skipped: Originals, module: Any, *tensors: object) -> bool:
    """Whether anything would miss the `skipped` functions in a call on these tensors, or Nones."""
    if any(name in module.__dict__ for name in skipped.methods):
        return True
    if not all(it is None or _is_plain(it) for it in tensors) or not skipped.are_in_place():
        return True
    if any(not qualified(type(mode)).startswith("torch.") for mode in _internals.modes()):
        return True
    return _internals.in_jit_trace() or _internals.in_checkpoint()
