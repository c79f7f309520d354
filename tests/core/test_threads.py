"""The thread count, and that results do not depend on it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradkernels as gk
from gradkernels._core import settings
from tests.support.checks import assert_all_accurate, refuses, same_bits, summary, threads
from tests.support.data import BFLOAT16
from tests.support.examples import THREADED, every_operator
from tests.support.layers import Conv, Norm, Pool, Resize

LONG_SUMS = {
    "few channels": Conv((3, 2, 20, 40, 44), 3, pads=(1,) * 6).filter_gradient,
    "depthwise": Conv((2, 20, 8, 28, 30), 20, pads=(1,) * 6, groups=20).filter_gradient,
    "strided": Conv((2, 16, 16, 30, 34), 24, strides=(2, 2, 2)).filter_gradient,
    "many channels": Conv((2, 130, 4, 6, 6), 100).filter_gradient,
    "global pooling": Pool((1, 3, 40, 60, 70), (40, 60, 70)).forward,
    "strong enlargement": Resize((1, 3, 3, 4), (300, 400)).gradient,
    "one group": Norm((1, 6, 40, 50, 60), 1).forward,
    "one group's gradient": Norm((1, 6, 40, 50, 60), 1).gradient,
    "many samples": Norm((70, 64, 8, 8), 32).gradient,
}


def check_same_bits_on_any_threads(case):
    expected = case.reference()
    for planned in [case, *case.implementations()]:
        with threads(1):
            serial = planned.run()
        assert_all_accurate(serial, expected, context=summary(planned))
        for count in (2, 3, 7):
            with threads(count):
                assert same_bits(planned.run_guarded(), serial), f"{count}: {summary(planned)}"


@every_operator
def test_same_bits_for_every_thread_count(operator, layout):
    check_same_bits_on_any_threads(THREADED[operator](layout=layout))


@pytest.mark.parametrize("name", LONG_SUMS)
def test_long_sums_have_the_same_bits_for_every_thread_count(name, layout):
    check_same_bits_on_any_threads(LONG_SUMS[name](layout=layout))


def test_concurrent_calls_do_not_disturb_each_other():
    cases = [make(BFLOAT16) for make in THREADED.values()]
    with threads(2), ThreadPoolExecutor(4) as pool:
        expected = [case.run() for case in cases]
        results = list(pool.map(lambda case: case.run(), cases * 3))
    assert all(map(same_bits, results, expected * 3))


def test_the_count_follows_the_first_source_that_is_set(monkeypatch):
    monkeypatch.setitem(settings.chosen, "threads", None)
    monkeypatch.setattr(settings, "_quota", lambda: 1024)
    monkeypatch.delenv("GRADKERNELS_NUM_THREADS", raising=False)
    assert gk.get_num_threads() == torch.get_num_threads()
    monkeypatch.setenv("GRADKERNELS_NUM_THREADS", "5")
    assert gk.get_num_threads() == 5
    gk.set_num_threads(3)
    assert gk.get_num_threads() == 3


@pytest.mark.parametrize("count", [0, -1, 1025, 2.0, True, None])
def test_a_bad_count_is_refused(count):
    with refuses("n", count):
        gk.set_num_threads(count)


def test_a_bad_count_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setitem(settings.chosen, "threads", None)
    monkeypatch.setenv("GRADKERNELS_NUM_THREADS", "many")
    with refuses("GRADKERNELS_NUM_THREADS", "many"):
        gk.get_num_threads()
