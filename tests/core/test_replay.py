"""A repeated call on NumPy arrays runs in native code, and must do what a first call would."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradkernels as gk
from gradkernels._core import recording, replay
from gradkernels._core.operator import describer
from tests.support.checks import assert_accurate, threads

DRAW = np.random.default_rng(0)


def image(shape=(2, 3, 8, 8), dtype=np.float32):
    return DRAW.standard_normal(shape).astype(dtype)


def test_a_repeated_call_runs_no_python_of_the_library(run_in_python):
    for _ in range(3):
        run_in_python.clear()
        assert_accurate(gk.avg_pool2d(x := image(), 2), gk.reference.avg_pool2d(x, 2))
    assert not run_in_python


def test_arrays_that_differ_in_more_than_their_address_are_told_apart():
    x = image()
    unaligned = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), 1)
    unaligned[:] = x
    kinds = [x, x.astype(">f4"), x[..., ::-1], x.transpose(0, 1, 3, 2), unaligned]
    kinds += x.astype(np.float16), np.broadcast_to(x[:1], x.shape)
    for given in kinds * 3:
        assert_accurate(gk.avg_pool2d(given, 2), gk.reference.avg_pool2d(given, 2))


@pytest.mark.parametrize(
    "wrong", [lambda x: x.view(np.int32), np.ma.masked_array, lambda x: x.tolist()]
)
def test_a_wrong_array_is_refused_after_a_right_one_of_its_shape(wrong):
    for _ in range(3):
        gk.avg_pool2d(x := image(), 2)
    with pytest.raises(gk.InvalidArgumentError):
        gk.avg_pool2d(wrong(x), 2)


@pytest.mark.parametrize("wrong", [2.0, True, 2 + 2**64, "2", (2, 2.0), [[2, 2]]], ids=repr)
def test_a_wrong_attribute_is_refused_after_one_that_equals_it(wrong):
    x = image()
    for right in (2, 1, (2, 2)) * 2:
        gk.avg_pool2d(x, right)
    with pytest.raises(gk.InvalidArgumentError):
        gk.avg_pool2d(x, wrong)


def test_a_list_that_changes_is_read_again():
    x, window = image(), [2, 2]
    for window[1] in (2, 4) * 3:
        assert gk.avg_pool2d(x, window).shape[-1] == 8 // window[1]


def test_a_shape_or_an_attribute_in_an_array_is_read_again():
    x, dy = image(), image((2, 3, 4, 4))
    for side in (2, 4) * 3:
        assert gk.avg_pool2d(x, np.array([side, side])).shape[-1] == 8 // side
    for side in (8, 9) * 3:
        assert gk.avg_pool2d_grad(dy, np.array([2, 3, side, side]), 2).shape[-1] == side


def test_a_replay_follows_the_settings(run_in_python, monkeypatch):
    x = image()

    def misses():
        run_in_python.clear()
        gk.avg_pool2d(x, 2), gk.avg_pool2d(x, 2)
        return len(run_in_python)

    replay.forget_routes()
    assert (misses(), misses()) == (1, 0)
    with threads(7):
        assert misses() == 1
    monkeypatch.setenv("GRADKERNELS_WINOGRAD", "maybe")
    with pytest.raises(gk.InvalidArgumentError, match="GRADKERNELS_WINOGRAD"):
        misses()


def test_all_routes_together_keep_a_bounded_number_of_plans(run_in_python, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_RECORDED_CALLS", 5)
    replay.forget_routes()
    for side in range(2, 12):
        gk.avg_pool2d(image((1, 1, 2, side)), 1), gk.avg_pool3d(image((1, 1, 1, 2, side)), 1)
        assert 0 < sum(map(len, replay._every.values())) <= 5


def test_threads_that_share_a_route_do_not_meet():
    images, w = [image((1, 24, 20, 20)) for _ in range(8)], image((24, 24, 3, 3))

    def convolve(x):
        return gk.conv2d(x, w, (1,) * 4, (1,) * 4, data_format="NCHW", filter_format="NCHW")

    expected = list(map(convolve, images))
    with threads(3), ThreadPoolExecutor(4) as callers:
        assert all(map(np.array_equal, callers.map(convolve, images * 50), expected * 50))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no interval timers")
def test_a_signal_is_handled_between_the_calls_of_a_route():
    def chain(recorder, x, first, final):
        for target in first, *[None] * 200, final:
            call = describer(gk.avg_pool2d)(x, 3, 1, 1, out=target)
            x = recorder.run_as_it_is(call, is_in_place=target is not None)
        return recorder.run_as_it_is(describer(gk.avg_pool2d)(x, 1))

    def interrupt(*_):
        if arrays[1, 0, 0, 0, 0]:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)  # A periodic one would flood an emulator.

    replayed, arrays = replay.replayer(chain), image((3, 4, 16, 128, 128))
    for _ in range(2):
        replayed(*arrays)
    arrays[1:] = 0
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
        with pytest.raises(KeyboardInterrupt):
            replayed(*arrays)
    finally:
        signal.signal(signal.SIGVTALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert not arrays[2].any()


def test_arrays_whose_lives_overlap_never_share_memory():
    for _ in range(50):
        lives = {i: recording._Life(int(DRAW.integers(1, 999)), i) for i in range(12)}
        for life in lives.values():
            life.last += int(DRAW.integers(0, 4))
        offsets, size = recording._packed(lives)
        for moment in range(15):
            used = np.zeros(size, int)
            for index, life in lives.items():
                used[offsets[index] :][: life.size] += life.first <= moment <= life.last
            assert used.max() <= 1
            assert used.sum() == sum(
                it.size for it in lives.values() if it.first <= moment <= it.last
            )
