"""`gradkernels check`: judge another implementation's results against float64."""

import argparse
import functools
import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from _gradkernels_hook import VARIABLE
from gradkernels._bench.usage import UsageError, check_writable, require, torch_device
from gradkernels._cli.selection import DEVICES
from gradkernels._conformance import checking, files, generating, locations, reports
from gradkernels._conformance.case import GRADIENTS
from gradkernels._conformance.checking import Answer
from gradkernels._conformance.summary import Summary, Tally
from gradkernels._conformance.verdict import RIGHT, SKIPPED, UNREADABLE, WRONG, Verdict, printable

SUMMARY = "judge an implementation's results for the cases in a folder, or PyTorch's on a device"

_EXAMPLES = """examples:
  gradkernels check cases --junit results.xml --pictures errors
  gradkernels check --device cuda

The exit status is 0 if all are right, 1 if any is wrong or unanswered, 2 if one cannot be read."""

_USUAL_COUNT = 30
"""Cases to generate of each of the four gradients, when a device is given without a folder."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, parser.epilog = parser.add_argument, _EXAMPLES
    add("folder", nargs="?", type=Path, metavar="DIR", help="of cases, or of one")
    add("--device", choices=DEVICES, help="take the results from PyTorch there")
    add("--json", type=Path, metavar="FILE", help="write the verdicts")
    add("--junit", type=Path, metavar="FILE", help="write them as JUnit's XML")
    add("--pictures", type=Path, metavar="DIR", help="draw where each wrong output is wrong")


def _tasks(folder: Path | None, device: str | None) -> Iterator[tuple[str, Callable[[], Answer]]]:
    """Each case's name, and a call that reads its results from files or gets them from PyTorch."""
    if folder is None:
        for case in (it for name in GRADIENTS for it in generating.generate(name, _USUAL_COUNT, 0)):
            yield case.name, functools.partial(checking.from_pytorch, case, str(device))
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    if not (found := checking.folders_in(folder)):
        raise UsageError(f"{folder} has no cases: `gradkernels cases` writes some")

    def by_pytorch(path: Path) -> Answer:
        return checking.from_pytorch(files.read(path), str(device))

    for path in found:
        yield path.name, functools.partial(by_pytorch if device else checking.from_files, path)


def _draw(verdict: Verdict, answer: Answer, folder: Path) -> None:
    """Write a picture of the errors of each wrong output."""
    from gradkernels._conformance import pictures

    for name in (fault.output for fault in verdict.faults):
        folder.mkdir(exist_ok=True)
        axes = locations.axis_names(answer.case._problem, answer.case._ports[name])
        path = folder / f"{verdict.name}-{name}.png"
        pictures.draw(
            f"{verdict.name}: {name}", axes, answer.standards[name], answer.outputs[name], path
        )


def _check_usage(given: argparse.Namespace) -> None:
    if given.folder is None and given.device is None:
        raise UsageError("name a folder of cases, or a --device")
    check_writable("--json", given.json)
    check_writable("--junit", given.junit)
    if folder := given.pictures:
        if not (folder.is_dir() or (folder.parent.is_dir() and not folder.exists())):
            raise UsageError(f"--pictures must name a folder, or a new one in one, got {folder}")
        require("--pictures", "bench", "matplotlib")
    if given.device:
        os.environ.pop(VARIABLE, None)  # Or our own kernels would answer.
        torch_device(given.device, "torch")


def _print_summary(summary: Summary, folder: Path | None) -> None:
    lines = summary.lines()
    if folder and summary.verdict == WRONG:
        case = folder if (folder / "case.json").exists() else folder / summary.smallest
        words = shlex.join(["--shrink", str(case), "--output", f"{folder.resolve().name}-smaller"])
        lines.append(f"  for smaller ones: gradkernels cases {words}")
    print("", *map(printable, lines), sep="\n")


def run(given: argparse.Namespace) -> int:
    _check_usage(given)
    verdicts, tally = [], Tally()
    for name, obtain in _tasks(given.folder, given.device):
        verdict, answer = checking.checked(name, obtain, tally.suspects)
        word = verdict.verdict if verdict.verdict in (RIGHT, SKIPPED) else verdict.verdict.upper()
        print(f"{word:11}{printable(name)}", *verdict.details(), sep="\n    ", flush=True)
        verdicts.append(verdict)
        if answer:
            tally.add(answer.case, verdict)
        if given.pictures and answer:
            _draw(verdict, answer, given.pictures)
    for summary in (summaries := tally.summaries()):
        _print_summary(summary, given.folder)
    counts = Counter(it.verdict for it in verdicts)
    print(f"\n{', '.join(f'{count} {word}' for word, count in counts.most_common())}")
    if given.device and WRONG in counts:
        print("A sound PyTorch gets some alarms too: docs/conformance.md lists them.")
    if given.json:
        given.json.write_bytes(reports.as_json(verdicts, summaries))
    if given.junit:
        given.junit.write_bytes(reports.as_junit(verdicts))
    is_right = counts.keys() <= {RIGHT, SKIPPED} and RIGHT in counts
    return 2 if UNREADABLE in counts else int(not is_right)
