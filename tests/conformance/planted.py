"""Plants the bugs of planted.toml in the example's C kernels, and counts what the kit says of them.

    python -m tests.conformance.planted [TEXT]     # only the bugs whose name or set contains TEXT

Each bug is compiled, run on its operator's default cases, and judged by `gradkernels check`.
It is *caught* if a case is wrong or unanswered. It is *explained* only if all of these hold:

- The closing summary of the wrong cases names the true cause; or it names no cause, but gives
  the condition under which the bug does harm, with no trait that the bug does not need.
- That summary names no other cause.
- No case's verdict blames precision, unless the bug is one of precision.

Saying where the wrong elements lie does not count.
"""

import contextlib
import io
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from gradkernels._cli.command import main as gradkernels

EXAMPLES = Path(__file__).parents[2] / "examples"
BY_CAUSE, BY_CONDITION, CAUGHT, MISSED = "cause named", "condition named", "only caught", "missed"


class Bug(NamedTuple):
    set: str
    operator: str
    name: str
    edits: list[str]
    cause: str
    condition: tuple[str, ...] = ()


_LISTED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
BUGS = [
    Bug(title, operator, name, **details)
    for title, operators in _LISTED.items()
    for operator, bugs in operators.items()
    for name, details in bugs.items()
]


def kernels_with(edits):
    source = (EXAMPLES / "kernels.c").read_text()
    for right, wrong in zip(edits[::2], edits[1::2], strict=True):
        assert source.count(right) == 1, f"kernels.c must have {right!r} once"
        source = source.replace(right, wrong)
    return source


def compiled(folder, edits=(), flags=("-lm",)):
    """The example harness, built in `folder` with these edits to its kernels."""
    (folder / "kernels.c").write_text(kernels_with(edits))
    source = shutil.copy(EXAMPLES / "harness.c", folder)
    subprocess.run(["cc", "-O1", "-o", folder / "harness", source, *flags], check=True)
    return folder / "harness"


def _quietly(*words):
    with contextlib.redirect_stdout(io.StringIO()):
        return gradkernels(list(map(str, words)))


def report_on(bug, folder):
    """What `check --json` writes. Each case has its own process, in case the bug crashes it."""
    harness, cases = compiled(folder, bug.edits), folder / bug.operator
    if not cases.exists():
        _quietly("cases", bug.operator, "--output", cases)
    for case in cases.iterdir():
        subprocess.run([harness, case], capture_output=True, check=False)
    assert _quietly("check", cases, "--json", folder / "report.json") in (0, 1)
    return json.loads((folder / "report.json").read_bytes())


def outcome(bug, report):
    if set(report["counts"]) == {"right"}:
        return MISSED
    summary = next((it for it in report["summaries"] if it["verdict"] == "wrong"), {})
    causes, shared = summary.get("causes", {}), summary.get("shared", [])
    said = [it for case in report["cases"] for fault in case["faults"] for it in fault["likely"]]
    blamed = [it for it in said if re.search("precision|TF32", it)]
    if not all(re.search(bug.cause, it) for it in (*causes, *blamed)):
        return CAUGHT
    if causes:
        return BY_CAUSE
    has_it = bug.condition and any(re.fullmatch(bug.condition[0], it) for it in shared)
    is_exact = has_it and all(re.fullmatch("|".join(bug.condition), it) for it in shared)
    return BY_CONDITION if is_exact else CAUGHT


def counted(text=""):
    """For each set: its bugs, and how many are caught, explained, and explained by their cause."""
    found = {title: Counter() for title in _LISTED}
    with tempfile.TemporaryDirectory() as folder:
        for bug in (it for it in BUGS if text in f"{it.set} {it.operator} {it.name}"):
            report = report_on(bug, Path(folder))
            found[bug.set][word := outcome(bug, report)] += 1
            print(f"{word:17}{bug.set}, {bug.operator}: {bug.name}", flush=True)
            for it in report["summaries"]:
                print(f"{'':21}{it['count']} {it['verdict']}: {it['shared']} {it['causes']}")
    return {
        title: (it.total(), it.total() - it[MISSED], it[BY_CAUSE] + it[BY_CONDITION], it[BY_CAUSE])
        for title, it in found.items()
    }


if __name__ == "__main__":
    for title, counts in counted(*sys.argv[1:]).items():
        print("{}: {} planted, {} caught, {} explained, {} by their cause".format(title, *counts))
