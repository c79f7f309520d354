"""Profile `gradkernels bench` with Linux's perf, by compiled function. Takes bench's arguments.

The functions' object files go to ./profile, for objdump.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from gradkernels._cli.command import main as run_command
from gradkernels._cpu.jit import compiler

FOLDER = Path("profile")


def run_benchmark(arguments: list[str]) -> None:
    """Under perf: run the layers, then leave the names of the code where perf looks for them."""
    status = run_command(["bench", "--peers", "none", *arguments])
    with Path(f"/tmp/perf-{os.getpid()}.map").open("w") as names:
        for number, function in enumerate(compiler.loaded):
            path = FOLDER / f"{function.name}.{number}.o"
            path.write_bytes(function.code)
            names.write(f"{function.address:x} {len(function.code):x} {path}\n")
    sys.exit(status)


def profile(arguments: list[str]) -> None:
    if not shutil.which("perf"):
        sys.exit("perf is not installed; Debian's package is linux-perf")
    FOLDER.mkdir(exist_ok=True)
    samples = FOLDER / "perf.data"
    command = sys.executable, __file__, "--under-perf", *arguments
    if status := subprocess.call(["perf", "record", "--quiet", "-o", samples, *command]):
        sys.exit(status)
    report = ["perf", "report", "-i", samples, "--stdio", "--sort=symbol", "-F", "sample,symbol"]
    lines = [line.split() for line in subprocess.check_output(report, text=True).splitlines()]
    counts = {words[2]: int(words[0]) for words in lines if words[2:] and words[2].endswith(".o")}
    # These two measure the machine's limits.
    ours = {
        p: n for p, n in counts.items() if not Path(p).name.startswith(("MultiplyAdds", "Copy"))
    }
    for path, count in sorted(ours.items(), key=lambda item: -item[1]):
        print(f"{count / sum(ours.values()):6.1%}  {path}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--under-perf"]:
        run_benchmark(sys.argv[2:])
    else:
        profile(sys.argv[1:])
