"""Run the accelerator's tests and the benchmark on whatever card is present, and write one report.

It takes ten minutes at most, unless it is given more. A part that runs out of time is stopped, and
what it found is kept. Whole networks come last, and race for as long as the time lasts.
Nothing is installed or sent anywhere. The report names the card and the packages' versions, and
has neither the machine's name nor the user's folders.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]

PACKAGES = "torch", "numpy", "ml_dtypes", "llvmlite", "platformdirs", "rich", "pytest"

FIND_CARD = """import torch
print(*(k for k in ("cuda", "npu") if hasattr(torch, k) and getattr(torch, k).is_available()))"""

STOPPED = "stopped when its time was up"

MOST_LINES = 400
"""Of each part's output. The last are kept."""


class Part(NamedTuple):
    title: str
    arguments: list[str]
    """For Python."""
    seconds: float
    """Its share of ten minutes."""
    may_stop: bool = False
    """Whether it is expected to run out of time. It then also gets what earlier parts have left."""


def parts_for(card: str) -> list[Part]:
    """The most telling first. Compiling takes most of the tests' time, so workers help."""
    workers = ["-n", "auto", "--maxprocesses=8"] if importlib.util.find_spec("xdist") else []
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *workers]
    first = [f"tests/gpu/test_{name}.py" for name in ("calls", "streams", "chips")]
    first += "tests/torch/test_on_a_card.py", "tests/torch/test_trials.py"
    values = "normalisation", "norm_kinds", "resampling", "max_pooling", "convolution", "sizes"
    rest = [f"tests/gpu/test_{name}.py" for name in values]
    peers = "eager,deterministic" if card == "cuda" else "eager"
    bench = ["-m", "gradkernels", "bench", "--quick", "--device", card, "--peers", peers]
    parts = [
        Part("Calls, streams and graphs", [*pytest, *first], 100),
        Part("Benchmark", [*bench, "--dtypes", "bfloat16"], 70),
        Part("Values", [*pytest, *rest], 90),
    ]
    if card != "cuda":
        return [part._replace(seconds=part.seconds * 1.9) for part in parts]
    race = ["-m", "gradkernels", "bench", "gpu-training", "--device", card, "--layouts", "first"]
    race += "--peers", "eager,compile"
    if not all(map(importlib.util.find_spec, ("monai", "diffusers"))):
        race += "--layer", "ResNet-50"  # The one network that needs neither.
    return [
        *parts,
        Part("Benchmark with TF32", [*bench, "conv-3x3x3", "conv-general", "--tf32"], 30),
        Part("Networks, by enable and fuse", race, 130, may_stop=True),
        Part("Networks, by the back end", [*race, "--route", "compile"], 70, may_stop=True),
    ]


def run(part: Part) -> tuple[str, str]:
    """The verdict, and the output."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        command = [sys.executable, "-u", *part.arguments]
        child = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            verdict = "FAILED" if child.wait(part.seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = STOPPED if part.may_stop else "ran out of time"
        finally:
            stop(child)
        output.seek(0)
        return verdict, "".join(output.readlines()[-MOST_LINES:]).strip()


def stop(child: subprocess.Popen) -> None:
    """Gently first, since pytest then prints what it has found."""
    for number in signal.SIGINT, signal.SIGKILL:
        deadline = time.monotonic() + 8
        if child.poll() is None:
            os.killpg(child.pid, number)
        while child.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)


def anonymous(text: str) -> str:
    for folder, name in (sys.prefix, "<python>"), (ROOT, "."), (Path.home(), "~"):
        text = text.replace(f"{folder}/", f"{name}/")
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--output", type=Path, default=Path("device-report.md"), metavar="FILE")
    parser.add_argument("--minutes", type=int, default=10, help="all networks may need 60")
    path, minutes = (given := parser.parse_args()).output, given.minutes
    if minutes < 10:
        parser.error(f"--minutes must be at least 10, got {minutes}")
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        parser.error(f"{sys.executable} lacks packages: run `pip install {' '.join(missing)}`")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        parser.error(f"--output must name a file in a folder that you can write, got {path}")
    verdict, said = run(Part("", ["-c", FIND_CARD], 30))
    card = next((word for word in said.split()[-2:] if word in ("cuda", "npu")), None)
    text, verdicts = "# gradkernels on an accelerator\n", []
    if card is None:
        text += f"\nPyTorch finds no GPU and no NPU, so nothing was tested. {said}\n"
    deadline = time.monotonic()
    for part in (
        Part("Machine", ["-m", "gradkernels", "info"], 30),
        *(parts_for(card) if card else []),
    ):
        print(f"{part.title} ...", end=" ", flush=True)
        share = part.seconds * minutes / 10
        deadline = max(deadline, time.monotonic()) + share
        seconds = deadline - time.monotonic() if part.may_stop else share
        verdict, said = run(part._replace(seconds=seconds))
        print(verdict)
        verdicts.append(verdict)
        text += f"\n## {part.title}: {verdict}\n\n````text\n{said}\n````\n"
        path.write_text(anonymous(text), encoding="utf-8")
    print(f"The report is in {path}." if card else f"PyTorch finds no card. {path} says so.")
    return int(card is None or any(verdict not in ("passed", STOPPED) for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
