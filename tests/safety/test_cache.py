"""The kernel cache can be raced, cut short, damaged, read-only or shared: results stay right."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import gradkernels
from gradkernels._cpu.jit import cache

with_modes = pytest.mark.skipif(os.name != "posix", reason="Windows has no owner and mode bits")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's folders")

_COUNTING = """
import logging

class Counter(logging.Handler):
    compiled = 0

    def emit(self, record):
        self.compiled += record.levelno == logging.DEBUG

logging.getLogger("gradkernels").addHandler(counter := Counter())
logging.getLogger("gradkernels").setLevel(logging.DEBUG)
"""
_POOL = "check_pooling()\nprint(counter.compiled)\n"


@pytest.fixture
def compiled(python, tmp_path):
    """Checks a call in a new process, and says how many functions that compiled."""

    def run(first="", **environment):
        environment = {"GRADKERNELS_CACHE_DIR": tmp_path} | environment
        return int(python(_COUNTING + first + _POOL, **environment).stdout)

    return run


@pytest.mark.stress
def test_eight_processes_start_cold_at_once(python, compiled, tmp_path):
    folder = tmp_path / "not" / "there"
    waiting = _COUNTING + "os.read(0, 1)\n" + _POOL
    processes = [python.start(waiting, GRADKERNELS_CACHE_DIR=folder) for _ in range(8)]
    for process in processes:
        os.write(process.stdin.fileno(), b"go")
    assert max(int(python.finish(process).stdout) for process in processes) > 0
    assert {path.suffix for path in folder.iterdir()} == {".o"}
    assert compiled(GRADKERNELS_CACHE_DIR=folder) == 0


def test_a_damaged_entry_reads_as_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADKERNELS_CACHE_DIR", str(tmp_path))
    entries = {name: cache.Entry(name, f"the IR of {name}") for name in ("one", "other")}
    for entry in entries.values():
        entry.write(bytes(range(200)))
    (path,), (other,) = (tmp_path.glob(f"{name}-*") for name in entries)
    whole = path.read_bytes()
    assert entries["one"].read() == bytes(range(200))
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [*(whole[:size] for size in range(len(whole))), *flipped, other.read_bytes()]:
        path.write_bytes(damaged)
        assert entries["one"].read() is None


def test_truncated_entries_are_compiled_again(compiled, tmp_path):
    count = compiled()
    whole = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path, data in whole.items():
        path.write_bytes(data[: len(data) // 2])
    assert compiled() == count > 0
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == whole


@pytest.mark.stress
def test_an_upgrade_compiles_only_what_changed(compiled, tmp_path, tmp_path_factory):
    count, site = compiled(), tmp_path_factory.mktemp("site")
    shutil.copytree(Path(gradkernels.__file__).parent, site / "gradkernels")
    path = os.pathsep.join([str(site), str(Path(__file__).parents[2])])
    assert compiled(PYTHONPATH=path) == 0
    source = site / "gradkernels" / "_cpu" / "jit" / "module.py"
    source.write_text(source.read_text().replace("nounwind", "nounwind nofree"))
    assert compiled(PYTHONPATH=path) == count
    assert compiled("import llvmlite.binding as b\nb.llvm_version_info = 99, 0, 0\n") == count


@pytest.mark.stress
def test_a_home_folder_shared_between_cpus(compiled):
    """The same name and vector width, and so the same IR, but one feature less."""
    lacking = """
import llvmlite.binding as llvm
features = llvm.get_host_cpu_features()
features[max(name for name in features if features[name])] = False
llvm.get_host_cpu_features = lambda: features
"""
    count = compiled()
    assert compiled(lacking) == count
    assert compiled(GRADKERNELS_ISA="generic") > 0
    assert compiled() == compiled(lacking) == compiled(GRADKERNELS_ISA="generic") == 0


@on_linux
def test_the_cache_is_private_and_in_the_home_folder(compiled, tmp_path):
    count = compiled(GRADKERNELS_CACHE_DIR="", XDG_CACHE_HOME="", HOME=tmp_path)
    folder = tmp_path / ".cache" / "gradkernels"
    assert len(list(folder.iterdir())) == count
    assert folder.stat().st_mode & 0o777 == 0o700


@on_linux
def test_a_tilde_is_the_home_folder_and_a_relative_xdg_folder_is_ignored(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GRADKERNELS_CACHE_DIR", "~/k")
    assert cache.folder() == tmp_path / "k"
    monkeypatch.delenv("GRADKERNELS_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache.folder().is_relative_to(tmp_path)


@with_modes
@pytest.mark.parametrize("flaw", ["group folder", "public folder", "public file", "another's"])
def test_code_that_others_could_have_written_is_not_loaded(monkeypatch, tmp_path, flaw):
    monkeypatch.setenv("GRADKERNELS_CACHE_DIR", str(tmp_path))
    (entry := cache.Entry("name", "IR")).write(b"code")
    (path,) = tmp_path.iterdir()
    assert entry.read() == b"code"
    if flaw == "another's":
        monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    else:
        (path if "file" in flaw else tmp_path).chmod(0o770 if "group" in flaw else 0o707)
    assert entry.read() is None


@with_modes
def test_a_folder_that_others_can_write_is_left_empty(compiled, tmp_path):
    tmp_path.chmod(0o777)
    assert compiled() > 0
    assert not list(tmp_path.iterdir())


_READ_ONLY = """
import errno

def refuse_writes(event, arguments):
    '''As a read-only file system does. Permission bits would not stop root.'''
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "os.rename"):
        raise OSError(errno.EROFS, "Read-only file system")

sys.addaudithook(refuse_writes)
"""


@pytest.mark.stress
def test_a_read_only_install_and_home_folder(compiled, tmp_path):
    count = compiled(_READ_ONLY)
    assert not list(tmp_path.iterdir())
    assert compiled() == count > 0
    assert compiled(_READ_ONLY) == 0


@pytest.mark.stress
def test_a_user_without_a_home_folder(compiled):
    homeless = "import pwd\ndel os.environ['HOME']\npwd.getpwuid = {}.__getitem__\n"
    check = "from gradkernels._cpu.jit import cache\nassert cache.folder() is None\n"
    assert compiled(homeless + check, GRADKERNELS_CACHE_DIR="", XDG_CACHE_HOME="", HOME="/") > 0


def test_a_long_compile_says_so_once(python, tmp_path):
    def notices(folder, quiet_seconds):
        code = f"""
        from gradkernels._cpu.jit import compiler
        compiler._QUIET_SECONDS = {quiet_seconds}
        check_pooling()
        """
        done = python(code, GRADKERNELS_CACHE_DIR=folder)
        assert not done.stdout
        return done.stderr.splitlines()

    assert notices(tmp_path / "short", 1e9) == []
    (notice,) = notices(tmp_path / "long", 0)
    assert f"compiling kernels for this CPU. They are kept in {tmp_path / 'long'}" in notice
    assert notices(tmp_path / "long", 0) == []
    (tmp_path / "file").touch()
    (notice,) = notices(tmp_path / "file" / "cache", 0)
    assert "GRADKERNELS_CACHE_DIR" in notice
