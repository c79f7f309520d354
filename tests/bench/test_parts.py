"""The named layers, the timing rules and the kernels that find the CPU's limits."""

import numpy as np
import pytest

from gradkernels._bench import limits, timing
from gradkernels._bench.layers import text
from gradkernels._bench.suites import SUITES
from gradkernels._cli.command import _parser
from gradkernels._cli.selection import selected

ENTRIES = [entry for suite in SUITES.values() for entry in suite.entries]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_a_named_layer_is_valid_at_both_sizes(entry):
    cropped, full = entry.sized(full=False), entry.sized(full=True)
    assert np.prod(full.y) >= np.prod(cropped.y) > 0
    assert all(variant.y for variant in cropped.variants())


def test_the_listing_can_be_typed_back(command, monkeypatch):
    monkeypatch.setattr(text, "_BYTES_PER_ELEMENT", 0)
    listing = command("bench --list").out
    for entry in ENTRIES:
        assert text.spell(entry.layer) in listing
        assert text.parse(text.spell(entry.layer).split()) == entry.layer


def test_the_large_layer_runs_only_when_named():
    def suites(*words):
        given = _parser().parse_args(["bench", *words])
        return {case.suite for case in selected(given, quick=False, full_size=False)}

    assert suites() == SUITES.keys() - {"conv-large"}
    assert suites("conv-large") == {"conv-large"}


def test_rivals_take_turns_and_cold_calls_and_outliers_do_not_count():
    turns = []

    def timer(name, seconds):
        def time(count):
            turns.append(name)
            usual = 100 * seconds if len(turns) == 5 else seconds
            return [2 * seconds] + [usual] * (count - 1)

        return time

    medians = timing.interleaved({"a": timer("a", 0.02), "b": timer("b", 0.001)})
    assert medians == {"a": 0.02, "b": 0.001}
    assert turns == ["a", "b"] * 6


def test_every_counted_multiply_add_leaves_a_result():
    call, flops = limits.multiply_adds()
    sums = call()
    np.testing.assert_allclose(sums, 1, rtol=1e-6)  # The fixed point of s = s/2 + 1/2.
    assert flops == 2 * limits._STEPS * sums.size


@pytest.mark.parametrize("traffic", [1, 200_000, 3_000_001])
def test_the_copy_moves_all_of_its_bytes(traffic):
    threaded, _ = limits.copies(traffic)
    threaded().fill(0)
    sink = threaded()
    assert traffic <= 2 * sink.nbytes < traffic + 130
    assert (sink == 1).all()
