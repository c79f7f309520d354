"""Random programs see the same with the kernels switched on, in any way, as with stock PyTorch."""

import contextlib
import operator
import statistics
import sys

import pytest
import torch

import gradkernels.torch as gkt
from tests.torch.programs import Program

pytestmark = [pytest.mark.usefixtures("no_rules"), pytest.mark.filterwarnings("ignore")]


def compiled(model, backend="gradkernels"):
    torch.compiler.reset()
    return torch.compile(model, backend=backend)


WAYS = {
    "stock": (lambda model: model, False),
    "stock compiler": (lambda model: compiled(model, "aot_eager"), False),
    "enable": (lambda model: model, True),
    "fuse": (gkt.fuse, False),
    "enable and fuse": (gkt.fuse, True),
    "compile": (compiled, False),
    "all three": (lambda model: compiled(gkt.fuse(model)), True),
}


def observe(program, way, data):
    """What each call lets the program see, up to the first that raises; and that error."""
    (prepare, enables), calls = WAYS[way], []
    with gkt.enable() if enables else contextlib.nullcontext():
        try:
            for seen in program.run(prepare, data):
                calls.append(seen)
        except Exception as error:
            return calls, error
    return calls, None


def difference(seen, expected, tolerance):
    """Gradients that cancel to zero are judged against the others."""
    norms = [it.norm().item() for key, it in expected.items() if key.startswith("gradient")]
    if seen.keys() != expected.keys():
        return f"other observations: {seen.keys() ^ expected.keys()}"
    for key, wanted in expected.items():
        found = seen[key]
        if not isinstance(wanted, torch.Tensor):
            if found != wanted and not (
                key == "views" and all(map(operator.le, found, wanted))
            ):  # Fewer do no harm.
                return f"{key}: {found}, not {wanted}"
        elif (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return f"{key}: {found.dtype} {found.shape}, not {wanted.dtype} {wanted.shape}"
        else:
            floor = max(statistics.mean(norms), 1) if key.startswith("gradient") else 1e-2
            error, size = (found.double() - wanted).norm(), wanted.double().norm()
            if not error <= tolerance * max(size, floor):
                return f"{key}: off by {error:.3g} of {size:.3g}"
    return None


def first_difference(program, way, data):
    """The number of the first call that differs from stock PyTorch's, and how; else None."""
    (expected, _), (calls, error) = observe(program, "stock", data), observe(program, way, data)
    for index, wanted in enumerate(expected):
        if index == len(calls):
            return index, f"raises {error!r}"
        if found := difference(calls[index], wanted, 0.15 if program.autocasts else 2e-4):
            return index, found
    return None


def check(seed, way, folder):
    """A difference counts if other data shows it too, since rounding can flip a ReLU's gradient.

    A compiler is not held to the calls in which PyTorch's own differs from eager mode.
    """
    program = Program(seed, folder)
    try:
        for data in range(3):
            if (found := first_difference(program, way, data)) is None:
                return
        if way in ("compile", "all three"):
            theirs = first_difference(program, "stock compiler", data)
            if theirs and theirs[0] <= found[0]:
                return
    finally:
        del sys.modules[program.module.__name__]
    pytest.fail(f"call {found[0]}: {found[1]}\n{program}", pytrace=False)


def seeds(quick, long):
    return [
        *range(quick),
        *(pytest.param(it, marks=pytest.mark.stress) for it in range(quick, long)),
    ]


@pytest.mark.parametrize("seed", seeds(60, 2000))
def test_eager_ways(seed, tmp_path):
    for way in "enable", "fuse", "enable and fuse":
        check(seed, way, tmp_path)


@pytest.mark.parametrize("seed", seeds(12, 400))
def test_compiled_ways(seed, tmp_path):
    check(seed, "all three" if seed % 4 == 3 else "compile", tmp_path)
