"""One seeded attempt at a public function, with a few of its valid arguments replaced.

An attempt fails unless the function gives the right answer, or raises the library's own error
having written nothing. It returns which of the two happened.
"""

import inspect
import math
import re

import numpy as np
import torch

import gradkernels as gk
from tests.safety import hostile, tiny
from tests.support import storage
from tests.support.case import Case
from tests.support.checks import assert_all_accurate, threads
from tests.support.data import to_numpy, to_torch, widened

RIGHT, REFUSED, PLANNED = "right", "refused", "planned, but too large to run here"
MOST_ELEMENTS = 20_000


def spoiled(rng, arguments, log, ignored=()):
    """The arguments with up to two replaced, and whether that must be refused."""
    names = [name for name in arguments if name not in ignored]
    chosen = rng.sample(names, min(rng.choice([0, 1, 1, 1, 1, 2, 2]), len(names)))
    changes = {name: hostile.instead_of(rng, name, arguments[name]) for name in chosen}
    log.update({name: change.value for name, change in changes.items()})
    is_invalid = any(change.is_invalid for change in changes.values())
    return arguments | {name: change.value for name, change in changes.items()}, is_invalid


def outcome(function, arguments, is_invalid, also_named=()):
    """The function's result or its refusal, which has to name an argument or the memory."""
    try:
        result = function(**arguments)
    except gk.InvalidArgumentError as error:
        first_word, message = re.match(r"\w+", str(error))[0], str(error)
        assert first_word in (*arguments, *also_named) or "memory" in message, message
        return error
    assert not is_invalid, "an invalid argument was accepted"
    return result


def _is_large(case):
    problem = case.describe().problem
    ports = filter(None, (*problem.inputs, *problem.results))
    return any(max(math.prod(p.shape), *p.shape) > MOST_ELEMENTS for p in ports)


def _with_out(rng, case, log):
    """The case writing into NaN, or into something that may be wrong; and whether it must be."""
    source = next(iter(case.arrays.values()))
    outs = [
        None if r is None else storage.nans(r.shape, r.dtype) for r in map(to_numpy, case.run())
    ]
    way = log["out"] = rng.choice(["valid", "valid", "read-only", "broadcast", "input", "other"])
    if way == "read-only" and isinstance(source, np.ndarray):
        return case.writing_to([storage.read_only(outs[0]), *outs[1:]]), True
    size = outs[0].size
    if way == "broadcast":
        outs[0] = np.lib.stride_tricks.as_strided(outs[0], strides=(0,) * outs[0].ndim)
    elif way == "input" and size <= to_numpy(source).size:
        outs[0] = to_numpy(source).reshape(-1)[-size:].reshape(outs[0].shape)
    if isinstance(source, torch.Tensor):
        outs = [None if out is None else to_torch(out) for out in outs]
    if way == "other":
        outs[0], is_invalid = hostile.instead_of(rng, "out", np.nan_to_num(to_numpy(outs[0])))
        log["out"] = outs[0]
        return case.writing_to(outs), is_invalid
    overlaps = way == "input" and size <= to_numpy(source).size
    return case.writing_to(outs), overlaps or (way == "broadcast" and size > 1)


def _contents(value):
    if isinstance(value, tuple):
        return [_contents(item) for item in value]
    is_plain = type(value) is np.ndarray and value.size <= MOST_ELEMENTS
    return value.tobytes() if is_plain else None


def operator(rng, name, log):
    """A top-level operator, with `explain` and the reference."""
    case, bad_out = tiny.case(rng, name).but(implementation=None), False
    if rng.random() < 0.25:
        case = case.map(to_torch)
    log["valid"] = case.arguments
    arguments, is_invalid = spoiled(rng, case.arguments, log)
    if rng.random() < 0.15:
        inputs = case.arrays
        case, bad_out = _with_out(rng, case, log)
        arguments["out"] = case["out"]
        bad_out &= log["out"] is not None and all(arguments[n] is case[n] for n in inputs)
    case, is_invalid = Case(case.function, arguments), is_invalid or bad_out

    before = _contents(arguments.get("out"))
    plan = outcome(lambda **given: gk.explain(case.function, **given), arguments, is_invalid)
    if isinstance(plan, Exception):
        assert str(outcome(case.function, arguments, True)) == str(plan)
        assert _contents(arguments.get("out")) == before
        try:
            is_large = _is_large(case)
        except gk.InvalidArgumentError:
            is_large = False
        if not is_large:  # It takes more types than the kernels do, so it may go either way.
            outcome(getattr(gk.reference, name), arguments, False)
        return REFUSED
    if _is_large(case):
        return PLANNED
    expected = case.but(out=None).reference()
    assert_all_accurate(case.run(), expected, context=str(plan))
    return RIGHT


def same_pads(rng, _, log):
    names = inspect.signature(gk.same_pads).parameters
    valid = {name: tuple(rng.randint(1, 9) for _ in range(3)) for name in names}
    arguments, is_invalid = spoiled(rng, valid, log)
    pads = outcome(gk.same_pads, arguments, is_invalid)
    if isinstance(pads, Exception):
        return REFUSED
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        size, taps, stride, dilation = (int(values[axis]) for values in arguments.values())
        room = size + before + after - dilation * (taps - 1) - 1
        assert room // stride + 1 == -(-size // stride)
        assert after - before in (0, 1)
        assert after == 0 or room % stride == 0
    return RIGHT


def set_num_threads(rng, _, log):
    arguments, is_invalid = spoiled(rng, {"n": 3}, log)
    with threads(7):
        refused = outcome(gk.set_num_threads, arguments, is_invalid)
        assert gk.get_num_threads() == (7 if refused else arguments["n"])
    return REFUSED if refused else RIGHT


_HIFLOAT8 = gk.hifloat8.decode(gk.hifloat8.from_bits(np.arange(256, dtype=np.uint8)))
_HIFLOAT8 = _HIFLOAT8[np.isfinite(_HIFLOAT8)].astype(np.float64)


def hifloat8(rng, name, log):
    """Numbers of any type are valid for `encode`, and uint8 for `from_bits`."""
    values = np.array([rng.uniform(-9, 9) ** 3 for _ in range(6)], np.float32).reshape(2, 3)
    values = to_torch(values) if rng.random() < 0.3 else values
    valid = {"decode": gk.hifloat8.encode(values), "encode": values}
    valid |= {"to_bits": valid["decode"], "from_bits": gk.hifloat8.to_bits(valid["decode"])}
    log["argument"] = given = hostile.instead_of(rng, "values", values).value
    given = valid[name] if rng.random() < 0.2 else given
    function = getattr(gk.hifloat8, name)
    argument = next(iter(inspect.signature(function).parameters))
    result = outcome(lambda **_: function(given), {argument: given}, False)
    if isinstance(result, Exception):
        return REFUSED
    if name == "encode":
        exact = gk.hifloat8.decode(given) if isinstance(given, gk.hifloat8.Array) else given
        exact, decoded = widened(exact), widened(gk.hifloat8.decode(result))
        nearest = np.abs(exact[..., None] - _HIFLOAT8).min(axis=-1)
        np.testing.assert_array_equal(np.abs(decoded - exact), nearest, strict=True)
    elif name == "from_bits":
        assert gk.hifloat8.to_bits(result) is given
    else:
        again = gk.hifloat8.from_bits(result) if name == "to_bits" else gk.hifloat8.encode(result)
        np.testing.assert_array_equal(*map(gk.hifloat8.to_bits, (again, given)))
    return RIGHT


ATTEMPTS = {
    **{name: (operator, name) for name in tiny.OPERATORS},
    "same_pads": (same_pads, None),
    "set_num_threads": (set_num_threads, None),
    **{f"hifloat8.{n}": (hifloat8, n) for n in ("encode", "decode", "from_bits", "to_bits")},
}
