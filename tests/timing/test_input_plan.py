import collections

from hypothesis import given
from hypothesis import strategies as st

from benchlib.results.records import DataUse, InputUse, Pilot, Signs, Warmup
from benchlib.timing.input_plan import plan_inputs

call_times = st.floats(1e-6, 0.1)


def planned(use, call_s, rounds, is_cached):
    pilot = Pilot(case=0, warmup=Warmup(mean_s=call_s), inputs=use)
    pilot.signs = Signs(returns_old_result=is_cached)
    plan = plan_inputs([pilot], 0.01, rounds, 0.4)
    return plan, [plan.of_round(number) for number in range(rounds)]


@given(st.integers(1, 400), st.integers(1, 12), call_times, st.booleans(), st.booleans())
def test_the_rounds_cover_the_checked_data_evenly(count, rounds, call_s, is_whole, is_cached):
    total = count if is_whole else 10 * count
    use = InputUse(call_s=call_s, data=DataUse(checked=count, read=total, total=total))
    plan, all_rounds = planned(use, call_s, rounds, is_cached)
    met = collections.Counter()
    for inputs in all_rounds:
        met.update({*inputs.numbers, inputs.first} if plan.is_one_pass else inputs.numbers)
        if plan.is_one_pass:
            assert 1 <= inputs.calls * inputs.turns <= len(inputs.numbers)
            assert inputs.first not in inputs.numbers
        else:
            assert inputs.calls * inputs.turns >= len(inputs.numbers)
    assert set(met) == set(range(count)) and len(set(met.values())) == 1


@given(call_times, call_times, st.booleans())
def test_drawn_inputs_repeat_only_if_drawing_is_slow_and_there_is_no_cache(
    call_s, draw_s, is_cached
):
    _, (first, second) = planned(InputUse(call_s=call_s, draw_s=draw_s), call_s, 2, is_cached)
    assert first.is_pool == (draw_s > call_s and not is_cached)
    assert first.numbers[-1] < second.numbers[0]
