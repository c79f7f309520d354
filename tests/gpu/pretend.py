"""A device "npu" whose memory is the host's, through PyTorch's hooks for outside back ends.

Those hooks cannot be undone, so each of this module's scenes runs in a process of its own:

    python -m tests.gpu.pretend SCENE
"""

import contextlib
import ctypes
import functools
import sys
import timeit
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils import backend_registration, dlpack

import gradkernels.torch  # noqa: F401
from gradkernels import aclnn
from gradkernels._core.arrays import Allocator
from gradkernels._gpu import chips, queue
from tests.gpu import compiling, interpreter
from tests.gpu.test_calls import TINY
from tests.support.checks import assert_all_accurate
from tests.support.data import to_torch

_CPU, _OUTSIDE = 1, 12
"""DLPack's numbers for the devices."""


def _relabelled(tensor, kind):
    capsule, find = dlpack.to_dlpack(tensor), ctypes.pythonapi.PyCapsule_GetPointer
    find.restype, find.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    ctypes.c_int32.from_address(find(capsule, b"dltensor") + 8).value = kind
    return dlpack.from_dlpack(capsule)


def on_npu(tensor):
    return _relabelled(tensor, _OUTSIDE)


def on_host(tensor):
    return _relabelled(tensor, _CPU)


class Stream:
    device = "npu:0"

    def record_event(self):
        return self

    def wait_event(self, event):
        pass


class Npu(backend_registration._DummyBackendModule):
    """What the library asks of `torch.npu`."""

    Stream, current = Stream, Stream()

    def current_stream(self):
        return self.current

    def device(self, name):
        return contextlib.nullcontext()

    def stream(self, stream):
        return mock.patch.object(self, "current", stream)


def install():
    backend_registration._setup_privateuseone_for_python_backend("npu", Npu())
    library = torch.library.Library("aten", "IMPL")
    kernels = {
        "empty_strided": lambda size, steps, dtype, **_: on_npu(
            torch.empty_strided(size, steps, dtype=dtype)
        ),
        "empty.memory_format": lambda size, dtype, **_: on_npu(torch.empty(size, dtype=dtype)),
        "_copy_from": lambda source, result, *_: on_host(result).copy_(source) is None or result,
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None
    return library


def placed(case):
    names = [*case.arrays, *{"indices"} & set(case.arguments)]
    return case.map(lambda array: on_npu(to_torch(array)), names)


def reaching_the_kernels():
    """Functions and aclnn, on the interpreter, with the 910B's plans and a grid of 2 programs."""
    launched, chips.ASCEND_910B = [], chips.ASCEND_910B._replace(most_programs=2)

    def noting(kernel, programs, keywords, launch=queue._launched):
        launched.append((programs, torch.npu.current_stream(), keywords["multibuffer"]))
        return launch(kernel, programs, keywords)

    queue._launched = noting
    with interpreter.interpreting():
        for make in TINY.values():
            results = placed(case := make()).run()
            assert {result.device.type for result in results if result is not None} == {"npu"}
            assert_all_accurate(
                [it if it is None else on_host(it) for it in results], case.reference()
            )
        assert {it[1:] for it in launched} == {(Npu.current, False)}
        assert max(it[0] for it in launched) == 2
        launched.clear()
        dy, x, dx = (on_npu(torch.ones(1, 2, side, side, side)) for side in (2, 4, 4))
        window = [2] * 3, [2] * 3, [0] * 3, False, True, 0
        size, executor = aclnn.aclnnAvgPool3dBackwardGetWorkspaceSize(dy, x, *window, dx)
        workspace = torch.empty(size + 1, dtype=torch.uint8, device="npu")
        aclnn.aclnnAvgPool3dBackward(workspace, size, executor, stream := Stream())
        assert (on_host(dx) == 1 / 8).all()
        assert {it[1] for it in launched} == {stream}


class Driver(compiling._AbsentDriver):
    """Triton compiles for an H100 and goes through its own launch path, which ends in `launch`."""

    launch = None
    utils = SimpleNamespace(
        load_binary=lambda *_: (0, 0, 0, 0, 1024),
        get_device_properties=lambda _: {"max_shared_mem": 1 << 20},
        unload_module=lambda _: None,
    )

    def launcher_cls(self, source, metadata):
        return lambda *arguments: Driver.launch(source.name, *arguments[:3], *arguments[9:])


def _as_an_h100(launch):
    Driver.launch, chips.ASCEND_910B = launch, chips.H100
    triton.runtime.driver.set_active(Driver("sm_90"))


def repeating_launches():
    """A repeated call launches what Triton's own path would, on that call's addresses.

    A grid has one program here, so that larger ones take several launches.
    """
    seen = []
    _as_an_h100(
        lambda *given: seen.append([getattr(it, "data_ptr", lambda it=it: it)() for it in given])
    )
    chips.ASCEND_910B = chips.H100._replace(most_programs=1)
    for name in "filter gradient", "resizing gradient", "norm gradient":
        calls = [placed(TINY[name]()).describe() for _ in range(2)]
        (binding, first, _), (_, second, _) = prepared = [call.prepare() for call in calls]
        shifted = [address and address + 4 for address in second]
        for addresses, is_repeat in (first, False), (second, True), (shifted, False):
            seen.clear()
            with mock.patch.object(queue, "_launched", wraps=queue._launched) as by_triton:
                binding.run_in(addresses, 1 << 20)
            assert by_triton.called != is_repeat
            found, _ = seen.copy(), seen.clear()
            binding.plan._queue._by_triton([*addresses, 1 << 20], True)
            assert found == seen != []
        del prepared


def host_time():
    """Print the microseconds of a repeated call, but for the allocator's and the driver's."""
    _as_an_h100(lambda *_: None)
    x, gamma = on_npu(torch.empty(2, 64, 32, 32)), on_npu(torch.empty(64))
    cases = {name: placed(make()) for name, make in TINY.items()}
    calls = {name: functools.partial(it.function, **it.arguments) for name, it in cases.items()}
    calls["registered norm"] = lambda: torch.ops.gradkernels.group_norm_swish(x, gamma, gamma, 8)
    for call in calls.values():
        call()
    torch.empty, Allocator.__call__ = lambda *_, **__: x, lambda _: (x, 1 << 20)
    for name, call in calls.items():
        print(f"{name:22}{min(timeit.repeat(call, number=200, repeat=20)) * 5e3:5.0f} µs")


if __name__ == "__main__":
    _library = install()
    globals()[sys.argv[1]]()
