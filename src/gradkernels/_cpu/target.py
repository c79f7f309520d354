"""The processor that kernels are planned and compiled for."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from gradkernels._core import cores, dispatch
from gradkernels._core.arrays import CACHE_LINE
from gradkernels._core.errors import invalid
from gradkernels._cpu import llvm

_ISAS = ("native", "avx2", "generic")
_WIDTHS = (4, 8, 16)


@dataclass(frozen=True)
class Target:
    """A processor as LLVM names it, and the vector width to use on it."""

    triple: str
    cpu: str
    features: frozenset[str]
    absent: frozenset[str]
    """Features to turn off: a virtual machine may lack some that its CPU's name implies."""
    lanes: int
    """The number of float32 elements in a vector. LLVM takes any width on any processor."""
    cache_bytes: int
    """A core's share of its second-level cache."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def registers(self) -> int:
        """Vector registers: 32 with AVX-512 and on Arm, 16 on other x86 processors."""
        return 16 if self.is_x86 and self.lanes < 16 else 32

    @property
    def is_xeon(self) -> bool:
        """Whether it is Intel's and has AVX-512. Their caches are slow beside their arithmetic."""
        return "avx512f" in self.features and "sse4a" not in self.features  # That is AMD's.

    @property
    def converts_float16(self) -> bool:
        """Whether it has instructions to convert float16. LLVM would else call a missing library.

        Every 64-bit Arm processor has them, though LLVM may list no features, as on macOS.
        """
        return "f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    @property
    def line_bytes(self) -> int:
        """How far apart two cores' counters must be, so as not to share a cache line."""
        return 128 if self.triple.startswith("arm64-apple") else CACHE_LINE


def _ask_llvm(binding: Any) -> tuple[str, str, dict[str, bool]]:
    try:
        listed = dict(binding.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on every operating system.
        listed = {}
    return binding.get_process_triple(), binding.get_host_cpu_name(), listed


@functools.cache
def _describe(isa: str, lanes: int | None) -> Target:
    triple, cpu, listed = llvm.call(_ask_llvm)
    features = frozenset(name for name, on in listed.items() if on)
    absent = frozenset(listed) - features
    if isa == "generic":
        cpu, features = "generic", frozenset()
    elif isa == "avx2":
        cpu, features = "generic", features & {"avx", "avx2", "fma", "f16c"}
    native = 16 if "avx512f" in features else 8 if "avx" in features else 4
    # The cost models were fitted on caches from 256 KiB to 2 MiB.
    cache_bytes = min(max(cores.cache_bytes() or 512 << 10, 256 << 10), 2 << 20)
    return Target(triple, cpu, features, absent, lanes or native, cache_bytes)


@functools.cache
def _from_environment() -> Target:
    isa = os.environ.get("GRADKERNELS_ISA") or "native"
    if isa not in _ISAS:
        raise invalid("GRADKERNELS_ISA", isa, f"be one of {', '.join(_ISAS)}")
    width = os.environ.get("GRADKERNELS_VECTOR_WIDTH")
    if width and width not in map(str, _WIDTHS):
        raise invalid("GRADKERNELS_VECTOR_WIDTH", width, "be 4, 8 or 16")
    return _describe(isa, int(width) if width else None)


_forced: Target | None = None


def current() -> Target:
    """The host, as narrowed by `GRADKERNELS_ISA` and `GRADKERNELS_VECTOR_WIDTH`."""
    return _forced or _from_environment()


@contextmanager
def use(isa: str = "native", lanes: int | None = None, **changes: Any) -> Iterator[None]:
    """Plan for another target, so that one machine can test them all. Not thread-safe."""
    global _forced
    previous, _forced = _forced, replace(_describe(isa, lanes), **changes)
    dispatch.forget_plans()
    try:
        yield
    finally:
        _forced = previous
        dispatch.forget_plans()
