"""Seeded arguments, valid or not, at every public function: the right answer or a clear error."""

import collections
import random

import pytest

from gradkernels._core import dispatch, limits
from tests.safety import attempts, attempts_aclnn, attempts_torch
from tests.safety.attempts import REFUSED, RIGHT
from tests.support.checks import threads

ATTEMPTS = attempts.ATTEMPTS | attempts_aclnn.ATTEMPTS | attempts_torch.ATTEMPTS


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """So that an attempt which is valid but enormous is refused, whatever this machine has."""
    monkeypatch.setattr(limits, "memory", lambda: limits.Limit(32 << 20, "this test allows"))
    dispatch.forget_plans()
    with threads(1):
        yield


def shown(value):
    if isinstance(value, dict):
        return {name: shown(item) for name, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [shown(item) for item in value]
    if getattr(value, "shape", ()):
        kind = type(value).__name__, getattr(value, "dtype", ""), getattr(value, "device", "")
        return f"{' '.join(map(str, kind))} {tuple(value.shape)}"
    return "10**many" if isinstance(value, int) and abs(value) > 10**99 else value


def attempt(function, seed):
    """Repeats a failure, given the function and seed of its note."""
    try_once, name = ATTEMPTS[function]
    log = {}
    try:
        return try_once(random.Random(f"{function} {seed}"), name, log)
    except Exception as error:
        error.add_note(f"attempt({function!r}, {seed}): {shown(log)}")
        raise


@pytest.mark.parametrize(
    "count", [80, pytest.param(-(-100_000 // len(ATTEMPTS)), marks=pytest.mark.stress)]
)
@pytest.mark.parametrize("function", ATTEMPTS)
def test_the_right_answer_or_a_clear_error(function, count):
    outcomes = collections.Counter(attempt(function, seed) for seed in range(count))
    assert outcomes[REFUSED]
    assert outcomes[RIGHT]
