"""The machine and the packages that a figure depends on."""

import contextlib
import platform
from importlib import metadata
from pathlib import Path

import gradkernels
from gradkernels._cpu import target

_REQUIRED = "numpy", "ml_dtypes", "llvmlite"
_OPTIONAL = "torch", "triton", "jax", "monai", "diffusers", "openvino", "onnxruntime"


def cpu_name() -> str:
    """The vendor's name for the processor, and LLVM's for the one that we compile for."""
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                name = line.partition(":")[2].strip()
                break
    return f"{name} ({target.current().cpu})"


def versions() -> dict[str, str]:
    """The versions of gradkernels, Python, and the installed packages that bear on speed."""
    found = {"gradkernels": gradkernels.__version__, "python": platform.python_version()}
    for package in _REQUIRED + _OPTIONAL:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
