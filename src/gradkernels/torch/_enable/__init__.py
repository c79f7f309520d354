"""Putting the overrides in front of PyTorch's kernels, and taking them away again."""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gradkernels._core import settings
from gradkernels._core.arguments import flag
from gradkernels._core.errors import invalid
from gradkernels.torch import _internals, _report
from gradkernels.torch._devices import DEVICES
from gradkernels.torch._enable import gpus
from gradkernels.torch._enable.kernels import kernels
from gradkernels.torch._ops.spellings import OVERRIDES

F = TypeVar("F", bound=Callable[..., Any])


class _Installation:
    """The overrides in place. They stay until `disable`, or until every holder has let go."""

    def __init__(self) -> None:
        self.holders: dict[Enabled, None] = {}
        """The calls of `enable` that are in force, the earliest first."""
        devices = {key: it for it in DEVICES.values() if (key := it.key_to_override())}
        self.has_gpus = any(it.is_gpu for it in devices.values())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            made = kernels(devices)
            library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
            for (name, key), (kernel, takes_keys) in made.items():
                library.impl(name, kernel, key, with_keyset=takes_keys)
        self.library = library
        composites = [
            (name, key)
            for name, key in made
            if key in devices and name in OVERRIDES and OVERRIDES[name].is_composite
        ]
        self.undoings = [_internals.keep_composite(*it) for it in composites]
        self.undoings += gpus.wrap_decompositions() if self.has_gpus else []
        _report.clear()

    def apply_choices(self) -> None:
        """The latest holder that has a choice of Winograd decides."""
        chosen = (holder.winograd for holder in reversed(self.holders))
        settings.chosen["winograd"] = next(
            (choice for choice in chosen if choice is not None), None
        )


_lock = threading.RLock()
_current: _Installation | None = None


class Enabled:
    """What `enable` returns. Leaving a `with` block undoes that call, and only that one."""

    def __init__(self, winograd: bool | None) -> None:
        self.winograd = winograd
        self.__enter__()

    def __enter__(self) -> None:
        global _current
        with _lock:
            _current = _current or _Installation()
            _current.holders[self] = None
            _current.apply_choices()

    def __exit__(self, *exception: object) -> None:
        with _lock:
            if _current is not None and self in _current.holders:
                del _current.holders[self]
                _current.apply_choices()
                if not _current.holders:
                    disable()

    def __call__(self, function: F) -> F:
        """Decorate `function`: the kernels are on while it runs, and not from here on."""
        self.__exit__()
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise invalid("function", function, "not be async", "use `with enable():` inside it")
        return _internals.in_context(functools.partial(Enabled, self.winograd), function)

    def __repr__(self) -> str:
        devices = "CPU and GPU" if _current and _current.has_gpus else "CPU"
        return f"<gradkernels under PyTorch's {devices} operators>"


def enable(*, winograd: bool | None = None) -> Enabled:
    """Put the kernels under PyTorch's convolutions, normalisations, pooling and resizing.

    This holds for CPU tensors in every thread, forward and backward, until `disable`; or, as a
    context manager or a decorator, to the end of the block or function. A call that the kernels do
    not take, or would run more slowly, goes to PyTorch: `report` says which and why. With
    `GRADKERNELS_GPU=1` it holds for GPU tensors too, where a kernel has won a trial on their card.

    PyTorch's dispatcher must not change under a running operator, so call `enable` and `disable`
    while no other thread computes.

    Args:
        winograd: False makes every convolution of this library a direct sum for as long, so that no
            bit of a result depends on values outside its window. None keeps the choice of an
            earlier `enable`, or else of `GRADKERNELS_WINOGRAD`.

    Raises:
        InvalidArgumentError: `winograd`, or a `GRADKERNELS_` variable, has a value that it may not.

    Example:
        >>> import torch, gradkernels.torch as gkt
        >>> with gkt.enable():
        ...     y = torch.nn.AvgPool3d(2)(torch.ones(2, 8, 16, 16, 16))
        >>> gkt.report().count("avg_pool3d")
        1
    """
    settings.check_variables()
    return Enabled(None if winograd is None else flag("winograd", winograd))


def disable() -> None:
    """Give every operator back to PyTorch, however often `enable` was called.

    It does not undo `fuse`, and `report` keeps its counts until the next `enable`.

    Example:
        >>> import torch, gradkernels.torch as gkt
        >>> _ = gkt.enable()
        >>> gkt.disable()
        >>> y = torch.nn.AvgPool3d(2)(torch.ones(2, 8, 16, 16, 16))
        >>> gkt.report()
        no calls yet
    """
    global _current
    with _lock:
        if _current is not None:
            _internals.unregister(_current.library)
            for undo in _current.undoings:
                undo()
            _current = settings.chosen["winograd"] = None
