"""`gradkernels info`: what the library finds on this machine."""

import argparse

import gradkernels
from gradkernels._bench.machine import cpu_name, versions
from gradkernels._bench.usage import installed
from gradkernels._core.dispatch import TRITON_ADVICE
from gradkernels._core.errors import UnavailableError
from gradkernels._core.optional import device_module
from gradkernels._core.statement import table
from gradkernels._cpu import target, teams
from gradkernels._cpu.jit import cache

SUMMARY = "show the CPU, vector width, threads, back ends and cache folder"

_NOTABLE_FEATURES = "avx2", "fma", "f16c", "avx512f", "avx512bf16", "amx-bf16", "neon", "bf16"
"""The instruction sets that change our speed, or that of a library we are compared with."""


def _cache() -> str:
    try:
        return f"{cache.prepare(cache.folder())} ({len(cache.entries())} kernels)"
    except OSError as error:
        return cache.trouble(error)


def _card(device: str) -> str:
    """A GPU's or an NPU's name, or why the kernels cannot run on it."""
    from gradkernels._gpu import chips

    try:
        chips.of(device)
    except UnavailableError as error:
        return str(error.args[0])
    return str(device_module(device).get_device_name(device))


def _gpu() -> str:
    if not installed("torch"):
        return 'not installed: run `pip install ".[gpu]"` in a checkout of gradkernels'
    if not installed("triton"):
        return f"Triton is not installed. {TRITON_ADVICE}"
    import torch

    kinds = (kind for kind in ("cuda", "npu") if hasattr(torch, kind))
    cards = [f"{kind}:{i}" for kind in kinds for i in range(device_module(kind).device_count())]
    return f"Triton: {'; '.join(map(_card, cards))}" if cards else "Triton, but torch finds no GPU"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`info` has no arguments."""


def run(given: argparse.Namespace) -> int:
    cpu, gpu = target.current(), _gpu()
    count = gradkernels.get_num_threads()
    features = [feature for feature in _NOTABLE_FEATURES if feature in cpu.features]
    lines = {
        "CPU": cpu_name(),
        "instructions": " ".join(features) or "baseline",
        "vector width": f"{cpu.lanes} × float32",
        "threads": f"{count} ({teams.backend(count)})",
        "CPU back end": "LLVM, compiling on first use",
        "GPU back end": gpu,
        "cache folder": _cache(),
        "versions": ", ".join(f"{name} {version}" for name, version in versions().items()),
    }
    print(*table(list(lines.items())), sep="\n")
    return 0
