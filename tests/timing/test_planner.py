"""How many rounds a plan has, and whether they get new sides."""

import pytest

from benchlib.results.records import Pilot, Warmup
from benchlib.spec.settings import Settings
from benchlib.timing.planner import make_plan


def plan(open_s=0.0, **settings):
    pilots = [Pilot(case=case, warmup=Warmup(call_s=1e-3, mean_s=1e-3)) for case in (0, 1)]
    return make_plan(pilots, Settings(compare="variant", **settings), False, 0.0, open_s)


@pytest.mark.parametrize(
    ("device", "seconds", "rounds"), [("cpu", 0.4, 8), ("cpu", 0.2, 5), ("cuda", 0.2, 8)]
)
def test_a_short_comparison_has_fewer_rounds_only_where_they_cost_a_fork(device, seconds, rounds):
    assert plan(device=device, seconds=seconds).rounds == rounds


def test_rounds_that_are_shorter_than_a_fork_keep_their_sides_unless_the_user_asks_for_more():
    assert plan(open_s=0.025).renews_sides
    assert plan(open_s=0.0, seconds=0.1).renews_sides
    assert not plan(open_s=0.025, seconds=0.1).renews_sides
    assert plan(open_s=0.025, seconds=0.1, rounds=5).renews_sides
    assert plan(open_s=0.025, seconds=0.1, precision="1%").renews_sides
