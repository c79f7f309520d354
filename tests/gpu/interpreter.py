"""Triton's interpreter, made to agree with a GPU where it does not."""

import contextlib
import ctypes
import dataclasses
import functools

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from gradkernels._core import dispatch
from gradkernels._gpu import chips, queue
from gradkernels._gpu.tables import Table
from tests.support.data import BFLOAT16, FLOAT32

_Builder = interpreter.InterpreterBuilder


def _as_numbers(handle):
    """The interpreter holds bfloat16 as uint16, and would compute with those integers."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(handle.data.view(BFLOAT16).astype(FLOAT32), tl.float32)


def _cast(builder, source, target, original=_Builder.cast_impl):
    """Rounds to bfloat16 to nearest even; the original truncates."""
    source = _as_numbers(source)
    if target.scalar != tl.bfloat16:
        return original(builder, source, target)
    return interpreter.TensorHandle(source.data.astype(BFLOAT16).view(np.uint16), tl.bfloat16)


def _as_tf32(handle):
    bits = np.ascontiguousarray(handle.data).view(np.int32) & -0x2000
    return interpreter.TensorHandle(bits.view(FLOAT32), tl.float32)


def _dot(builder, a, b, total, precision, *rest, original=_Builder.create_dot):
    """Cuts TF32 operands to their 11 bits, as NVIDIA's matrix units do; the original keeps all."""
    if a.dtype.scalar == tl.float32 and precision.name == "TF32":
        a, b = _as_tf32(a), _as_tf32(b)
    return original(builder, _as_numbers(a), _as_numbers(b), total, precision, *rest)


def _patch_tensor(tensor, patches, original=interpreter._patch_lang_tensor):
    """Triton 3.6 reads the bounds of a `range` in a way that NumPy 2.4 refuses."""
    original(tensor, patches)
    patches.set_attr(tensor, "__index__", lambda scalar: scalar.handle.data.item())


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _launch(kernel, *, grid, warmup, **keywords):
    # Triton's own device functions reach the language through `tl.core`.
    patches = interpreter._patch_lang(tl.standard.sum.fn)
    try:
        with np.errstate(all="ignore"):
            _interpreted(kernel.fn).run(grid=grid, warmup=warmup, **keywords)
    finally:
        patches.restore()


def _call(function, *arguments, **keywords):
    """The original patches the language anew for each call, which is most of its time."""
    return _interpreted(function.fn).rewrite()(*arguments, **keywords)


def _host_tensor(address, size, dtype):
    """A pointer argument for the interpreter, which takes real tensors only."""
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype.torch)


def _chip_of(device, original=chips.of):
    """The interpreter runs an H100's plans on the CPU."""
    return chips.H100 if device == "cpu" else original(device)


def _table_address(table, device, original=Table.address):
    return table.bytes.ctypes.data if device == "cpu" else original(table, device)


def _run_queue(launches, addresses, original=queue.Queue.run):
    """The CPU has no streams and no current device."""
    if launches._device != "cpu":
        return original(launches, addresses)
    return launches._by_triton(addresses, queue.allows_tf32())


@contextlib.contextmanager
def on_the_host():
    """Send CPU tensors to the Triton kernels. Gives the patches, for more to be added."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "TRITON_DEVICES", {"cpu", *dispatch.TRITON_DEVICES})
        patch.setattr(chips, "of", _chip_of)
        patch.setattr(Table, "address", _table_address)
        patch.setattr(queue, "RawPointer", _host_tensor)
        patch.setattr(queue.Queue, "run", _run_queue)
        patch.setattr(interpreter, "_patch_lang_tensor", _patch_tensor)
        yield patch


@contextlib.contextmanager
def interpreting():
    """Run `on_the_host`, and interpret the kernels as TRITON_INTERPRET=1 does.

    That variable alone acts only on functions that are defined after it is set, and another test
    may have imported Triton already.
    """
    with on_the_host() as patch:
        patch.setattr(JITFunction, "run", _launch)
        patch.setattr(JITFunction, "__call__", _call)
        patch.setattr(_Builder, "cast_impl", _cast)
        patch.setattr(_Builder, "create_dot", _dot)
        # Outside Triton's debug mode this only computes a check, at six times the cost, to drop it.
        builder = interpreter.interpreter_builder
        options = dataclasses.replace(builder.options, sanitize_overflow=False)
        patch.setattr(builder, "options", options)
        dispatch.forget_plans()
        try:
            yield
        finally:
            dispatch.forget_plans()
