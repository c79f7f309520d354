"""Runs the shared suite's cases on the Triton back end: on a GPU if there is one, else interpreted.

Cases are written, and compared with the reference, in NumPy. These stand-ins for `Case`'s methods
carry the arrays to the device with their strides, and the results back.
"""

import numpy as np
import torch

import gradkernels as gk
from gradkernels._core import signature
from tests.support import storage
from tests.support.case import Case
from tests.support.data import to_numpy, to_torch

_CARDS = [it for it in ("cuda", "npu") if hasattr(torch, it) and getattr(torch, it).is_available()]
HAS_GPU = bool(_CARDS)
DEVICE = [*_CARDS, "cpu"][0]

_GUARD_BYTES = 1024
_MOST_FILLED_BYTES = 1 << 30
"""Larger blocks are nearly all gaps, and stay untouched."""

_run, _explain = Case.run, Case.explain


class Fenced:
    """`size` bytes of NaN on the device, between two guard bands."""

    def __init__(self, size, guard=0xA5, nan=storage.NAN_BYTE):
        block = torch.empty(size + 2 * _GUARD_BYTES, dtype=torch.uint8, device=DEVICE)
        self.memory = block[_GUARD_BYTES:-_GUARD_BYTES]
        self._guard, self._bands = guard, (block[:_GUARD_BYTES], block[-_GUARD_BYTES:])
        for band in self._bands:
            band.fill_(guard)
        if size <= _MOST_FILLED_BYTES:
            self.memory.fill_(nan)

    def intact(self):
        return all((band == self._guard).all() for band in self._bands)


def to_device(array, nan=storage.NAN_BYTE):
    """A copy with the same strides, and NaN in its gaps and around it."""
    if isinstance(array, gk.hifloat8.Array):
        return gk.hifloat8.from_bits(to_device(gk.hifloat8.to_bits(array), nan=0x80))
    array = to_numpy(array)
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    values = to_torch(distinct.copy())
    if array.size == 0:
        return values.new_empty(array.shape, device=DEVICE)
    low, high = np.lib.array_utils.byte_bounds(array)
    memory = Fenced(high - low, nan, nan).memory.view(values.dtype)
    steps = [stride // array.itemsize for stride in array.strides]
    return memory.as_strided(distinct.shape, steps).copy_(values).expand(array.shape)


def to_host(tensor):
    return None if tensor is None else to_numpy(tensor.cpu())


def _outs(case):
    out = case.arguments.get("out")
    return out if isinstance(out, tuple) else (out,)


def on_device(case):
    """The case with its inputs, and its `out` if it has one, on the device."""
    moved = case.map(to_device)
    if case.arguments.get("out") is None:
        return moved
    return moved.writing_to([None if out is None else to_device(out) for out in _outs(case)])


def run(case):
    results = [to_host(result) for result in _run(on_device(case))]
    for index, out in enumerate(_outs(case)):
        if out is not None:
            to_numpy(out)[...] = results[index]
            results[index] = out
    return tuple(results)


def explain(case):
    return _explain(on_device(case))


def implementation_names(case):
    return list(case.describe().back_ends.gpu().implementations)


def _contents(case):
    arrays = case.arrays.values()
    codes = [gk.hifloat8.to_bits(a) if isinstance(a, gk.hifloat8.Array) else a for a in arrays]
    return [to_host(tensor).tobytes() for tensor in codes]


def run_guarded(case):
    moved = on_device(case)
    call, fences, outs = moved.describe(), {}, []
    for index, form in enumerate(signature.result_forms(call.problem, call.forms()[0])):
        outs.append(None)
        if form:
            fence = fences[f"result {index}"] = Fenced(int(np.prod(form.shape)) * form.dtype.size)
            steps = [stride // form.dtype.size for stride in form.strides]
            typed = fence.memory.view(getattr(torch, form.dtype.label))
            outs[-1] = typed.as_strided(form.shape, steps)
    call = moved.writing_to(outs).describe()
    binding = call.bind()
    assert binding.gpu, "the call did not go to Triton"
    workspace = fences["the workspace"] = Fenced(binding.workspace_bytes)
    before = _contents(moved)
    binding.run_in(call.addresses(), workspace.memory.data_ptr())
    overrun = [name for name, fence in fences.items() if not fence.intact()]
    assert not overrun, f"wrote outside {overrun}:\n{case.explain()}"
    inputs_unchanged = _contents(moved) == before
    assert inputs_unchanged, f"wrote to an input:\n{case.explain()}"
    return tuple(map(to_host, outs))


STAND_INS = run, explain, implementation_names, run_guarded
