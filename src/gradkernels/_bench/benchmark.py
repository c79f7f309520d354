"""`gradkernels bench`: from the user's choices to a table, JSON and a chart."""

import dataclasses
import itertools
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gradkernels._bench import info, operators, peers, table, timing
from gradkernels._bench.cases import Selection
from gradkernels._bench.device import Cpu, Device
from gradkernels._bench.layers import text
from gradkernels._bench.networks import NETWORK_SUITES
from gradkernels._bench.progress import Progress
from gradkernels._bench.results import Result, summarise
from gradkernels._bench.suites import SUITES
from gradkernels._bench.usage import UsageError, installed, require
from gradkernels._core.dtypes import DType

_CHART_SUFFIXES = ".png", ".svg", ".pdf"


class Options(NamedTuple):
    """The part of a command line that says how to run, and where the results go."""

    device: str
    peers: Sequence[str] | None
    """None for the device's usual ones, if they are installed."""
    threads: int | None
    json: Path | None
    chart: Path | None


class _ModelCase(NamedTuple):
    suite: str
    name: str
    dtype: DType


def listing() -> str:
    """Every suite, with its layers as they would be typed."""
    lines = []
    for name, suite in SUITES.items():
        lines.append(f"{name}: {suite.summary}{'' if suite.by_default else ' (only when named)'}")
        lines += [f"  {entry.name:20}{text.spell(entry.layer)}" for entry in suite.entries]
    for name, (summary, networks) in NETWORK_SUITES.items():
        lines.append(f"{name}: {summary} (only when named)")
        for model, network in networks.items():
            lines.append(f"  {model:20}x={','.join(map(str, network.x))}")
    return "\n".join(lines)


def run(selection: Selection, options: Options) -> bool:
    """Run the benchmark, after refusing what can be foreseen. Returns whether all was right."""
    _check_outputs(options)
    device = _device(options.device)
    rivals = _peers(options, device)
    cases = [case for case in selection.cases(device.full_size) if device.runs(case)]
    models = _model_cases(selection, device)
    if not cases and not models:
        raise UsageError("no layer matches these options; `gradkernels bench --list` shows them")

    progress = Progress((len(cases) + len(models)) * len(selection.layouts))
    peers.share_threads([*rivals, "eager"] if models else rivals, options.threads)
    machine = _introduce(device, rivals, progress)
    if options.peers is None and not rivals:
        progress.warn('no peer is installed: `pip install ".[bench]"` in a checkout adds PyTorch')

    race = operators.Race(device, rivals, selection.layouts, progress)
    results: list[Result] = []
    for result in itertools.chain(*map(race.run, cases), _steps(models, race)):
        previous = results and (results[-1].suite, results[-1].direction)
        if previous != (result.suite, result.direction):
            progress.say(table.heading(result, rivals))
        progress.say(table.row(result, rivals))
        results.append(result)
    if summaries := summarise(results):
        progress.say(table.summary(summaries))
    _write(results, machine, options)
    return all(result.is_right for result in results)


def _check_outputs(options: Options) -> None:
    for flag, path in ("--json", options.json), ("--chart", options.chart):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise UsageError(f"{flag} must name a file in an existing folder, got {path}")
        if path and not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"{flag} must name a file that you can write, got {path}")
    if options.chart:
        if options.chart.suffix.lower() not in _CHART_SUFFIXES:
            raise UsageError(
                f"--chart must end in {', '.join(_CHART_SUFFIXES)}, got {options.chart}"
            )
        require("--chart", "bench", "matplotlib")


def _device(name: str) -> Device:
    if name == "cpu":
        return Cpu()
    require("--device cuda", "gpu", "torch")
    from gradkernels._bench.cuda import Cuda

    return Cuda()


def _peers(options: Options, device: Device) -> Sequence[str]:
    if options.peers is None:
        return [name for name in device.default_peers if installed(peers.PEERS[name].package)]
    for name in options.peers:
        if name not in device.peers:
            allowed = ", ".join(device.peers)
            raise UsageError(f"the peers on {options.device} are {allowed}; got {name}")
        require(f"the peer {name}", peers.PEERS[name].extra, peers.PEERS[name].package)
    return options.peers


def _model_cases(selection: Selection, device: Device) -> list[_ModelCase]:
    cases = []
    for suite in dict.fromkeys(word for word in selection.words if word in NETWORK_SUITES):
        if not isinstance(device, Cpu):
            raise UsageError(f"{suite} runs on the CPU only: enable() leaves GPUs to PyTorch")
        for name, network in selection.among(NETWORK_SUITES[suite].networks).items():
            require(f"the suite {suite}", "models", "torch", *network.packages)
            dtypes = selection.types([DType.FLOAT32, DType.BFLOAT16])
            cases += [_ModelCase(suite, name, t) for t in dtypes if t is not DType.HIFLOAT8]
    return cases


def _steps(cases: Sequence[_ModelCase], race: operators.Race) -> Iterator[Result]:
    for (suite, name), group in itertools.groupby(cases, lambda case: (case.suite, case.name)):
        from gradkernels._bench.models import ModelRace

        model = ModelRace(suite, name, NETWORK_SUITES[suite].networks[name])
        for case in group:
            yield from model.run(case.dtype, race.layouts, race.peers, race.progress)


def _introduce(device: Device, rivals: Sequence[str], progress: Progress) -> dict[str, Any]:
    """Measure the machine's limits, and say what the figures will depend on."""
    keeps_memory = timing.keep_freed_memory()
    hardware, versions = device.describe(), info.versions()
    packages = dict.fromkeys(["gradkernels", *(peers.PEERS[name].package for name in rivals)])
    progress.say(f"{', '.join(f'{name} {versions.get(name)}' for name in packages)} on {hardware}")
    peak, bandwidth = device.peak(DType.FLOAT32), device.bandwidth()
    progress.say(
        f"float32 multiply-add peak {peak / 1e9:.0f} GFLOP/s, "
        f"copy bandwidth {bandwidth / 1e9:.1f} GB/s (read + written)"
    )
    if not keeps_memory and isinstance(device, Cpu):
        progress.warn("this C library may return freed memory, so times can include page faults")
    return {
        "hardware": hardware,
        "versions": versions,
        "peak_flops_per_second": peak,
        "copy_bytes_per_second": bandwidth,
        "keeps_freed_memory": keeps_memory,
    }


def _write(results: Sequence[Result], machine: dict[str, Any], options: Options) -> None:
    if options.json:
        records = [
            dataclasses.asdict(result) | ({} if math.isfinite(result.error) else {"error": None})
            for result in results
        ]
        summaries = [summary._asdict() for summary in summarise(results)]
        document = {"machine": machine, "results": records, "summaries": summaries}
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    if options.chart:
        from gradkernels._bench import chart

        chart.draw(results, machine["hardware"], options.chart)
