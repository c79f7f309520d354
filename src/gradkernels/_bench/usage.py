"""Checks of a command line. What they refuse is reported without a traceback."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import Any


class UsageError(Exception):
    """The command line asks for something impossible; the message says what to do instead."""


def installed(package: str) -> bool:
    """Whether `package` could be imported."""
    return importlib.util.find_spec(package) is not None


def require(purpose: str, extra: str, *packages: str) -> None:
    """Refuse `purpose` unless `packages`, which our extra `extra` provides, are installed."""
    if missing := [package for package in packages if not installed(package)]:
        raise UsageError(
            f"{purpose} needs {' and '.join(missing)}: "
            f'run `pip install ".[{extra}]"` in a checkout of gradkernels'
        )


def require_compiler(purpose: str) -> None:
    """Refuse `purpose` unless the C++ compiler that Inductor would call is there."""
    name = os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    if not shutil.which(name):
        raise UsageError(
            f"{purpose} needs a C++ compiler, but there is no {name}: "
            "install one, or name yours in the environment variable CXX"
        )


def torch_device(kind: str, extra: str) -> Any:
    """The module `torch.cpu`, `torch.cuda` or `torch.npu`. Refuses one that finds no device."""
    require(f"--device {kind}", extra, "torch")
    import torch

    if kind == "npu" and installed("torch_npu"):
        importlib.import_module("torch_npu")
    if not (hasattr(torch, kind) and getattr(torch, kind).is_available()):
        needs = f"--device {kind} needs {'a GPU' if kind == 'cuda' else 'an NPU'}"
        raise UsageError(f"{needs}, but torch {torch.__version__} finds no device {kind}")
    return getattr(torch, kind)


def check_writable(flag: str, path: Path | None) -> None:
    """Refuse a path for results that cannot be written, before the work that would fill it."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise UsageError(f"{flag} must name a file in an existing folder, got {path}")
    if path and not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"{flag} must name a file that you can write, got {path}")
