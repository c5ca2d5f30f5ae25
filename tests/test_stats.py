import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchlib.report import units
from benchlib.timing.analysis import pairing, stats
from benchlib.timing.analysis.stats import Estimate
from benchlib.timing.runner.plan import count_rounds
from benchlib.timing.spec.records import Pilot, Trial
from benchlib.timing.spec.settings import Settings

times = st.lists(st.floats(1e-9, 1e3), min_size=2, max_size=12)


def trial(seconds, turns=None):
    return Trial(case=0, seconds=seconds, turns=turns or list(range(len(seconds))))


def test_the_interval_is_students_on_logarithms():
    found = stats.mean_over_rounds([math.e, math.e**2, math.e**3])
    margin = 4.302653 / math.sqrt(3)
    assert [math.log(x) for x in (found.low, found.value, found.high)] == pytest.approx(
        [2 - margin, 2, 2 + margin]
    )


def test_one_round_gives_no_interval_and_no_verdict():
    found = stats.mean_over_rounds([2.0])
    assert (found.low, found.high, stats.verdict(found)) == (None, None, "inconclusive")


@given(times, times)
def test_swapping_the_variants_inverts_the_speedup(first, second):
    a, b = ({n: trial([x]) for n, x in enumerate(side)} for side in (first, second))
    forth, back = stats.speedup(a, b), stats.speedup(b, a)
    assert forth.value * back.value == pytest.approx(1)
    assert forth.low * back.high == pytest.approx(1)


def test_a_slow_spell_cancels_between_neighbouring_turns():
    baseline, candidate = trial([2, 2, 20, 20, 20]), trial([1, 1, 1, 10, 10])
    assert pairing.round_speedup(baseline, candidate) == pytest.approx(2)


def test_intervals_cover_the_truth_when_each_process_has_its_own_luck():
    rng = random.Random(0)

    def rounds(level):
        lucks = (rng.lognormvariate(0, 0.03) for _ in range(8))
        return {
            n: trial([level * luck * rng.lognormvariate(0, 0.01) for _ in range(9)])
            for n, luck in enumerate(lucks)
        }

    found = [stats.speedup(rounds(1.05), rounds(1)) for _ in range(600)]
    assert 0.93 < sum(f.low <= 1.05 <= f.high for f in found) / len(found) < 0.975


@pytest.mark.parametrize(
    ("figures", "text"),
    [
        ((1.31, 1.27, 1.35), "1.31x faster [1.27, 1.35]"),
        ((0.5, 0.4, 0.625), "2.00x slower [1.60, 2.50]"),
        ((333.9, 312.3, 357.0), "334x faster [312, 357]"),
        ((1.003, 1.001, 1.005), "same: speed-up 1.003x [1.001, 1.005]"),
        ((1.04, 0.97, 1.11), "inconclusive: speed-up 1.04x [0.97, 1.11]"),
    ],
)
def test_verdicts(figures, text):
    assert units.speedup(*figures, stats.verdict(Estimate(*figures))) == text


def test_a_trend_must_repeat_to_count():
    rising, flat = trial([1, 1.1, 1.2, 1.3, 1.4, 1.5]), trial([1] * 6)
    assert stats.trend([rising] * 4) == 1
    assert stats.trend([rising, flat, flat, flat]) == 0


def test_a_slow_first_sample_is_no_trend():
    assert stats.trend([trial([1.4, 1, 1, 1, 1])] * 8) == 0


@pytest.mark.parametrize(
    ("call_s", "seconds", "rounds"), [(1e-6, 0.4, 8), (1e-6, 2, 40), (60, 0.4, 3)]
)
def test_rounds_fit_the_budget(call_s, seconds, rounds):
    pilot = Pilot(case=0, call_s=call_s, first_call_s=call_s)
    assert count_rounds([pilot], Settings(seconds=seconds)) == rounds
