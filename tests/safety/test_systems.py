"""Containers, CPUs with two kinds of core, macOS and Windows: the real one, or its answers."""

import ctypes
import os
from types import SimpleNamespace

import pytest

import gradkernels as gk
from gradkernels._core import cores, limits, settings


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts this process into a mock cgroup on a host with 64 cores."""
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "count", lambda: 64)
    monkeypatch.setitem(settings.chosen, "threads", None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("GRADKERNELS_NUM_THREADS", raising=False)
    settings._quota.cache_clear()
    yield lambda membership, files: write(tmp_path, {"membership": membership, **files})
    settings._quota.cache_clear()


def version_1(quota):
    return {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize("of_torch", [None, 64])
@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/one", {"pod/cpu.max": "200000 50000", "pod/one/cpu.max": "800000 100000"}, 4),
        ("3:cpu,cpuacct:/docker/unseen\n2:cpuset:/\n0::/", version_1(200000), 2),
        ("1:cpu:/", version_1(-1), 64),
        ("0::/", {"cpu.max": "5 0"}, 64),
        ("", {}, 64),
    ],
)
def test_the_default_thread_count_keeps_within_a_quota(
    container, monkeypatch, of_torch, membership, files, expected
):
    monkeypatch.setattr(settings, "torch_threads", lambda: of_torch)
    container(membership, files)
    assert gk.get_num_threads() == expected


def test_a_count_that_was_asked_for_may_pass_the_quota(container, monkeypatch):
    monkeypatch.setattr(settings, "torch_threads", lambda: None)
    container("0::/", {"cpu.max": "200000 100000"})
    for count, variable in enumerate(["OMP_NUM_THREADS", "GRADKERNELS_NUM_THREADS"], 5):
        monkeypatch.setenv(variable, str(count))
        assert gk.get_num_threads() == count
    gk.set_num_threads(9)
    assert gk.get_num_threads() == 9


@pytest.mark.parametrize(("of_openmp", "expected"), [(1, 2), (2, 2), (8, 8), (100, 64)])
def test_torch_passes_the_quota_only_as_far_as_was_asked(
    container, monkeypatch, of_openmp, expected
):
    monkeypatch.setattr(settings, "torch_threads", lambda: 64)
    monkeypatch.setenv("OMP_NUM_THREADS", str(of_openmp))
    container("0::/", {"cpu.max": "200000 100000"})
    assert gk.get_num_threads() == expected


def cpu(number, kibibytes, sharers, siblings, capacity=None):
    files = {
        "cache/index2/size": f"{kibibytes}K",
        "cache/index2/shared_cpu_map": sharers,
        "topology/thread_siblings": siblings,
    } | ({"cpu_capacity": capacity} if capacity else {})
    return {f"cpu{number}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("files", "kibibytes"),
    [
        pytest.param(cpu(0, 1280, "01,00000001", "01,00000001"), 1280, id="two threads a core"),
        pytest.param(cpu(0, 2048, "f", "1"), 512, id="four cores a cache"),
        pytest.param(
            cpu(0, 4096, "0f", "01", 500) | cpu(4, 12288, "f0", "10", 1024), 3072, id="slow first"
        ),
        pytest.param({"cpu0/cache/index2/size": "2048K"}, 2048, id="no sharers named"),
        pytest.param({}, 0, id="silent"),
    ],
)
def test_linux_gives_a_fast_cores_share_of_its_cache(tmp_path, monkeypatch, files, kibibytes):
    write(tmp_path, files)
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    assert cores._cache_on_linux() == kibibytes << 10


def test_apple_silicon_counts_its_performance_cores(monkeypatch):
    answers = {
        b"hw.perflevel0.logicalcpu": ctypes.c_uint32(8),
        b"hw.perflevel0.l2cachesize": ctypes.c_uint32(12 << 20),
        b"hw.perflevel0.cpusperl2": ctypes.c_uint32(4),
        b"hw.l2cachesize": ctypes.c_uint64(4 << 20),
    }

    def sysctlbyname(name, value, *_):
        ctypes.memmove(value, bytes(answers[name]), ctypes.sizeof(answers[name]))

    monkeypatch.setattr(cores, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(cores, "os", SimpleNamespace(cpu_count=lambda: 10))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert (cores.count(), cores.cache_bytes()) == (8, 3 << 20)


def test_this_system_tells_its_memory_and_cores():
    assert 1 << 30 < limits._physical_bytes() < 1 << 46
    assert 1 <= cores.count() <= os.cpu_count()


def test_the_kernels_borrow_torchs_threads_and_start_none(python):
    code = """
    import ctypes, threading, torch
    from gradkernels._cpu import teams
    torch.set_num_threads(3)
    check_pooling()
    team, numbers = teams.torch_team(3), []
    number = ctypes.CFUNCTYPE(ctypes.c_int)(team.thread_number)
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda p: numbers.append(p + number()))
    given = (1, 1, work, 10) if team.takes_kernel_third else (work, 10, 3, 0)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(team.fork)(*given)
    print(sorted(numbers), threading.active_count())
    """
    assert python(code, OMP_NUM_THREADS=3).stdout == "[10, 11, 12] 1"


def test_the_command_writes_utf_8_whatever_the_code_page(python):
    code = "from gradkernels._cli import main; sys.exit(main(['info']))"
    assert " × float32" in python(code, PYTHONIOENCODING="cp437").stdout
