"""What the two phases of every call share: planning, and running in the caller's workspace."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradkernels._core import signature
from gradkernels._core.arguments import integer
from gradkernels._core.arrays import CACHE_LINE, Array, Form, Operand
from gradkernels._core.call import Call, overlap
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import InvalidArgumentError, invalid, renaming
from gradkernels._core.operator import describer
from gradkernels._core.optional import device_module, is_tensor, loaded_torch
from gradkernels._core.plan import Caution


class Part(NamedTuple):
    """A library call that an aclnn call makes, and a map from its arguments' names to aclnn's."""

    call: Call[Any]
    names: dict[str, str]


class _Placed(NamedTuple):
    """An array under its aclnn name, at its present address."""

    name: str
    operand: Operand
    address: int
    written: bool


def parts_of(names: dict[str, str], function: Any, *args: Any, **kw: Any) -> list[Part]:
    """The operator's call `function(*args, **kw)`, checked but not run, as a list of one part."""
    with renaming(names):
        return [Part(describer(function)(*args, **kw), names)]


class Executor:
    """A checked and planned call. It keeps the caller's arrays, and reads them whenever it runs.

    `describe()` gives the library's calls, which run in turn and so share one workspace.
    """

    def __init__(self, name: str, describe: Callable[[], Sequence[Part]], caution: Caution) -> None:
        self._name, self._describe = name, describe
        parts = describe()
        self._planned_for = _signatures(parts)
        self._bindings = []
        for call, names in parts:
            with renaming(names):
                self._bindings.append(call.bind(caution))
                for index, missing in enumerate(self._bindings[-1].allocators):
                    if missing:
                        output = signature.out_name(call.problem, index)
                        raise invalid(output, None, "be an array, since it is asked for")
        _place(parts)
        needed = max((binding.workspace_bytes for binding in self._bindings), default=0)
        # The caller's bytes may start anywhere, and the kernels' start on a cache line.
        self.workspace_size = needed + CACHE_LINE - 1 if needed else 0

    def __repr__(self) -> str:
        return f"<executor of aclnn{self._name}, {self.workspace_size} bytes of workspace>"

    def _run(self, workspace: Array | None, size: int, stream: Any) -> None:
        if integer("workspaceSize", size, 0, 2**63 - 1) < self.workspace_size:
            raise invalid("workspaceSize", size, f"be at least {self.workspace_size}")
        parts = self._describe()
        if _signatures(parts) != self._planned_for:
            raise InvalidArgumentError(
                "executor must find its arrays with the shapes, strides and types it was planned "
                f"for, but one has changed: call aclnn{self._name}GetWorkspaceSize again"
            )
        addresses, arrays = _place(parts)
        device = arrays[0].operand.form.device if arrays else None
        memory = _workspace_address(workspace, size, device, arrays)
        with _on_stream(stream, device):
            for (call, _), binding, slots in zip(parts, self._bindings, addresses, strict=True):
                binding.run_in(slots, memory + -memory % CACHE_LINE)
                call.mark_written()


def _frozen(argument: Any) -> Any:
    """An argument that keeps its first phase's value, even if the caller then changes its list."""
    if isinstance(argument, list):
        return tuple(argument)
    if isinstance(argument, np.ndarray) and argument.dtype.kind in "ib" and argument.size <= 8:
        return argument.copy()
    return argument


def _signatures(parts: Sequence[Part]) -> list[object]:
    """All that the plans depend on: the problems, and the arrays' shapes, strides and types."""
    return [(call.problem, call.forms()) for call, _ in parts]


def _place(parts: Sequence[Part]) -> tuple[list[list[int]], list[_Placed]]:
    """Each part's addresses, and every array. Refuses an output that overlaps any part's array."""
    addresses = []
    arrays: list[_Placed] = []
    for call, names in parts:
        with renaming(names):
            addresses.append(call.addresses())
        labels = [port.name for port in call.problem.inputs]
        labels += [signature.out_name(call.problem, index) for index in range(len(call.outs))]
        slots = zip(labels, call.inputs + call.outs, addresses[-1], strict=True)
        own = [
            _Placed(names.get(label, label), array, address, slot >= len(call.inputs))
            for slot, (label, array, address) in enumerate(slots)
            if array
        ]
        for array in own:
            _check_apart(array, arrays)
        arrays += own
    return addresses, arrays


def _check_apart(array: _Placed, others: Sequence[_Placed]) -> None:
    for other in others:
        is_written = array.written or other.written
        if is_written and overlap(array.operand, array.address, other.operand, other.address):
            output, rest = (array, other) if array.written else (other, array)
            raise InvalidArgumentError(f"{output.name} must not overlap {rest.name}, but it does")


def _workspace_address(
    workspace: Array | None, size: int, device: str | None, arrays: Sequence[_Placed]
) -> int:
    """The address of the caller's workspace, after checking it against the call's arrays."""
    if workspace is None and size == 0:
        return 0
    if isinstance(workspace, np.ndarray):
        usable, home = workspace.flags.c_contiguous and workspace.flags.writeable, None
    elif is_tensor(workspace) and workspace is not None:
        usable = workspace.layout is loaded_torch().strided and workspace.is_contiguous()
        home = str(workspace.device)
    else:
        raise invalid("workspace", type(workspace).__name__, "be a uint8 array or tensor")
    if str(workspace.dtype).removeprefix("torch.") != "uint8":
        raise invalid("workspace", str(workspace.dtype), "be uint8")
    if not usable:
        raise InvalidArgumentError("workspace must be contiguous and writable, but it is not")
    if arrays and (home or "cpu") != (device or "cpu"):
        raise invalid("workspace", home or "cpu", f"be on {device or 'cpu'}, like the arrays")
    if workspace.nbytes < size:
        raise invalid("workspace", workspace.nbytes, f"have at least workspaceSize = {size} bytes")
    used = Operand(workspace, Form((size,), (1,), DType.HIFLOAT8, home))  # Any one-byte type.
    address = used.address("workspace")
    _check_apart(_Placed("workspace", used, address, written=True), arrays)
    return address


def _on_stream(stream: Any, device: str | None) -> contextlib.AbstractContextManager[Any]:
    if stream is None or (type(stream) is int and stream == 0):
        return contextlib.nullcontext()
    if device in (None, "cpu"):
        raise invalid("stream", stream, "be None, since calls on the CPU are synchronous")
    module, kind = device_module(str(device)), str(device).partition(":")[0]
    if not isinstance(stream, module.Stream) or str(stream.device) != device:
        raise invalid("stream", stream, f"be None or a torch.{kind}.Stream on {device}")
    context: contextlib.AbstractContextManager[Any] = module.stream(stream)
    return context


def first_phase(
    name: str, describe: Any, *args: Any, caution: Caution = Caution.NONE, **kw: Any
) -> tuple[int, Executor]:
    """What `aclnn<name>GetWorkspaceSize` returns, for the parts `describe(*args, **kw)`."""
    kept = {key: _frozen(value) for key, value in kw.items()}
    executor = Executor(name, functools.partial(describe, *map(_frozen, args), **kept), caution)
    return executor.workspace_size, executor


class SecondPhase(Protocol):
    def __call__(
        self, workspace: Array | None, workspaceSize: int, executor: Executor, stream: Any = None
    ) -> None: ...


_SECOND_PHASE = """Fill the outputs that were given to `aclnn{name}GetWorkspaceSize`.

It allocates nothing of tensor size, and may be repeated: it reads the inputs' current values.

Args:
    workspace: A contiguous uint8 array or tensor on the arrays' device. None will do for size 0.
    workspaceSize: The bytes of it that may be used: at least what the first phase returned.
    executor: What the first phase returned.
    stream: None, or for tensors on a GPU or an NPU the `torch.cuda` or `torch.npu` stream to use.

Raises:
    InvalidArgumentError: The workspace is too small or overlaps an array, or the executor is
        another call's. Nothing is written then.

The first phase's docstring has an example.
"""


def second_phase(name: str) -> SecondPhase:
    """The function `aclnn<name>`."""

    def run(
        workspace: Array | None, workspaceSize: int, executor: Executor, stream: Any = None
    ) -> None:
        if not isinstance(executor, Executor) or executor._name != name:
            raise invalid("executor", executor, f"come from aclnn{name}GetWorkspaceSize")
        executor._run(workspace, workspaceSize, stream)

    run.__module__ = "gradkernels.aclnn"
    run.__name__ = run.__qualname__ = f"aclnn{name}"
    run.__doc__ = _SECOND_PHASE.format(name=name)
    return run
