"""The tool that fits the cost model."""

import subprocess
import sys

import numpy as np

from tools import fit_costs


def test_it_recovers_the_constants_behind_made_up_timings():
    rng, count = np.random.default_rng(0), len(fit_costs.CONSTANTS)
    factors = rng.uniform(0.5, 2, count)
    timings = [
        fit_costs.Timing(call // 5, 1 + parts @ factors, 1 + parts.sum(), parts.tolist())
        for call, parts in enumerate(rng.exponential(size=(10_000, count)) ** 3)
    ]
    np.testing.assert_allclose(fit_costs.fit(timings), factors, rtol=0.02)
    assert fit_costs.errors(timings, fit_costs.predicted(timings, factors)) == ["0%"] * 4


def test_it_prints_every_constant_and_the_errors():
    command = [sys.executable, fit_costs.__file__, "--layers", "1"]
    words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert set(fit_costs.CONSTANTS) <= set(words)
    assert sum(word.endswith("%") for word in words) == 8
