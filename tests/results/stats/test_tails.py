import numpy as np
import pytest
import scipy.stats

from benchlib.results.stats import tails


@pytest.mark.parametrize(("quantile", "calls"), [(0.95, 59), (0.95, 500), (0.99, 299)])
def test_a_tails_interval_holds_the_true_quantile(quantile, calls):
    rng, truth = np.random.default_rng(0), scipy.stats.lognorm(1).ppf(quantile)
    found = [tails.order_interval(rng.lognormal(size=calls), quantile) for _ in range(1000)]
    assert 0.935 <= np.mean([each.low <= truth <= each.high for each in found]) <= 0.985


def test_too_few_calls_give_no_tail():
    assert tails.order_interval([1.0] * 58, 0.95) is None
