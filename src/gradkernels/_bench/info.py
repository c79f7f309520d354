"""`gradkernels info`: what the library finds on this machine."""

import contextlib
import platform
from importlib import metadata
from pathlib import Path

import gradkernels
from gradkernels._bench.usage import installed
from gradkernels._cpu import target
from gradkernels._cpu import threads as cpu_threads
from gradkernels._cpu.jit import cache

_PACKAGES = "numpy", "ml_dtypes", "llvmlite", "torch", "triton", "jax", "monai", "diffusers"
_NOTABLE_FEATURES = "avx2", "fma", "f16c", "avx512f", "avx512bf16", "amx-bf16", "neon", "bf16"
"""Those that change our speed or a peer's."""


def cpu_name() -> str:
    """The vendor's name for the processor, and LLVM's for the one that we compile for."""
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                name = line.partition(":")[2].strip()
                break
    return f"{name} ({target.current().cpu})"


def threads() -> str:
    """The thread count, in words."""
    count = gradkernels.get_num_threads()
    return f"{count} thread{'s' * (count > 1)}"


def versions() -> dict[str, str]:
    """Ours, Python's, and those of the installed packages that bear on speed."""
    found = {"gradkernels": gradkernels.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def cached_kernels() -> list[Path]:
    """The files in the kernel cache."""
    folder = cache.folder()
    try:
        return list(folder.glob("*.o")) if folder else []
    except OSError:
        return []


def _cache() -> str:
    try:
        return f"{cache.prepare(cache.folder())} ({len(cached_kernels())} kernels)"
    except OSError as error:
        return cache.trouble(error)


def _gpu() -> str:
    if not (installed("torch") and installed("triton")):
        return 'not installed: run `pip install ".[gpu]"` in a checkout of gradkernels'
    import torch

    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return f"Triton, on {', '.join(names)}" if names else "Triton, but torch finds no GPU"


def report() -> str:
    """The text that `gradkernels info` prints."""
    cpu, gpu = target.current(), _gpu()
    count = gradkernels.get_num_threads()
    features = [feature for feature in _NOTABLE_FEATURES if feature in cpu.features]
    lines = {
        "CPU": cpu_name(),
        "instructions": " ".join(features) or "baseline",
        "vector width": f"{cpu.lanes} × float32",
        "threads": f"{count} ({cpu_threads.backend(count)})",
        "CPU back end": "LLVM, compiling on first use",
        "GPU back end": gpu,
        "cache folder": _cache(),
        "versions": ", ".join(f"{name} {version}" for name, version in versions().items()),
    }
    return "\n".join(f"{label:14}{text}" for label, text in lines.items())
