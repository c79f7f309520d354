"""Constants that a plan keeps on the device."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from gradkernels._core.arrays import NumpyArray, empty_bytes
from gradkernels._core.dtypes import DType
from gradkernels._core.optional import device_module, loaded_torch

_captured: set["Table"] = set()
"""Tables that a CUDA graph reads. Nothing tells us when a graph dies, so these are never freed."""

_upload_lock = threading.Lock()


def is_capturing(device: str) -> bool:
    """Whether the current stream's work goes into a graph. Not every NPU's PyTorch has graphs."""
    return bool(getattr(device_module(device), "is_current_stream_capturing", bool)())


def in_another_thread(work: Callable[[], None]) -> None:
    """Run `work` and wait for it. Unlike an executor, this serves after the main thread's end."""
    done = Future[None]()

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    try:
        threading.Thread(target=run).start()
    except RuntimeError:  # From Python 3.12 on, none starts while `atexit`'s functions run.
        run()
    done.result()


class Table:
    """An array that is uploaded when first used, without making the host wait.

    The device's copy lives as long as the plan, as long as any stream has work queued on it, and
    for good once a graph has captured its address.
    """

    def __init__(self, values: NumpyArray | Sequence[int], dtype: DType) -> None:
        content = np.ascontiguousarray(values, dtype.numpy).reshape(-1).view(np.uint8)
        self.dtype = dtype
        self.bytes = empty_bytes(len(content))
        self.bytes[:] = content
        self._copy: Any = None
        self._uploaded: Any = None
        self._streams: set[Any] = set()

    def address(self, device: str) -> int:
        """Where the work that is queued next on the current stream will find the table."""
        if is_capturing(device):
            if self._copy is None:
                raise RuntimeError(
                    "gradkernels cannot upload a plan's tables while a CUDA graph is being "
                    "captured: make the same call once before capturing, as a warm-up"
                )
            _captured.add(self)
        elif (stream := device_module(device).current_stream()) not in self._streams:
            with _upload_lock:
                if self._copy is None:
                    # torch.compile's warm-up sends its own thread's allocations to a graph's pool,
                    # and refuses any that outlive the step.
                    in_another_thread(lambda: self._upload(device, stream))
            stream.wait_event(self._uploaded)
            self._copy.record_stream(stream)
            self._streams.add(stream)
        return int(self._copy.data_ptr())

    def _upload(self, device: str, stream: Any) -> None:
        torch, module = loaded_torch(), device_module(device)
        with module.device(device), module.stream(stream):
            copy = torch.from_numpy(self.bytes).pin_memory().to(device, non_blocking=True)
            self._uploaded = stream.record_event()
        self._copy = copy
