"""Values to put in an argument's place, chosen by the kind of value that belongs there."""

import fractions
import math
from typing import Any, NamedTuple

import numpy as np
import torch

import gradkernels as gk
from tests.support import storage
from tests.support.data import TYPES, to_numpy, to_torch


class Hostile(NamedTuple):
    value: Any
    is_invalid: bool = True
    """False where it depends on the argument, or on the others."""


_NEVER_VALID = (
    object(), "text", b"\x01", 1j, {1: 1}, [[1], [1]], ["1"], ..., np.array(["a"]), len,
    np.ones((2, 2), np.int64), np.broadcast_to(1, (2**40,)),
    torch.ones(2, dtype=torch.int64, device="meta"),
)  # fmt: skip
_NOT_INTEGERS = (
    True, np.True_, 1.0, 2.5, np.float32(2), math.nan, math.inf, fractions.Fraction(1),
    2**64, -(2**64), 10**5000,
)  # fmt: skip
_INTEGERS = (
    -(2**63), -(2**31), -1, 0, 1, 1, 2, 2, 3, 5, 63, 64, 255, 256, 511, 512, 65535, 65536,
    2**30 - 1, 2**30, 2**31 - 2, 2**31 - 1, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1,
    np.int8(2), np.int8(127), np.uint8(255), np.int32(2**31 - 1), np.uint64(3),
)  # fmt: skip
_NOT_REALS = math.nan, math.inf, -math.inf, np.float16("nan"), 1e39, 10**400, True
_REALS = 0, -0.0, -1.0, 1e-300, 2.0**-31, 1e-6, 0.3, 2, 7.7, 1e6, 3e38, np.float16(1.5)
_NAMES = "nchw", "NHWC", "NCDHW", "ndhwc", "DHWCN", "ND", "NLC", "direct", "thin", "winograd", None

_INTEGERS_THAT_MAY_BE_NONE = "divisor_override", "stride", "size"
_NAMES_THAT_MAY_BE_NONE = "filter_format", "implementation"


def _integer(rng):
    if rng.random() < 0.2:
        return Hostile(rng.choice(_NOT_INTEGERS))
    return Hostile(rng.choice(_INTEGERS), False)


def _real(rng):
    if rng.random() < 0.3:
        return Hostile(rng.choice(_NOT_REALS))
    return Hostile(rng.choice(_REALS), False)


def _flag(rng):
    if rng.random() < 0.5:
        return Hostile(rng.choice([2, -1, 0.5, math.nan, "False"]))
    return Hostile(rng.choice([True, False, 0, 1, np.True_, None]), False)


def _list(rng, items, item):
    changed, way = item(rng), rng.random()
    if way < 0.6 and items:
        place = rng.randrange(len(items))
        return changed._replace(value=[*items[:place], changed.value, *items[place + 1 :]])
    if way < 0.75:
        return changed._replace(value=rng.choice([changed.value, (changed.value,) * 3]))
    others = [], items[1:], [*items, 1], None, np.array(items), torch.tensor(items)
    return Hostile(rng.choice(others), False)


def _resized(rng, array):
    shape = list(array.shape)
    axis = rng.randrange(len(shape))
    shape[axis] = rng.choice([0, 1, shape[axis] + 1, 2**31, 2**40])
    return np.broadcast_to(array.flat[0], shape) if shape[axis] > 2**30 else np.resize(array, shape)


def _array(rng, given):
    is_tensor, array = isinstance(given, torch.Tensor), to_numpy(given)
    way = rng.random()
    if way < 0.3:
        dtype = rng.choice([np.int32, np.uint8, np.bool_, np.complex64, np.longdouble, object])
        return Hostile(
            rng.choice(
                [
                    lambda: np.zeros(array.shape, dtype),
                    lambda: np.ma.masked_invalid(np.zeros(array.shape, np.float32)),
                    lambda: torch.zeros(array.shape, dtype=torch.int32),
                    lambda: torch.zeros(array.shape).to_sparse(),
                    lambda: 1.0,
                ]
            )()
        )
    if way < 0.45:
        others = [
            lambda: None,
            lambda: array if is_tensor else to_torch(array.copy()),
            lambda: to_torch(array.copy()).to("meta"),
            lambda: gk.hifloat8.encode(given),
        ]
        return Hostile(rng.choice(others)(), False)
    changes = [
        lambda array: _resized(rng, array),
        lambda array: _resized(rng, array),
        lambda array: array[None],
        lambda array: array[0, ...],
        lambda array: array.astype(rng.choice([*TYPES, np.float64])),
        storage.sliced,
        storage.permuted,
        storage.cropped,
    ]
    changed = rng.choice(changes if is_tensor else [*changes, *storage.READABLE.values()])(array)
    if is_tensor and not changed.flags.writeable:
        return Hostile(to_torch(array.flat[:1]).expand(changed.shape), False)
    return Hostile(to_torch(changed) if is_tensor else changed, False)


def instead_of(rng, name, value):
    """Something else for the argument `name`, which is valid with `value`."""
    if rng.random() < 0.12:
        return Hostile(rng.choice(_NEVER_VALID))
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return _array(rng, value)
    if isinstance(value, bool):
        return _flag(rng)
    if isinstance(value, str) or name in _NAMES_THAT_MAY_BE_NONE:
        return Hostile(rng.choice(_NAMES), False)
    if isinstance(value, float):
        return _real(rng)
    if isinstance(value, int) or (value is None and name in _INTEGERS_THAT_MAY_BE_NONE):
        return _integer(rng)
    if name == "scales":
        return _list(rng, value or (1.0, 1.0), _real)
    if value is None:
        return Hostile(rng.choice(_NEVER_VALID))
    return _list(rng, value, _flag if isinstance(value[0], bool) else _integer)
