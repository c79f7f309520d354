"""`gradkernels run` and `GRADKERNELS_ENABLE`, on real processes."""

import functools
import os
import re
import signal
import subprocess
import sys

import pytest
import torch

import gradkernels.torch as gkt
from gradkernels._cli import main, process

RUN = [sys.executable, "-m", "gradkernels", "run"]
PYTHON = [sys.executable, "-c"]

posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX's signals")
both_ways = pytest.mark.parametrize("flags", [[], ["--report"]], ids=["plain", "report"])


def finished(*command, stdin=b"", **variables):
    environment = os.environ | variables
    return subprocess.run(command, input=stdin, env=environment, capture_output=True, timeout=300)


@both_ways
def test_arguments_streams_and_status_pass_through(flags, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.greeting = 'hello'")
    words = ["--report", "--", "-h", "a b", "", "$HOME;*", "é", "--version"]
    code = """import sys
print(ascii(sys.argv[1:]), sys.stdin.buffer.read(), greeting, "torch" in sys.modules)
sys.exit(7)"""
    done = finished(*RUN, *flags, *PYTHON, code, *words, stdin=b"\0\xff", PYTHONPATH=str(tmp_path))
    assert done.stdout.decode().strip() == f"{words!a} b'\\x00\\xff' hello False"
    assert done.returncode == 7
    assert (b"no process computed" in done.stderr) if flags else not done.stderr


@posix
@both_ways
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_command_and_ends_the_launcher_alike(flags, number):
    code = f"""import signal as s, time
def stop(number, _):
    print("got", flush=True), s.signal(number, s.SIG_DFL), s.raise_signal(number)
s.signal({number}, stop)
print(flush=True), time.sleep(200)"""
    command = [*RUN, *flags, *PYTHON, code]
    heed = functools.partial(signal.signal, number, signal.SIG_DFL)  # A background job ignores one.
    options = {"stdout": subprocess.PIPE, "start_new_session": True, "preexec_fn": heed}
    with subprocess.Popen(command, **options) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(number)
        assert (launcher.stdout.read(), launcher.wait()) == (b"got\n", -number)


@posix
@both_ways
def test_a_closed_pipe_ends_the_command_quietly(flags):
    done = finished(*RUN, *flags, "--", "sh", "-c", "kill -PIPE $$; echo survived")
    assert (done.stdout, done.returncode) == (b"", -signal.SIGPIPE)


@both_ways
def test_killing_the_launcher_kills_the_command(flags):
    code = "import time; print(flush=True), time.sleep(60), print('survived')"
    with subprocess.Popen([*RUN, *flags, *PYTHON, code], stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        launcher.kill()
        assert launcher.stdout.read() == b""


def test_the_report_is_in_its_file_when_the_launcher_ends(tmp_path):
    with (tmp_path / "log").open("wb") as log:
        subprocess.run([*RUN, "--report", *PYTHON, "import os; os._exit(1)"], stderr=log)
    assert "no process computed" in (tmp_path / "log").read_text()


@both_ways
def test_a_command_that_cannot_start_gets_one_line(flags, tmp_path):
    (script := tmp_path / "script.bat").write_text("echo started")
    for command, status in ("no such\ncommand", 127), (str(script), 126):
        done = finished(*RUN, *flags, command)
        assert (done.returncode, done.stdout) == (status, b"")
        (line,) = done.stderr.decode().splitlines()
        assert repr(command) in line


@pytest.mark.parametrize(
    ("words", "variable", "message"),
    [
        (["--report"], "UNRELATED", "name a command"),
        (["true"], "TORCH_DEVICE_BACKEND_AUTOLOAD", "unset it"),
        (["true"], "GRADKERNELS_WINOGRAD", "must be 0 or 1"),
    ],
)
def test_mistakes_are_named_before_anything_runs(words, variable, message, monkeypatch, capsys):
    monkeypatch.setenv(variable, "no")
    monkeypatch.setattr(process, "become", None)
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err


PROGRAM = """
import atexit, multiprocessing, os, sys
atexit.register(lambda: torch.ones(2).sum() == 2 or os._exit(9))
import torch

def pool(dtype=torch.float32):
    return torch.nn.functional.avg_pool3d(torch.full((2, 8, 16, 16, 16), 3, dtype=dtype), 2)

def leave_abruptly():
    pool()
    os._exit(0)

if __name__ == "__main__":
    assert not {"llvmlite", "ml_dtypes", "torch._dynamo", "triton"} & set(sys.modules)
    torch.set_num_threads(1)
    assert (pool() == 3).all() and (pool(torch.float64) == 3).all()
    x = torch.rand(300, 300, requires_grad=True)
    (x @ x).sort().values.sum().backward()
    torch.nn.functional.silu(x.repeat(4, 4), inplace=True).sum().backward()
    assert ((x.half() * 2.5 + 1).dtype, (torch.arange(3) // 2).tolist()) == (torch.half, [0, 0, 1])
    whole = torch.arange(1, 4, dtype=torch.uint8)
    assert ((whole % 2).tolist(), (whole & 2).tolist()) == ([1, 0, 1], [0, 2, 2])
    assert torch.jit.trace(lambda t: t * 2, whole)(whole).tolist() == [2, 4, 6]
    for _ in range(2):
        assert torch.func.grad(lambda t: (t * 1.5).sum())(torch.ones(2)).tolist() == [1.5, 1.5]
    for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
        child = multiprocessing.get_context(method).Process(target=leave_abruptly)
        child.start(), child.join()
        print(child.exitcode)
"""


def test_the_report_adds_up_all_processes(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = finished(*RUN, "--report", sys.executable, tmp_path / "program.py")
    report, count = done.stderr.decode(), 1 + len(done.stdout.split())
    assert (done.returncode, set(done.stdout.split())) == (0, {b"0"}), report
    for line in [
        f"gradkernels: summed over {count} processes",
        rf"avg_pool3d +gradkernels +{count} +[\d.]+",
        r"avg_pool3d +PyTorch +1 +[\d.]+ +float64",
        r"mm +3 +[\d.]+",
        r"sort +1 +[\d.]+",
        r"silu_ +1 +[\d.]+",
        r"silu_backward +1 +[\d.]+",
        r"compiling +\d+ +[\d.]+",
    ]:
        assert re.search(f"^{line}$", report, re.MULTILINE), (line, report)
    assert "Error" not in report
    assert "avg_pool3d" not in report.partition("not covered")[2]


def test_the_variable_works_whichever_package_is_imported_first():
    code = """import gradkernels.torch as gkt, torch
with gkt.enable(): pass
torch.nn.functional.avg_pool3d(torch.ones(2, 8, 16, 16, 16), 2)
print(gkt.report().count("avg_pool3d"))"""
    done = finished(*PYTHON, code, GRADKERNELS_ENABLE="1")
    assert (done.stdout.strip(), done.stderr) == (b"1", b"")


@pytest.mark.parametrize(
    "first", ["torch", pytest.param("torch.utils.flop_counter", marks=pytest.mark.stress)]
)
def test_the_flop_counter_and_triton_wait_until_the_program_imports_them(first):
    code = f"""import sys, {first}, gradkernels.torch as gkt
print("triton" in sys.modules, "torch.utils.flop_counter" in sys.modules)
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    gkt.conv2d(torch.ones(1, 2, 5, 5), torch.ones(4, 2, 3, 3))
print(*counter.get_flop_counts()["Global"], counter.get_total_flops())"""
    done = finished(*PYTHON, code)
    loaded, counted = done.stdout.decode().splitlines()
    assert first != "torch" or loaded == "False False"
    assert re.fullmatch(rf"gradkernels\.\w+ {2 * 4 * 9 * 2 * 9}", counted)


@pytest.mark.parametrize("value", ["", "0", "yes"])
def test_other_values_load_nothing_and_stop_nothing(value):
    code = "import _gradkernels_hook as h, sys; h.start(); print('gradkernels' in sys.modules)"
    done = finished(*PYTHON, code, GRADKERNELS_ENABLE=value)
    assert done.stdout.strip() == b"False"
    assert (b"must be 0 or 1, got 'yes'" in done.stderr) == (value == "yes")


def test_the_report_in_python_can_show_times():
    with gkt.enable():
        torch.nn.functional.avg_pool3d(torch.ones(2, 8, 16, 16, 16), 2)
    assert re.search(r"avg_pool3d +gradkernels +1 +\d+\.\d+\n", str(gkt.report(times=True)))
    assert "seconds" not in str(gkt.report())


def test_a_program_may_still_choose_pytorchs_instructions_after_importing_it():
    code = """import os, torch
os.environ["ATEN_CPU_CAPABILITY"] = "default"
print(torch.backends.cpu.get_cpu_capability())"""
    assert finished(*PYTHON, code, GRADKERNELS_ENABLE="1").stdout == finished(*PYTHON, code).stdout
