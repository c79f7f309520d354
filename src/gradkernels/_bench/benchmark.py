"""From the user's choices to a table, JSON and a chart."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gradkernels._bench import machine, operators, peers, table, timing
from gradkernels._bench.cases import Selection
from gradkernels._bench.device import Cpu, Device
from gradkernels._bench.jax_suites import JAX_SUITES, Job
from gradkernels._bench.layers import text
from gradkernels._bench.networks import NETWORK_SUITES, Network
from gradkernels._bench.progress import Progress
from gradkernels._bench.results import Result, grouped, summarise
from gradkernels._bench.suites import SUITES
from gradkernels._bench.usage import UsageError, check_writable, installed, require
from gradkernels._core.dtypes import KERNEL_TYPES, DType

_CHART_SUFFIXES = ".png", ".svg", ".pdf"


class Options(NamedTuple):
    """The part of a command line that says how to run, and where the results go."""

    device: str
    peers: Sequence[str] | None
    """None for the device's usual ones, if they are installed."""
    threads: int | None
    json: Path | None
    chart: Path | None
    route: str = "eager"
    """How a whole model gets the kernels: "eager" by `enable` and `fuse`, or "compile"."""
    tf32: bool = False


def listing() -> str:
    """Every suite, with its layers as they would be typed."""
    lines = []
    for name, suite in SUITES.items():
        lines.append(f"{name}: {suite.summary}{'' if suite.by_default else ' (only when named)'}")
        lines += [f"  {entry.name:20}{text.spell(entry.layer)}" for entry in suite.entries]
    for name, (summary, networks, _) in NETWORK_SUITES.items():
        lines.append(f"{name}: {summary} (only when named)")
        for model, network in networks.items():
            lines.append(f"  {model:20}x={','.join(map(str, network.x))}")
    for name, (summary, jobs) in JAX_SUITES.items():
        lines.append(f"{name}: {summary} (only when named)")
        lines += [f"  {title:20}x={','.join(map(str, it.shapes[0]))}" for title, it in jobs.items()]
    return "\n".join(lines)


def run(selection: Selection, options: Options) -> bool:
    """Run the benchmark, after refusing what can be foreseen. Returns whether all was right."""
    _check_outputs(options)
    device = _device(options)
    cases = [case for case in selection.cases(device.full_size) if device.runs(case)]
    suites = _network_suites(selection, device)
    rivals = _peers(options, device, any(not NETWORK_SUITES[it].trains for it in suites))
    dtypes = [t for t in selection.types([DType.FLOAT32, DType.BFLOAT16]) if t in KERNEL_TYPES]
    models = sum(map(len, suites.values())) * len(dtypes)
    if jobs := list(_jax_jobs(selection, device)):
        rivals = list(dict.fromkeys([*rivals, "jax"])) if cases or models else ["jax"]
    if not (cases or models or jobs):
        raise UsageError("no layer matches these options; `gradkernels bench --list` shows them")

    peers.share_threads([*rivals, "eager"] if models else rivals, options.threads)
    results: list[Result] = []
    with Progress((len(cases) + models) * len(selection.layouts) + len(jobs)) as progress:
        conditions = _introduce(device, rivals, progress)
        if options.peers is None and not rivals:
            progress.warn(
                'no peer is installed: `pip install ".[bench]"` in a checkout adds PyTorch'
            )
        race = operators.Race(device, rivals, selection.layouts, progress)
        for result in itertools.chain(
            *map(race.run, cases),
            _steps(suites, dtypes, race, options.route),
            _in_jax(jobs, progress),
        ):
            is_first = (result.suite, result.direction) not in grouped(results)
            progress.say(table.line(result, rivals, is_first))
            results.append(result)
    if summaries := summarise(results):
        print(table.summary(summaries))
    _write(results, conditions, options)
    return all(result.is_right for result in results)


def _check_outputs(options: Options) -> None:
    check_writable("--json", options.json)
    check_writable("--chart", options.chart)
    if options.chart:
        if options.chart.suffix.lower() not in _CHART_SUFFIXES:
            raise UsageError(
                f"--chart must end in {', '.join(_CHART_SUFFIXES)}, got {options.chart}"
            )
        require("--chart", "bench", "matplotlib")


def _device(options: Options) -> Device:
    if options.tf32 and options.device != "cuda":
        raise UsageError("--tf32 needs --device cuda")
    if options.device == "cpu":
        return Cpu()
    require(f"--device {options.device}", "gpu", "torch")
    from gradkernels._bench.accelerator import Accelerator

    return Accelerator(options.device, options.tf32)


def _peers(options: Options, device: Device, infers: bool) -> Sequence[str]:
    if options.peers is None:
        usual = *device.default_peers, *(peers.RUNTIMES if infers else ())
        return [name for name in usual if installed(peers.PEERS[name].package)]
    for name in options.peers:
        if name not in device.peers:
            allowed = ", ".join(device.peers)
            raise UsageError(f"the peers on {options.device} are {allowed}; got {name}")
        if name in peers.RUNTIMES and not infers:
            raise UsageError(f"the peer {name} races only in the suite inference")
        require(f"the peer {name}", peers.PEERS[name].extra, peers.PEERS[name].package)
    return options.peers


def _network_suites(selection: Selection, device: Device) -> dict[str, dict[str, Network]]:
    suites = {}
    for suite in filter(NETWORK_SUITES.__contains__, selection.words):
        if not isinstance(device, Cpu):
            raise UsageError(f"{suite} runs on the CPU only: enable() leaves GPUs to PyTorch")
        suites[suite] = selection.among(NETWORK_SUITES[suite].networks)
        for network in suites[suite].values():
            require(f"the suite {suite}", "models", "torch", *network.packages)
    return suites


def _steps(
    suites: dict[str, dict[str, Network]], dtypes: Sequence[DType], race: operators.Race, route: str
) -> Iterator[Result]:
    for suite, networks in suites.items():
        for name, network in networks.items():
            from gradkernels._bench.models import ModelRace

            model = ModelRace(suite, name, network, route)
            for dtype in dtypes:
                yield from model.run(dtype, race)


def _jax_jobs(selection: Selection, device: Device) -> Iterator[tuple[str, str, Job, DType]]:
    for suite in filter(JAX_SUITES.__contains__, selection.words):
        if not isinstance(device, Cpu):
            raise UsageError(f"{suite} runs on the CPU only: other devices are left to JAX")
        require(f"the suite {suite}", "flax", "jax", "flax")
        for name, job in selection.among(JAX_SUITES[suite][1]).items():
            for dtype in filter(KERNEL_TYPES.__contains__, selection.types([DType.FLOAT32])):
                yield suite, name, job, dtype


def _in_jax(jobs: Sequence[tuple[str, str, Job, DType]], progress: Progress) -> Iterator[Result]:
    for suite, name, job, dtype in jobs:
        from gradkernels._bench import jax_race

        progress.begin(f"{name}, {dtype}")
        yield jax_race.run(suite, name, job, dtype)


def _introduce(device: Device, rivals: Sequence[str], progress: Progress) -> dict[str, Any]:
    """Measure the machine's limits, and say what the figures will depend on."""
    keeps_memory = timing.keep_freed_memory()
    hardware, versions = device.describe(), machine.versions()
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


def _write(results: Sequence[Result], conditions: dict[str, Any], options: Options) -> None:
    if options.json:
        records = [
            dataclasses.asdict(result) | ({} if math.isfinite(result.error) else {"error": None})
            for result in results
        ]
        summaries = [summary._asdict() for summary in summarise(results)]
        document = {"machine": conditions, "results": records, "summaries": summaries}
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    if options.chart:
        from gradkernels._bench import chart

        chart.draw(results, conditions["hardware"], options.chart)
