"""Importing this module times the operators that the kernels do not cover, for the launcher.

A profiler would grow without bound, and shut out the program's own. So a clock is put before each
of PyTorch's CPU kernels instead, which costs a call about 10 µs. It sees the importing thread.
"""

from collections.abc import Callable
from typing import Any

from gradkernels._core import ledger
from gradkernels.torch._enable import watching
from gradkernels.torch._ops.spellings import OVERRIDES

_COVERED = {
    overload.partition(".")[0]
    for name, it in OVERRIDES.items()
    if it.kernel
    for overload in (name, it.out_overload or name)
}


def _timed(overload: str, call: Callable[[], Any]) -> Any:
    name, start = overload.partition(".")[0], ledger.now()
    result = call()
    if name not in _COVERED:
        ledger.add(ledger.Account(name, ledger.UNCOVERED), ledger.now() - start)
    return result


_COMPOSITE = {name for name, it in OVERRIDES.items() if it.is_composite}
"""What these hand back is counted as the operators that PyTorch makes it of."""

_WATCHED = {*watching.computing_operators(), "convolution", "convolution_backward"} - _COMPOSITE

_clocks = watching.watch(_WATCHED, _timed)
