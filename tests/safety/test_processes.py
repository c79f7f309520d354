"""Living in someone else's process: its threads, its children and its PyTorch."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.safety.layers import ALL_THREADED, DECLARED, FURTHER_THREADED, plans
from tests.support.checks import assert_all_accurate, same_bits, summary, threads
from tests.support.data import BFLOAT16, FLOAT32
from tests.support.examples import SMALL, THREADED

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")

_IN_A_CHILD = """
import faulthandler, signal

def in_a_child(action):
    if (child := os.fork()) == 0:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(120)  # Turns a deadlock into a failure.
        action()
        os._exit(0)
    return os.waitpid(child, 0)[1]
"""


@pytest.mark.stress
def test_the_threaded_calls_have_every_operator():
    assert {make().function for make in ALL_THREADED.values()} >= set(DECLARED.values())


@pytest.mark.stress
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("name", FURTHER_THREADED)
def test_the_same_bits_on_any_number_of_threads(name, dtype, layout):
    """tests/core/test_threads.py has each public operator's usual call."""
    case = FURTHER_THREADED[name](dtype, layout)
    expected = case.reference()
    for planned in [case, *plans(case)]:
        with threads(1):
            alone = planned.run()
        assert_all_accurate(alone, expected, context=summary(planned))
        for count in 2, 3, 7, 64:
            with threads(count):
                assert same_bits(planned.run(), alone), f"{count}: {summary(planned)}"


@pytest.mark.parametrize(
    ("makers", "layout"),
    [
        pytest.param([*THREADED.values(), *SMALL.values()], "first", id="public"),
        pytest.param(ALL_THREADED.values(), "first", id="all-first", marks=pytest.mark.stress),
        pytest.param(ALL_THREADED.values(), "last", id="all-last", marks=pytest.mark.stress),
    ],
)
def test_eight_threads_at_once_on_torchs_threads_and_on_our_own(makers, layout):
    cases = [make(layout=layout) for make in makers]
    expected = [case.run() for case in cases]
    together = threading.Barrier(8)

    def run_all(first):
        together.wait()
        order = [(first + i) % len(cases) for i in range(len(cases))]
        return [same_bits(cases[i].run(), expected[i]) for i in order]

    with ThreadPoolExecutor(8) as pool:
        assert all(map(all, pool.map(run_all, range(8))))
        with threads(5):
            assert all(map(all, pool.map(run_all, range(8))))


@pytest.mark.stress
def test_eight_threads_that_all_start_cold(python, tmp_path):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(8) as pool:
        print(len(list(pool.map(check_pooling, range(80, 112, 2)))))
    """
    assert python(code, GRADKERNELS_CACHE_DIR=tmp_path, GRADKERNELS_NUM_THREADS=3).stdout == "16"


def test_helper_threads_are_shared_among_callers(python):
    code = """
    import threading
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_pooling, [96] * 32))
    print(threading.active_count())
    """
    assert python(code, GRADKERNELS_NUM_THREADS=3).stdout == "3"


def test_a_call_works_where_no_thread_can_start(python):
    code = """
    import threading

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    threading.Thread.start = refuse
    print(len(check_pooling()), threading.active_count())
    """
    assert python(code, GRADKERNELS_NUM_THREADS=4).stdout == "1 1"


def test_a_call_works_while_the_interpreter_exits(python):
    code = """
    import atexit
    atexit.register(lambda: print(len(check_pooling())))
    """
    assert python(code, GRADKERNELS_NUM_THREADS=4).stdout == "1"


@needs_fork
def test_a_forked_child_and_its_parent_both_go_on(python):
    code = """
check_pooling()
print(in_a_child(lambda: os._exit(in_a_child(check_pooling) or len(check_pooling(100)) - 1)))
check_pooling()
"""
    assert python(_IN_A_CHILD + code, GRADKERNELS_NUM_THREADS=4).stdout == "0"


@needs_fork
@pytest.mark.stress
def test_a_forked_child_can_call_every_operator(python, layout):
    """First with no plan yet, then with the plans and workspace of a parent on OpenMP's threads."""
    code = f"""
import torch
from tests.safety.layers import ALL_THREADED
from tests.support.checks import assert_all_accurate

torch.set_num_threads(2)
torch.ones(1 << 20).exp()
cases = [make(layout="{layout}") for make in ALL_THREADED.values()]
expected = [case.reference() for case in cases]

def check_all():
    for case, wanted in zip(cases, expected):
        assert_all_accurate(case.run(), wanted, context=case.function.__name__)

for _ in range(2):
    print(in_a_child(check_all), flush=True)
    check_all()
"""
    done = python(_IN_A_CHILD + code, GRADKERNELS_NUM_THREADS=2)
    assert done.stdout.split() == ["0", "0"], done.stderr


@needs_fork
def test_a_child_forked_while_another_thread_compiles(python, tmp_path):
    code = """
import threading
from gradkernels._cpu.jit import compiler

check_pooling()
began, assemble = threading.Event(), compiler.object_code
compiler.object_code = lambda *arguments: began.set() or assemble(*arguments)
x = normal(2, 8, 5, 5) + 2
other = threading.Thread(target=check, args=("group_norm_swish", x, None, None, 2))
other.start()
began.wait()
print(in_a_child(lambda: check_pooling(100)))
other.join()
"""
    done = python(_IN_A_CHILD + code, GRADKERNELS_CACHE_DIR=tmp_path)
    assert done.stdout == "0", done.stderr


@needs_fork
@pytest.mark.stress
def test_children_of_a_process_whose_openmp_threads_have_run(python):
    """OpenMP hangs in such a child, whether the kernels were first used before the fork or not."""
    code = """
import torch

class Checks(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return len(check_pooling(96 + 2 * index))

if __name__ == "__main__":
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    print(in_a_child(check_pooling))
    check_pooling()
    print(in_a_child(check_pooling))
    for method in "fork", "spawn":
        options = {"num_workers": 1, "multiprocessing_context": method, "timeout": 600}
        print(sum(torch.utils.data.DataLoader(Checks(), **options)).item())
"""
    assert python(_IN_A_CHILD + code, GRADKERNELS_NUM_THREADS=2).stdout.split() == list("0044")


@pytest.mark.parametrize(
    "first", [pytest.param("import torch", marks=pytest.mark.stress), "import gradkernels"]
)
def test_torch_is_left_as_it_was_in_either_import_order(python, first):
    code = """
    from tests.safety.standalone import *
    environment = dict(os.environ)
    before = check_pooling()
    assert dict(os.environ) == environment
    import torch

    def state():
        # Large enough to be shared among torch's threads, each of which has its own modes.
        tiny, one = torch.ones(1 << 18, dtype=torch.int32).view(torch.float32), torch.ones(1 << 18)
        flushing = (tiny * one).view(torch.int32).sum().item()
        rounding = [(a * one + b * 2.0**-25).unique().tolist() for a in (1, -1) for b in (1, -1)]
        return (
            torch.get_num_threads(), torch.get_num_interop_threads(), flushing, rounding,
            np.geterr(), torch.get_default_dtype(), torch.is_grad_enabled(),
            torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled,
            torch.get_rng_state().tolist(), signal.getsignal(signal.SIGINT),
        )

    for count, flush in (2, False), (3, True):
        torch.set_num_threads(count)
        torch.set_flush_denormal(flush)
        found = state()
        import gradkernels.torch
        for ours in count, 1, 4:
            gk.set_num_threads(ours)
            assert (check_pooling()[0] == before[0]).all()
            x = torch.ones(2, 16, 96, 96, requires_grad=True)
            gradkernels.torch.avg_pool2d(x, 2).sum().backward()
            print(state() == found)
    """
    assert python(code, prelude=f"import os, signal\n{first}\n").stdout.split() == ["True"] * 6


def test_a_call_works_while_another_thread_is_importing_torch(python):
    code = """
    import types
    sys.modules["torch"] = types.ModuleType("torch")  # As it is before its first line has run.
    print(gk.get_num_threads(), len(check_pooling()))
    """
    assert python(code, OMP_NUM_THREADS=3).stdout == "3 1"
