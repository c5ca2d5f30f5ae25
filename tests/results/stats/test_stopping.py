"""Looking at the results again and again must not make their intervals lie."""

import math
import random
from statistics import fmean

import numpy as np
import pytest

from benchlib.results.stats import estimate, stopping
from benchlib.results.stats.costs import Cost
from benchlib.results.stats.verdicts import is_no_slower, verdict


@pytest.mark.parametrize("scatter", [0.01, 0.02])
def test_an_interval_that_was_sharpened_still_covers(scatter):
    rng, covered, runs = random.Random(0), 0, 1000
    for _ in range(runs):
        old, new = {}, {}
        while not stopping.is_precise(old, new, 0.01):
            number = len(new)
            old[number], new[number] = Cost(1, 1), Cost(math.exp(rng.gauss(0, scatter)), 1)
        found = estimate.speedup(old, new).estimate()
        assert found.half_width <= 0.01
        covered += found.low <= 1 <= found.high
    assert 0.925 <= covered / runs <= 0.98


@pytest.mark.slow
@pytest.mark.parametrize(("between", "within"), [(0.04, 0.001), (0.02, 0.02), (0.005, 0.04)])
def test_a_change_right_at_the_margin_is_seldom_decided(between, within):
    """Time is up after 60 rounds of 1 to 8 turns."""
    rng, passed, failed = np.random.default_rng(0), 0, 0
    for _ in range(2000):
        times = 1.03 * (
            1 + between * rng.standard_t(5, (60, 1)) + within * rng.standard_t(3, (60, 8))
        )
        rounds = [
            row[:turns] for row, turns in zip(times.tolist(), rng.integers(1, 9, 60), strict=True)
        ]
        old = {n: Cost(1, len(turns)) for n, turns in enumerate(rounds)}
        for look in (*(look for look in stopping.MARGIN_LOOKS if look < 60), 60):
            new = {n: Cost(fmean(rounds[n]), len(rounds[n])) for n in range(look)}
            if stopping.is_decided(old, new, 0.03):
                break
        speedup = estimate.speedup(old, new).estimate()
        passed += is_no_slower(speedup, 0.03)
        failed += verdict(speedup, 0.03) == "slower"
    assert passed < 100 > failed
