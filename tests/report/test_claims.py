"""On runs with ties, failures and wide intervals, the table bears out every claim."""

import itertools
import re

from hypothesis import given, settings
from hypothesis import strategies as st
from invented_runs import invented

from benchlib import grid, notebook, units
from benchlib.report import claims
from benchlib.results.leaders import find_leads

CASES = grid(kind=["x", "y"], n=[1, 2, 3], v=list("abc"))
ROUNDS = st.builds(
    lambda time, spread, order: [time * spread**power for power in order],
    st.sampled_from([1, 1.01, 2, 5]),
    st.sampled_from([1.001, 1.001, 1.05, 2]),
    st.permutations([-1, 0, 1]),
)
RUNS = st.tuples(
    *(ROUNDS if c["v"] == "a" else st.one_of(*[ROUNDS] * 3, st.just([])) for c in CASES)
).map(lambda times: invented(CASES, times, compare="v"))


@settings(max_examples=25, deadline=None)
@given(RUNS)
def test_winners_and_their_stretches(run):
    table, leads = run.table(), find_leads(run)
    for lead in leads:
        own = table.loc[[*lead.leaders, *lead.beaten]]
        assert table.speedup[lead.best] == own.speedup.max()
        if win := claims.win_of(run, lead):
            assert table.verdict[win.row] == ("faster" if win.row == win.winner else "slower")
        assert win or lead.tied
    clear = {lead.best for lead in leads if not lead.tied}
    for kind in "xy":
        line = [lead for lead in leads if table.kind[lead.best] == kind]
        for stretch in claims.winning_stretches(run, line, "n"):
            assert clear.issuperset(stretch.cases) and table.v[stretch.cases].nunique() == 1
            between = [
                x for x in line if stretch.values[0] <= table.n[x.best] <= stretch.values[-1]
            ]
            assert len(between) == len(stretch.cases)


@settings(max_examples=25, deadline=None)
@given(RUNS)
def test_splits_orders_and_figures(run):
    table = run.table()
    timed, rows = table[table.status == "ok"], table[(table.v == "b") & table.speedup.notna()]
    if split := claims.deciding_axis(rows, ["kind", "n"]):
        best, worst = (rows.verdict[rows[split.axis] == each] for each in (split.best, split.worst))
        assert (best == "faster").sum() > (best == "slower").sum()
        assert (worst == "faster").sum() < (worst == "slower").sum()
    first, *tied = claims.highest(timed, 1 / timed.mean_s)
    assert (timed.drop([first, *tied]).low_s > timed.high_s[first] * 0.999).all()

    text = " ".join([*notebook.fastest(run), *notebook.fastest_in_each(run)])
    text += " ".join(notebook.verdicts(run, "b", "a"))
    assert set(re.findall(r"[\d.]+ m?s\b", text)) <= set(map(units.duration, timed.mean_s))
    ratios = list(itertools.chain(timed.speedup, 1 / timed.speedup))
    for quoted in re.findall(r"([\d.]+)x (?:faster|slower)", text):
        assert min(abs(float(quoted) / ratio - 1) for ratio in ratios) < 0.006
