"""Looking at the results again and again must not make their intervals lie."""

import math
import random

import numpy as np
import pytest

from benchlib.timing.stats import estimate, stopping
from benchlib.timing.stats.costs import Cost
from benchlib.timing.stats.verdicts import is_no_slower, verdict


@pytest.mark.parametrize(("scatter", "order_effect"), [(0.01, 0), (0.02, 0), (0.02, 0.03)])
def test_an_interval_that_was_sharpened_still_covers(scatter, order_effect):
    rng, covered, runs = random.Random(0), 0, 1000
    for _ in range(runs):
        old, new = {}, {}
        while not stopping.is_precise(old, new, 0.01):
            number, is_first = len(new), len(new) % 2
            time = math.exp(rng.gauss(order_effect * (is_first - 0.5), scatter))
            old[number], new[number] = Cost(1, 1, is_first), Cost(time, 1, 1 - is_first)
        found = (ratio := estimate.speedup(old, new)).estimate()
        is_out_of_reach = order_effect and 1.96 * ratio.fixed_luck > 0.0099
        assert found.half_width <= 0.01 or is_out_of_reach
        covered += found.low <= 1 <= found.high
    # These orders cancel exactly, so the allowance for them is spare.
    assert 0.925 <= covered / runs <= (0.99 if order_effect else 0.98)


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
        old = {n: Cost(len(turns), len(turns), n % 2) for n, turns in enumerate(rounds)}
        for look in (*(look for look in stopping.MARGIN_LOOKS if look < 60), 60):
            new = {n: Cost(sum(rounds[n]), len(rounds[n]), 1 - n % 2) for n in range(look)}
            if stopping.is_decided(old, new, 0.03):
                break
        speedup = estimate.speedup(old, new).estimate()
        passed += is_no_slower(speedup, 0.03)
        failed += verdict(speedup, 0.03) == "slower"
    assert passed < 100 > failed
