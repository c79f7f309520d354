"""Streams and CUDA graphs: the calls made to a stand-in for `torch.cuda`, then the real thing."""

import contextlib
import gc
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from gradkernels._core import dispatch, optional
from gradkernels._core.dtypes import DType
from gradkernels._gpu import chips, tables
from gradkernels._gpu.launch import Extent, TritonLaunch
from gradkernels._gpu.program import TritonProgram
from gradkernels._gpu.tables import Table
from tests.gpu import device
from tests.gpu.test_calls import every_kernel
from tests.support import storage
from tests.support.checks import assert_all_accurate, same_bits

TABLE_ADDRESS = 0x7000


@pytest.fixture
def cuda(monkeypatch):
    """The little of torch that tables and programs use, with no GPU behind it."""
    state = SimpleNamespace(stream=mock.Mock(), capturing=False, device=None, uploads=[])

    @contextlib.contextmanager
    def on(name):
        before, state.device = state.device, name
        yield
        state.device = before

    def from_numpy(values):
        def to(name, non_blocking):
            copy = mock.Mock(data_ptr=lambda: TABLE_ADDRESS)
            thread = threading.current_thread()
            state.uploads.append((values.tobytes(), name, non_blocking, thread, copy))
            return copy

        return SimpleNamespace(pin_memory=lambda: SimpleNamespace(to=to))

    fake = SimpleNamespace(
        cuda=SimpleNamespace(
            device=on,
            current_device=lambda: 0,
            get_device_properties=lambda name: state.cards[int(name[-1])],
            stream=contextlib.nullcontext,
            current_stream=lambda: state.stream,
            is_current_stream_capturing=lambda: state.capturing,
        ),
        from_numpy=from_numpy,
        version=SimpleNamespace(hip=None),
    )
    kinds = (8, "gfx90a"), (9, "gfx942:xnack-"), (7, "gfx1100")
    state.cards = [
        SimpleNamespace(major=n, minor=n % 2 * 5 * (n < 8), gcnArchName=name) for n, name in kinds
    ]
    for module in (chips, tables, optional):
        monkeypatch.setattr(module, "loaded_torch", lambda: fake)
    monkeypatch.setattr(tables, "_captured", set())
    monkeypatch.setattr(chips, "of", chips.of.__wrapped__)
    state.version = fake.version
    return state


def test_a_plan_is_for_the_chip_of_its_own_device(cuda):
    assert [chips.of(name).is_hopper for name in ("cuda:0", "cuda:1")] == [False, True]
    cuda.version.hip = "6.4"
    assert chips.of("cuda:0") == chips.of("cuda:1") == chips.MI300


@pytest.mark.parametrize(("hip", "kind"), [(None, "sm_75"), ("6.4", "gfx1100")])
def test_a_chip_that_the_kernels_do_not_fit_is_refused_by_name(cuda, hip, kind):
    cuda.version.hip = hip
    with pytest.raises(RuntimeError, match=f"need .* but cuda:2 is {kind}"):
        chips.of("cuda:2")


def test_a_missing_c_compiler_is_named(cuda):
    kernel = mock.MagicMock(arg_names=[])
    kernel.__getitem__.return_value.side_effect = RuntimeError("Failed to find C compiler.")
    with pytest.raises(RuntimeError, match="install gcc or clang"):
        TritonProgram("", "cuda:0", [TritonLaunch(kernel, 5, {})]).run([], 0)


def test_a_table_is_uploaded_once_without_blocking_and_outside_any_graphs_pool(cuda):
    table = Table([1, 2, 3], DType.INT32)
    assert [table.address("cuda:1") for _ in range(2)] == [TABLE_ADDRESS] * 2
    ((content, name, non_blocking, thread, _),) = cuda.uploads
    assert (content, name, non_blocking) == (np.int32([1, 2, 3]).tobytes(), "cuda:1", True)
    assert thread is not threading.current_thread()


def test_a_failed_upload_raises_in_the_caller(cuda):
    cuda.stream.record_event.side_effect = MemoryError("the card is full")
    with pytest.raises(MemoryError, match="the card is full"):
        Table([1], DType.INT32).address("cuda:0")


def test_a_table_is_uploaded_after_the_main_thread_has_returned():
    program = """
import atexit, threading
from unittest import mock
from gradkernels._core.dtypes import DType
from gradkernels._gpu import tables

tables.loaded_torch = tables.device_module = mock.MagicMock()
tables.is_capturing = lambda device: False

def upload():
    threading.main_thread().join()
    print(tables.Table([1], DType.INT32).address("cuda:0"))

threading.Thread(target=upload).start()
atexit.register(lambda: print(tables.Table([1], DType.INT32).address("cuda:0")))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["1", "1"], done.stderr


def test_another_stream_waits_for_the_upload_and_keeps_the_memory_from_being_reused(cuda):
    table, first, second = Table([1], DType.INT32), cuda.stream, mock.Mock()
    table.address("cuda:0")
    cuda.stream = second
    table.address("cuda:0")
    table.address("cuda:0")
    second.wait_event.assert_called_once_with(first.record_event.return_value)
    cuda.uploads[0][-1].record_stream.assert_called_with(second)


@pytest.mark.parametrize("captured", [False, True])
def test_a_table_outlives_its_plan_only_if_a_graph_reads_it(captured, cuda):
    table = Table([1], DType.INT32)
    table.address("cuda:0")
    cuda.stream, cuda.capturing = mock.Mock(), captured
    table.address("cuda:0")
    assert cuda.stream.wait_event.called != captured
    survivor = weakref.ref(table)
    del table
    gc.collect()
    assert (survivor() is not None) == captured


def test_a_first_use_under_capture_asks_for_a_warm_up(cuda):
    cuda.capturing = True
    with pytest.raises(RuntimeError, match="warm-up"):
        Table([1], DType.INT32).address("cuda:0")
    assert not cuda.uploads


def test_a_program_launches_on_its_own_device_with_the_addresses_it_is_given(cuda):
    seen = []
    kernel = mock.MagicMock(arg_names=[])
    kernel.__getitem__.return_value = lambda **keywords: seen.append((cuda.device, keywords))
    arguments = {
        "array_ptr": Extent(DType.FLOAT32, 64, slot=1),
        "scratch_ptr": Extent(DType.FLOAT32, 64, slot=None, offset=128),
        "table_ptr": Table([1], DType.INT32),
    }
    TritonProgram("", "cuda:1", [TritonLaunch(kernel, 5, arguments)]).run([0x1000, 0x2000], 0x3000)
    ((name, keywords),) = seen
    kernel.__getitem__.assert_called_once_with((5,))
    assert name == "cuda:1"
    assert [keywords[key].data_ptr() for key in arguments] == [0x2000, 0x3080, TABLE_ADDRESS]


needs_gpu = pytest.mark.skipif(device.DEVICE != "cuda", reason="needs a GPU")


def staged(case):
    """With a strided first input, so that the call has tables and a workspace."""
    return case.map(storage.sliced, [next(iter(case.arrays))])


@needs_gpu
@every_kernel
def test_the_host_never_waits_even_for_a_new_plan(make, triton_back_end):
    case = staged(make())
    moved = device.on_device(case)
    dispatch.forget_plans()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = moved.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_accurate(map(device.to_host, results), case.reference())


@needs_gpu
@every_kernel
def test_runs_on_the_current_stream(make, triton_back_end):
    case, stream = make(), torch.cuda.Stream()
    moved = device.on_device(case)
    moved.run()
    late = moved.map(torch.zeros_like)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        for name, tensor in late.arrays.items():
            tensor.copy_(moved[name])
        results = list(map(device.to_host, late.run()))
    assert_all_accurate(results, case.reference())


@needs_gpu
@every_kernel
def test_a_graph_replays_on_new_values_after_its_plan_is_evicted(make):
    moved, graph = device.on_device(staged(make())), torch.cuda.CUDAGraph()
    moved.run()
    with torch.cuda.graph(graph):
        results = moved.run()
    dispatch.forget_plans()
    gc.collect()
    litter = [torch.full((512,), 255, dtype=torch.uint8, device="cuda") for _ in range(256)]
    next(iter(moved.arrays.values())).mul_(2)
    graph.replay()
    assert same_bits(map(device.to_host, results), map(device.to_host, moved.run()))
    assert all((block == 255).all() for block in litter)


@needs_gpu
@every_kernel
def test_a_graph_is_captured_after_a_warm_up_on_another_stream(make, triton_back_end):
    """As PyTorch's manual has it: the capture's own stream has never met the plan's tables."""
    case, side, graph = staged(make()), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    moved = device.on_device(case)
    dispatch.forget_plans()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        moved.run()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        results = moved.run()
    graph.replay()
    assert_all_accurate(map(device.to_host, results), case.reference())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_kernel
def test_tensors_on_a_device_that_is_not_current(make, triton_back_end):
    case = staged(make())
    with torch.cuda.device(1):
        moved = device.on_device(case)
    with torch.cuda.device(0):
        for _ in "first call", "repeat":
            results = moved.run()
            assert torch.cuda.current_device() == 0
            assert {it.device.index for it in results if it is not None} == {1}
            assert_all_accurate(map(device.to_host, results), case.reference())
