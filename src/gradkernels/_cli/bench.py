"""`gradkernels bench`: from the command line to a table, JSON and a chart."""

import argparse
import dataclasses
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from _gradkernels_hook import VARIABLE
from gradkernels._bench import machine, operators, table, timing
from gradkernels._bench.cases import Case
from gradkernels._bench.device import Conditions, Device
from gradkernels._bench.jax_suites import Job
from gradkernels._bench.layers import GRAD, Layer, text
from gradkernels._bench.networks import Network
from gradkernels._bench.peers import PEERS, RUNTIMES, share_threads
from gradkernels._bench.progress import Progress
from gradkernels._bench.results import Result, grouped, summarise
from gradkernels._bench.usage import (
    UsageError,
    check_writable,
    installed,
    require,
    require_compiler,
    torch_device,
)
from gradkernels._cli.selection import ALL_SUITES, DEVICES, add_list, add_selection, selected
from gradkernels._core.dtypes import DType

SUMMARY = "check the operators against float64, and time them beside their peers"

_EXAMPLES = """examples:
  gradkernels bench --quick
  gradkernels bench bicubic --peers eager,jax --chart bicubic.png
  gradkernels bench conv3d x=2,64,24,24,24 out_channels=64 kernel=3 padding=1
  gradkernels bench models --peers eager,compile
  gradkernels bench inference --route compile --dtypes float32
  gradkernels bench thin-inference --route compile --peers eager,inductor"""

_CHART_SUFFIXES = ".png", ".svg", ".pdf"


def _thread_count(word: str) -> int:
    if not (word.isdecimal() and 1 <= int(word) <= 1024):
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to 1024, got {word!r}")
    return int(word)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser, [GRAD])
    add, parser.epilog = parser.add_argument, f"{parser.epilog}\n\n{_EXAMPLES}"
    add_list(parser, "--peers", [*PEERS, "none"], None, "eager, in inference the runtimes too")
    add(
        "--route",
        choices=("eager", "compile"),
        default="eager",
        help="how models get the kernels: enable() and fuse, or torch.compile",
    )
    add("--threads", type=_thread_count, metavar="N", help="for us and the peers alike")
    add("--device", choices=DEVICES, default="cpu", help="cuda runs full model sizes")
    add("--tf32", action="store_true", help="on a GPU, allow it in float32, for us and cuDNN alike")
    add("--quick", action="store_true", help="one layer of each suite, in float32")
    add("--json", type=Path, metavar="FILE", help="write every figure")
    add("--chart", type=Path, metavar="FILE", help="draw the speed-ups, as .png, .svg or .pdf")
    add("--list", action="store_true", help="show the suites and their layers, and run nothing")


def run(given: argparse.Namespace) -> int:
    """Run the benchmark. The exit status is 1 if a result is wrong."""
    os.environ.pop(VARIABLE, None)  # Or PyTorch would race with our kernels under it.
    if given.list:
        print(*_listing(), sep="\n")
        return 0
    _check_outputs(given.json, given.chart)
    device = _device(given.device, given.tf32)
    cases = list(selected(given, given.quick, device.full_size))
    for case in cases:
        _check_subject(case, given.device)
    if not (cases := list(filter(device.runs, cases))):
        raise UsageError("no layer matches these options; `gradkernels bench --list` shows them")
    peers = _peers(given, device, cases)

    has_networks = any(isinstance(case.subject, Network) for case in cases)
    share_threads([*peers, "eager"] if has_networks else peers, given.threads)
    results: list[Result] = []
    count = sum(1 if isinstance(case.subject, Job) else len(given.layouts) for case in cases)
    with Progress(count) as progress:
        about_machine = _introduce(device, peers, progress)
        if given.peers is None and not peers:
            progress.warn(
                'no peer is installed: `pip install ".[bench]"` in a checkout adds PyTorch'
            )
        conditions = Conditions(device, peers, given.layouts, given.route, progress)
        for result in (result for case in cases for result in _race(case, conditions)):
            is_first = (result.suite, result.direction) not in grouped(results)
            progress.say(table.line(result, peers, is_first))
            results.append(result)
    if summaries := summarise(results):
        print(table.summary(summaries))
    if given.json:
        given.json.write_text(_as_json(results, about_machine))
    if given.chart:
        from gradkernels._bench import chart

        chart.draw(results, about_machine["hardware"], given.chart)
    if all(result.is_right for result in results):
        return 0
    print("gradkernels bench: some results are too far from float64", file=sys.stderr)
    return 1


def _listing() -> Iterator[str]:
    """The lines of `--list`: every suite, with its layers as they would be typed."""
    for title, suite in ALL_SUITES.items():
        yield f"{title}: {suite.summary}{'' if suite.by_default else ' (only when named)'}"
        for name, it in suite.subjects().items():
            x = ",".join(map(str, it.shapes[0] if isinstance(it, Job) else it.x))
            yield f"  {name:20}{text.spell(it) if isinstance(it, Layer) else f'x={x}'}"


def _check_outputs(json: Path | None, chart: Path | None) -> None:
    check_writable("--json", json)
    check_writable("--chart", chart)
    if chart:
        if chart.suffix.lower() not in _CHART_SUFFIXES:
            raise UsageError(f"--chart must end in {', '.join(_CHART_SUFFIXES)}, got {chart}")
        require("--chart", "bench", "matplotlib")


def _device(kind: str, tf32: bool) -> Device:
    if tf32 and kind != "cuda":
        raise UsageError("--tf32 needs --device cuda")
    if kind == "cpu":
        return Device()
    module = torch_device(kind, "gpu")
    from gradkernels._bench.accelerator import Accelerator

    return Accelerator(kind, module, tf32)


def _check_subject(case: Case[Any], device: str) -> None:
    """Refuse a network or a JAX function that the device leaves alone, or that lacks packages."""
    if device != "cpu" and isinstance(case.subject, Job):
        raise UsageError(f"{case.suite} runs on the CPU only: other devices are left to JAX")
    if device == "npu" and isinstance(case.subject, Network):
        raise UsageError(f"{case.suite} does not run on an NPU, which is left to PyTorch")
    if device == "cpu" and case.suite == "gpu-training":
        raise UsageError(f"{case.suite} needs --device cuda: on the CPU, take the suite training")
    if isinstance(case.subject, Network):
        require(f"the suite {case.suite}", "models", "torch", *case.subject.packages)
    elif isinstance(case.subject, Job):
        require(f"the suite {case.suite}", "flax", "jax", "flax")


def _peers(given: argparse.Namespace, device: Device, cases: Sequence[Case[Any]]) -> list[str]:
    """The names of the peers: those given, or the usual installed ones. JAX's suites add JAX."""
    networks = [case for case in cases if isinstance(case.subject, Network)]
    infers = any(case.direction == "forward" for case in networks)
    for name in given.peers or ():
        if name not in device.peers:
            raise UsageError(
                f"the peers on {given.device} are {', '.join(device.peers)}; got {name}"
            )
        if name in RUNTIMES and not infers:
            raise UsageError(f"the peer {name} races only in the suites of inference")
        if name == "inductor":
            if not networks:
                raise UsageError("the peer inductor races only whole networks; layers take compile")
            require_compiler("the peer inductor")
        require(f"the peer {name}", PEERS[name].extra, PEERS[name].package)
    if (names := given.peers) is None:
        usual = *device.default_peers, *(RUNTIMES if infers else ())
        names = [name for name in usual if installed(PEERS[name].package)]
    in_jax = [isinstance(case.subject, Job) for case in cases]
    return ["jax"] if all(in_jax) else list(dict.fromkeys([*names, *["jax"] * any(in_jax)]))


def _race(case: Case[Any], conditions: Conditions) -> Iterator[Result]:
    """A case's results. PyTorch and JAX are imported only by the cases that need them."""
    if isinstance(case.subject, Network):
        from gradkernels._bench import models

        return models.race(case, conditions)
    if isinstance(case.subject, Job):
        from gradkernels._bench import jax_race

        return jax_race.race(case, conditions)
    return operators.race(case, conditions)


def _introduce(device: Device, peers: Sequence[str], progress: Progress) -> dict[str, Any]:
    """Measure and print what the figures depend on. Returns that, as the JSON's "machine"."""
    keeps_memory = timing.keep_freed_memory()
    hardware, versions = device.describe(), machine.versions()
    packages = dict.fromkeys(["gradkernels", *(PEERS[name].package for name in peers)])
    progress.say(f"{', '.join(f'{name} {versions.get(name)}' for name in packages)} on {hardware}")
    peak, bandwidth = device.peak(DType.FLOAT32), device.bandwidth()
    progress.say(
        f"float32 multiply-add peak {peak / 1e9:.0f} GFLOP/s, "
        f"copy bandwidth {bandwidth / 1e9:.1f} GB/s (read + written)"
    )
    if not keeps_memory and type(device) is Device:
        progress.warn("this C library may return freed memory, so times can include page faults")
    return {
        "hardware": hardware,
        "versions": versions,
        "peak_flops_per_second": peak,
        "copy_bytes_per_second": bandwidth,
        "keeps_freed_memory": keeps_memory,
    }


def _as_json(results: Sequence[Result], about_machine: dict[str, Any]) -> str:
    records = [
        dataclasses.asdict(result) | ({} if math.isfinite(result.error) else {"error": None})
        for result in results
    ]
    summaries = [summary._asdict() for summary in summarise(results)]
    document = {"machine": about_machine, "results": records, "summaries": summaries}
    return json.dumps(document, indent=2) + "\n"
