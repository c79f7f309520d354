"""Putting a Python function before ATen's operators, through private parts of the dispatcher."""

import atexit
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gradkernels.torch._internals import arguments_of, in_function_transform, is_eager, untraced

_C: Any = torch._C

_WITHOUT_VALUES = re.compile(r"::(set_|resize_|as_strided|is_)|view|alias|unfold$|_local_scalar")
_SPARE_KEY = "TESTING_ONLY_GenericMode"


def computing_operators() -> Iterator[str]:
    """ATen's overloads that have a CPU kernel, but for factories and those that touch no values."""
    for name in (
        "aten::copy_",
        "aten::clone",
        *_C._dispatch_get_registrations_for_dispatch_key("CPU"),
    ):
        is_factory = _C._dispatch_has_kernel_for_dispatch_key(name, "BackendSelect")
        if name.startswith("aten::") and not (is_factory or _WITHOUT_VALUES.search(name)):
            yield name.removeprefix("aten::")


def _with_tensors(operator: Any, arguments: Sequence[Any]) -> Iterator[Any]:
    """A tensor that only wraps a number reaches Python as that number. Cast it as ATen would."""
    for (is_tensor, _), given in zip(arguments_of(operator).values(), arguments, strict=False):
        if is_tensor and isinstance(given, (int, float, complex)):
            other = next((it for it in arguments if isinstance(it, Tensor)), given)
            yield torch.from_numpy(np.array(given)).to(torch.result_type(other, given))
        else:
            yield given


def watch(names: Iterable[str], watcher: Callable[[str, Callable[[], Any]], Any]) -> object:
    """From now on, this thread's eager CPU calls of these ATen overloads go through `watcher`.

    It gets the name and a function that makes the call, within which nothing is watched. That lasts
    as long as what is returned does, or until `torch.func` is first used: the numbers that its
    backward passes have saved cannot be handed to Python.
    """
    key = _C._parse_dispatch_key(_SPARE_KEY)
    own_key, make_library = _C.DispatchKeySet(key), cast("Any", torch.library.Library)

    def kernel(name: str, keys: Any, /, *arguments: Any, **options: Any) -> Any:
        if in_function_transform():
            _C._dispatch_tls_set_dispatch_key_included(key, False)
        base, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, base), overload or "default")
        with _C._ExcludeDispatchKeyGuard(own_key), _C.DisableTorchFunction():
            if not _C._should_allow_numbers_as_tensors(base):
                arguments = tuple(_with_tensors(operator, arguments))
            call = functools.partial(operator, *arguments, **options)
            return (
                watcher(name, call)
                if is_eager(keys.remove(_C.DispatchKey.ADInplaceOrView))
                else call()
            )

    others, watched = make_library("_", "IMPL"), make_library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _SPARE_KEY)
    for name in names:
        watched.impl(name, functools.partial(untraced(kernel), name), _SPARE_KEY, with_keyset=True)
    _C._dispatch_tls_set_dispatch_key_included(key, True)
    atexit.register(_C._dispatch_tls_set_dispatch_key_included, key, False)  # Before they go.
    return others, watched
