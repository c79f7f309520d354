"""What a command and its caller see of each other through the launcher, on Linux."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read Linux's /proc")

RUN = [sys.executable, "-m", "gradkernels", "run"]
REPORT = [*RUN, "--report"]
both_ways = pytest.mark.parametrize("launcher", [RUN, REPORT], ids=["plain", "report"])

ECHO = """
import os, signal
heard = signal.valid_signals() - {signal.SIGTSTP}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
signal.signal(signal.SIGTSTP, signal.SIG_DFL)
print(os.getpid(), flush=True)
while heard_one := signal.sigtimedwait(heard, 60):  # The limit turns a hang into a failure.
    print(heard_one.si_signo, flush=True)
"""
"""A command that prints its id, and then the number of each signal."""


class Job:
    """`ECHO` under `--report`, in a process group of its own."""

    def __init__(self, process):
        self.process, self.launcher = process, process.pid
        self.command = self.read()

    def read(self):
        return int(self.process.stdout.readline())

    def heard(self):
        """The signals that have arrived, up to one that is sent now to mark the end."""
        os.kill(self.launcher, signal.SIGRTMAX)
        return list(iter(self.read, signal.SIGRTMAX))


@pytest.fixture
def job():
    command = [*REPORT, sys.executable, "-c", ECHO]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as process:
        try:
            yield Job(process)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for_state(process, letters):
    """The limit only turns a hang into a failure."""
    for _ in range(6000):
        if Path(f"/proc/{process}/stat").read_text().rpartition(")")[2][1] in letters:
            return
        time.sleep(0.01)
    pytest.fail(f"the process never reached the state {letters}")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(job, send):
    others = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGCHLD, signal.SIGRTMAX}
    for number in signal.valid_signals() - others:
        send(job.launcher, number)
        assert (job.read(), job.heard()) == (number, [])


def test_a_burst_of_signals_to_the_group_is_not_repeated(job):
    for _ in range(200):
        os.killpg(job.launcher, signal.SIGTERM)
        assert job.read() == signal.SIGTERM
    assert job.heard() == []


@pytest.mark.parametrize("number", [signal.SIGTSTP, signal.SIGSTOP])
def test_both_stop_and_continue_whichever_is_told_to(job, number):
    for target in job.launcher, -job.launcher, job.command:
        os.kill(target, number)
        assert os.WSTOPSIG(os.waitpid(job.launcher, os.WUNTRACED)[1]) == number
        wait_for_state(job.command, "T")
        os.kill(target, signal.SIGCONT)
        assert (job.read(), job.heard()) == (signal.SIGCONT, [])


@pytest.mark.parametrize("victim", ["launcher", "command"])
def test_a_stopped_job_can_be_killed(job, victim):
    os.kill(-job.launcher if victim == "launcher" else job.command, signal.SIGSTOP)
    wait_for_state(job.launcher, "T")
    os.kill(getattr(job, victim), signal.SIGKILL)
    job.process.communicate(timeout=60)
    assert job.process.returncode == -signal.SIGKILL


def test_ctrl_c_in_a_terminal_arrives_once():
    keyboard, terminal = os.openpty()
    login = f"import os, sys; os.login_tty({terminal}); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", login, *REPORT, sys.executable, "-c", f"input()\n{ECHO}"]
    with subprocess.Popen(command, pass_fds=[terminal]) as process, open(keyboard, "rb") as screen:  # noqa: PTH123
        try:
            os.write(keyboard, b"typed\n")
            screen.readline(), screen.readline()
            os.write(keyboard, b"\3")
            assert int(screen.readline().replace(b"^C", b"")) == signal.SIGINT
            process.send_signal(signal.SIGRTMAX)
            assert int(screen.readline().replace(b"^C", b"")) == signal.SIGRTMAX
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            os.close(terminal)


@both_ways
def test_ignored_and_blocked_signals_stay_so(launcher):
    caller = "env", "--ignore-signal=CHLD,HUP,INT,TSTP", "--block-signal=USR1,TERM"
    command = "sed", "-nE", "/^Sig(Blk|Ign)/p; $q3", "/proc/self/status"
    ours, alone = (
        subprocess.run([*caller, *it, *command], capture_output=True) for it in (launcher, [])
    )
    assert (ours.stdout, ours.returncode) == (alone.stdout, 3)


@both_ways
@pytest.mark.parametrize(
    "locale",
    [
        {},
        *(
            pytest.param({it: "C"}, marks=pytest.mark.stress)
            for it in ("LANG", "LC_CTYPE", "LC_ALL")
        ),
    ],
    ids=str,
)
def test_the_environment_gains_only_our_variables(launcher, locale):
    given = {it: os.environ[it] for it in ("PATH", "PYTHONPATH") if it in os.environ}
    given |= locale | {"ODD": "a=\udcff\n"}
    found = subprocess.run([*launcher, "env", "-0"], env=given, capture_output=True).stdout
    entries = [it for it in os.fsdecode(found).split("\0")[:-1] if "GRADKERNELS_" not in it[:13]]
    assert entries == [f"{name}={value}" for name, value in given.items()]


@both_ways
def test_a_script_needs_no_first_line_and_has_the_callers_files(launcher, tmp_path):
    (script := tmp_path / "script").write_text('ls /proc/$$/fd >"$1"; exit 3')
    script.chmod(0o755)
    for prefix, name in (launcher, "ours"), ([], "alone"):
        caller = "sh", "-c", 'exec "$@" <&- >&- 7</dev/null', "sh"
        assert subprocess.run([*caller, *prefix, script, tmp_path / name]).returncode == 3
    assert (tmp_path / "ours").read_text() == (tmp_path / "alone").read_text()


def test_a_reader_notices_when_the_command_closes_its_output():
    command = [*REPORT, "sh", "-c", "exec >&-; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.read() == b""
