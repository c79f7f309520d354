"""Strategies for what to put in an argument's place, by the kind of value that belongs there."""

import fractions
import math
from functools import cache, partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

import gradkernels as gk
from tests.support import storage
from tests.support.data import FLOAT64, TYPES, to_numpy, to_torch


class Hostile(NamedTuple):
    value: Any
    is_invalid: bool = False
    """False where it depends on the argument, or on the others."""
    how: str = ""
    """What a failure prints in place of an array's elements."""

    def _repr_pretty_(self, printer, _):
        printer.text(self.how) if self.how else printer.pretty(self.value)


@cache
def one_in(count):
    return st.sampled_from([False] * (count - 1) + [True])


def _values(maybe=(), never=()):
    return st.sampled_from([*map(Hostile, maybe), *(Hostile(value, True) for value in never)])


_NEVER_VALID = _values(never=(
    "text", object(), b"\x01", 1j, {1: 1}, [[1], [1]], ["1"], ..., np.array(["a"]), len,
    np.ones((2, 2), np.int64), np.broadcast_to(1, (2**40,)),
    torch.ones(2, dtype=torch.int64, device="meta"),
))  # fmt: skip
_INTEGERS = _values(
    maybe=(
        1, 1, 2, 2, 3, 5, 0, -1, 63, 64, 255, 256, 511, 512, 65535, 65536, 2**30 - 1, 2**30,
        2**31 - 2, 2**31 - 1, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1, -(2**31), -(2**63),
        np.int8(2), np.int8(127), np.uint8(255), np.int32(2**31 - 1), np.uint64(3),
    ),
    never=(
        True, np.True_, 1.0, 2.5, np.float32(2), math.nan, math.inf, fractions.Fraction(1),
        2**64, -(2**64), 10**5000,
    ),
)  # fmt: skip
_REALS = _values(
    maybe=(2, 0.3, 7.7, 0, -0.0, -1.0, 1e-300, 2.0**-31, 1e-6, 1e6, 3e38, np.float16(1.5)),
    never=(math.nan, math.inf, -math.inf, np.float16("nan"), 1e39, 10**400, True),
)
_FLAGS = _values(maybe=(True, False, 0, 1, np.True_, None), never=(2, -1, 0.5, math.nan, "False"))
_NAMES = _values(
    ("nchw", "NHWC", "NCDHW", "ndhwc", "DHWCN", "ND", "NLC", "direct", "thin", "winograd", None)
)
_OWN_NAMES = {
    "kind": _values(("group", "Instance", "batch", "RMS", "clamped_rms"), ("layer", "", None)),
    "activation": _values(("identity", "ReLU", "leaky_relu", "prelu", "gelu", "swish"), ("tanh",)),
    "mode": _values(("nearest", "nearest-exact", "linear", "cubic", "area"), ("", None)),
    "padding_modes": _values(("zeros", "Replicate", "reflect", "circular"), ("constant", 0)),
}

_VECTORS = _values([np.ones(count, np.float32) for count in (6, 7, 8, 9)])

_BY_TYPE = {bool: _FLAGS, int: _INTEGERS, float: _REALS, str: _NAMES}
_INSTEAD_OF_NONE = {
    **dict.fromkeys(["divisor_override", "stride", "size", "num_groups"], _INTEGERS),
    "slope": _REALS,
    **dict.fromkeys(["filter_format", "implementation"], _NAMES),
    **dict.fromkeys(["mean", "rstd", "slopes", "running_mean", "running_variance"], _VECTORS),
}

_NOT_FLOAT_ARRAYS = {
    **{
        f"zeros of {dtype}": partial(np.zeros, dtype=dtype)
        for dtype in ("int32", "uint8", "bool", "complex64", "longdouble", "object")
    },
    "masked": lambda shape: np.ma.masked_invalid(np.zeros(shape, np.float32)),
    "an int32 tensor": partial(torch.zeros, dtype=torch.int32),
    "a sparse tensor": lambda shape: torch.zeros(shape).to_sparse(),
    "1.0": lambda shape: 1.0,
}
_OTHER_KINDS = {
    "None": lambda given: None,
    "in the other library": lambda a: to_numpy(a) if torch.is_tensor(a) else to_torch(a.copy()),
    "a meta tensor": lambda given: to_torch(to_numpy(given).copy()).to("meta"),
    "in HiFloat8": gk.hifloat8.encode,
}
_TENSOR_CHANGES = {
    "with an axis more": lambda array: array[None],
    "with an axis less": lambda array: array[0, ...],
    **{f"in {dtype}": methodcaller("astype", dtype) for dtype in (*TYPES, FLOAT64)},
    **{name: storage.READABLE[name] for name in ("sliced", "permuted", "cropped")},
}
_ARRAY_CHANGES = _TENSOR_CHANGES | storage.READABLE


@st.composite
def _changed(draw, functions, value, is_invalid=False):
    how = draw(st.sampled_from(tuple(functions)))
    return Hostile(functions[how](value), is_invalid, how)


@st.composite
def _resized(draw, array):
    shape, axis = list(array.shape), draw(st.integers(0, array.ndim - 1))
    size = shape[axis] = draw(st.sampled_from([shape[axis] + 1, 1, 0, 2**31, 2**40]))
    value = np.broadcast_to(array.flat[0], shape) if size > 2**30 else np.resize(array, shape)
    return Hostile(value, how=f"resized to {shape}")


def _as_tensor(change):
    array = change.value
    if array.flags.writeable:
        return change._replace(value=to_torch(array))
    return change._replace(value=to_torch(array.flat[:1]).expand(array.shape))


def _arrays(given):
    if torch.is_tensor(given):
        array = to_numpy(given)
        alike = (_changed(_TENSOR_CHANGES, array) | _resized(array)).map(_as_tensor)
    else:
        alike = _changed(_ARRAY_CHANGES, given) | _resized(given)
    return alike | _changed(_NOT_FLOAT_ARRAYS, given.shape, True) | _changed(_OTHER_KINDS, given)


def _with_last(value, array):
    changed = array.copy()
    changed.flat[-1] = value
    return changed


_INDEX_CHANGES = {
    **{
        f"ending in {n}": partial(_with_last, n) for n in (0, -1, -2, 10**4, 2**31, 2**32, -(2**63))
    },
    "reversed": lambda array: np.flip(array).copy(),
    **{f"in {dtype}": methodcaller("astype", dtype) for dtype in ("int32", "uint64", "float32")},
    **{name: _TENSOR_CHANGES[name] for name in ("with an axis more", "sliced", "permuted")},
}


def _indices(given):
    changes = _changed(_INDEX_CHANGES, to_numpy(given)) | _resized(to_numpy(given))
    return changes.map(_as_tensor) if torch.is_tensor(given) else changes


@st.composite
def _lists(draw, items, own=None):
    if draw(one_in(4)):
        others = [], items[1:], [*items, 1], None, np.array(items)
        others += (torch.tensor(items),) if own is None else ()
        return Hostile(others[draw(st.integers(0, len(others) - 1))])
    item, is_invalid, _ = draw(_BY_TYPE.get(type(items[0]), _INTEGERS) if own is None else own)
    if draw(one_in(5)):
        return Hostile((item,) * 3 if draw(st.booleans()) else item, is_invalid)
    place = draw(st.integers(0, len(items) - 1))
    return Hostile([*items[:place], item, *items[place + 1 :]], is_invalid)


@st.composite
def instead_of(draw, name, value):
    """Something else for the argument `name`, which is valid with `value`."""
    if draw(one_in(8)):
        return draw(_NEVER_VALID)
    if name == "indices":
        return draw(_indices(value))
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return draw(_arrays(value))
    if isinstance(value, (tuple, list)) or name == "scales":
        return draw(_lists(value or (1.0, 1.0), _OWN_NAMES.get(name)))
    if name in _OWN_NAMES:
        return draw(_OWN_NAMES[name])
    return draw(_BY_TYPE.get(type(value), _INSTEAD_OF_NONE.get(name, _NEVER_VALID)))


@st.composite
def changes(draw, arguments, ignored=()):
    """Replacements for up to two of the arguments, by name."""
    names, chosen = [name for name in arguments if name not in ignored], {}
    for _ in range(min(draw(st.sampled_from([0, 1, 1, 1, 1, 2, 2])), len(names))):
        name = names.pop(draw(st.integers(0, len(names) - 1)))
        chosen[name] = draw(instead_of(name, arguments[name]))
    return chosen


def outs(valid, source):
    """`valid`, an `out` for the input `source`, or something in its place."""
    array, memory = to_numpy(valid), to_numpy(source).reshape(-1)
    broadcast = np.lib.stride_tricks.as_strided(array, strides=(0,) * array.ndim)
    ways = [Hostile(array, False, "valid")] * 2 + [Hostile(broadcast, array.size > 1, "broadcast")]
    if array.size <= memory.size:
        ways.append(Hostile(memory[-array.size :].reshape(array.shape), True, "in the input"))
    if torch.is_tensor(source):
        ways = [*map(_as_tensor, ways)]
    else:
        ways.append(Hostile(storage.read_only(array), True, "read-only"))
    return st.one_of(*map(st.just, ways), instead_of("out", np.zeros_like(array)))
