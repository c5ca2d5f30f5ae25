"""The gate, on invented runs: no test here depends on this machine's speed."""

import json
import math
import random
import re
import shutil
import tracemalloc

import pytest

import benchlib
from benchlib import InputError
from benchlib.machine import system_info
from benchlib.report.diff import render
from benchlib.results import store
from benchlib.results.diff import diff, load_sweep
from benchlib.results.records import Pilot, Round, Trial
from benchlib.results.stats import drift
from benchlib.results.stats.costs import Cost
from benchlib.studies.compare import compare_runs


def invented(seed, factors, slow_share=0.3, torch="2.14", gauged=True, rounds=10, folder=None):
    """`factors` gives each case's work, or its status. The machine is slow in some rounds."""
    rng = random.Random(seed)
    manifest = {
        "format": store.FORMAT,
        "created": f"2026-01-{seed % 28 + 1:02}T00:00:00+00:00",
        "git_commit": None,
        "settings": {"compare": None, "threads": 1, "check": True, "device": "cpu"},
        "environment": {
            "hardware": {"cpu": "c", "instructions": "i", "memory_gib": 1}
            | {"usable_cores": 1, "logical_cores": 1},
            "software": {"torch": torch},
            "flags": {},
            "variables": {},
        },
        "warnings": [],
        "fingerprints": {},
        "cases": [{"benchmark": "b", "n": name} for name in factors],
    }
    records = []
    for case, factor in enumerate(factors.values()):
        if isinstance(factor, str):
            records.append(Pilot(case=case, status=factor, reason="<why>"))
            continue
        records.append(Pilot(case=case))
        for number in range(rounds):
            pace = (2 if rng.random() < slow_share else 1) * math.exp(rng.gauss(0, 0.02))
            time = 1e-3 * factor * pace ** (0.5 + case % 5 / 10) * math.exp(rng.gauss(0, 0.02))
            gauges = {"pace_s": 3e-5 * pace} if gauged else {}
            trial = Trial(case=case, loops=1, seconds=[time] * 3, turns=[0, 1, 2], **gauges)
            records.append(Round(number=number, trials=[trial]))
    if folder:
        with store.open_run(folder, manifest, False) as (_, journal):
            for record in records:
                journal.add(record)
        return folder
    history = store.History()
    for record in records:
        history.add(record)
    return {"": benchlib.Run(manifest, history, None)}


EVEN = dict.fromkeys(range(100), 1.0)


def named(found, verdict):
    return [case.axes["n"] for case in found.cases if case.verdict == verdict]


def test_a_slower_machine_raises_no_alarm_and_hides_no_regression():
    alarms = caught = 0
    for seed in range(20):
        old = invented(seed, EVEN, slow_share=0.2)
        alarms += diff(old, invented(seed + 100, EVEN, slow_share=0.7)).failed
        found = diff(old, invented(seed + 200, EVEN | {seed: 1.3}, slow_share=0.7))
        caught += named(found, "slower") == [seed]
    assert alarms <= 1
    assert caught >= 18


def test_a_slowdown_of_every_case_is_no_drift():
    found = diff(invented(0, EVEN), invented(1, dict.fromkeys(EVEN, 1.3)))
    assert len(named(found, "slower")) >= 95


def test_without_gauges_a_shared_change_is_inconclusive():
    old = invented(0, EVEN, slow_share=0, gauged=False)
    found = diff(old, invented(1, dict.fromkeys(EVEN, 1.3) | {7: 2.0}, slow_share=0))
    assert named(found, "slower") == [7]
    assert len(named(found, "inconclusive")) == 99


def test_one_round_is_inconclusive_however_large_the_change():
    found = diff(invented(0, {1: 1.0}, rounds=1), invented(1, {1: 9.0}, rounds=1))
    assert named(found, "inconclusive") == [1]


def test_cases_without_a_partner_are_listed_and_a_new_failure_fails_the_gate():
    old = {1: 1.0, 2: 1.0, 3: 1.0, 4: "error", 5: "error", 6: 1.0}
    new = {7: 1.0, 6: "unsupported", 5: 1.0, 4: "timeout", 3: "crashed", 1.0: 1.0}
    found = diff(invented(0, old, slow_share=0), invented(1, new, slow_share=0), 20)
    assert [case.verdict for case in found.cases] == [
        *("same", "missing", "newly failing", "still failing"),
        *("newly working", "newly unsupported", "added"),
    ]
    assert found.failed


@pytest.mark.parametrize("how", ["unsupported", "killed", "a report is missing"])
def test_a_run_that_measured_less_than_the_old_one_fails_the_gate(how):
    old, new = invented(0, {1: 1.0, 2: 1.0}), invented(1, {1: 1.0, 2: 1.0})
    if how == "unsupported":
        new = invented(1, {1: "unsupported", 2: "unsupported"})
    elif how == "killed":
        del new[""].history.latest[1]
    else:
        old, new = {"a/quick": old[""], "b/quick": old[""]}, {"a/quick": new[""]}
    assert diff(old, new).failed


def test_a_slower_case_is_named_first_with_the_rounds_that_would_decide_it():
    for seed in range(10):
        old, new = (
            invented(s, work, rounds=5) for s, work in enumerate([EVEN, EVEN | {42: 1.3}], 2 * seed)
        )
        for run in (old[""], new[""]):
            rng = random.Random(seed + (run is new[""]) / 2)
            for trial in (t for stored in run.history.all_rounds for t in stored.trials):
                trial.seconds = [trial.seconds[0] * math.exp(rng.gauss(0, 0.06))] * 3
        lines = render(diff(old, new), "table").splitlines()
        first = lines[lines.index("") + 2]
        assert re.match(r"n = 42 +(slower|inconclusive .* about \d+ rounds)", first), first
        assert re.fullmatch(r"Unjudged: \d+ of 100 cases\.", lines[-1])


def with_times(run, factors, pace_factor=1):
    """The run with those multiples of each trial's time as its samples."""
    for trial in run[""].history.good_trials(0).values():
        trial.seconds = [trial.seconds[0] * factor for factor in factors]
        trial.turns, trial.pace_s = list(range(len(factors))), trial.pace_s * pace_factor
    return run


@pytest.mark.parametrize(("factors", "change"), [([1, 5, 5, 5], 3), ([1] * 19 + [11], 0.5)])
def test_a_slowdown_of_only_some_calls_counts_in_full(factors, change):
    old, new = (invented(seed, {1: 1.0}, slow_share=0) for seed in (0, 1))
    (case,) = diff(old, with_times(new, factors), 10).cases
    assert (case.verdict, case.change) == ("slower", pytest.approx(change, rel=0.1))
    assert case.new_s == new[""].table().mean_s[0]


def test_code_that_slows_the_pace_loop_beyond_any_drift_is_still_slower():
    old, new = (invented(seed, {1: 1.0}, slow_share=0) for seed in (0, 1))
    assert diff(old, with_times(new, [27], pace_factor=24)).cases[0].verdict == "slower"


def test_code_that_leaves_tracemalloc_on_is_slower(measure):
    def setup(traces):
        if traces:
            tracemalloc.start(25)
        return lambda: [str(number) for number in range(1000)]

    # The samples are short, so that most are undisturbed on a busy machine too.
    old, new = (
        measure({"s": lambda t=t: setup(t)}, rounds=12, seconds=0.3, threads=1) for t in (0, 1)
    )
    assert diff({"": old}, {"": new}).cases[0].change > 2


@pytest.mark.slow
def test_a_gate_fails_on_what_was_not_judged_unless_it_is_told_not_to(cli, tmp_path):
    old = invented(0, {1: 1.0}, rounds=1, folder=tmp_path / "old")
    new = invented(1, {1: 9.0}, rounds=1, folder=tmp_path / "new")
    done = cli("diff", old, new, "--fail-over", "5")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "Unjudged: 1 of 1 case.")
    for options, status in (["--fail-over", "5", "--no-strict"], 0), (["--strict"], 1), ([], 0):
        assert cli("diff", old, new, *options).returncode == status
    quiet = [invented(s, {1: 1.0 - s / 25}, slow_share=0, folder=tmp_path / str(s)) for s in (0, 1)]
    done = cli("diff", *quiet, "--fail-over", "5")
    assert (done.returncode, "inconclusive" in done.stdout) == (0, True)


@pytest.mark.parametrize("slope", [0, 0.5, 1])
@pytest.mark.parametrize("scatter", [0.01, 0.2])
def test_the_bounds_of_one_case_hold_however_it_follows_the_pace(slope, scatter):
    def timing(rng, pace, work):
        paces = {number: pace * rng.lognormvariate(0, scatter) for number in range(5)}
        seconds = {n: work * paces[n] ** slope * rng.lognormvariate(0, 0.03) for n in paces}
        return drift.Timing({n: Cost(seconds[n], 1, 0) for n in paces}, paces)

    rng, covered = random.Random(0), 0
    for _ in range(300):
        cases = [(timing(rng, 1, 1), timing(rng, 1.3, 1.1))]
        (change,) = drift.estimate_changes(cases, drift.measure_drift(cases), same_machine=True)
        covered += change.speedup(1).low <= 1 / 1.1 <= change.speedup(1).high
    assert covered >= 0.87 * 300  # each bound may miss in 5%


def test_arm_machines_are_told_apart():
    def name(*parts):
        cores = (
            f"model name\t: ARMv8\nCPU implementer\t: 0x41\nCPU part\t: {p}\n\n" for p in parts
        )
        return system_info.name_from_cpuinfo("".join(cores))

    assert len({name("0xd0c"), name("0xd40"), name("0xd40", "0xd05")}) == 3
    assert system_info.name_from_cpuinfo("cpu family\t: 6\nmodel name\t: Xeon X\n") == "Xeon X"


def test_macs_are_told_apart(monkeypatch):
    monkeypatch.setattr(system_info, "name_from_cpuinfo", lambda text: "")
    monkeypatch.setattr(system_info.subprocess, "check_output", lambda *_, **__: "Apple M2\n")
    monkeypatch.setattr(system_info.sys, "platform", "darwin")
    assert system_info._cpu_name() == "Apple M2"


def test_markdown_says_what_differs_and_keeps_text_as_text():
    name = "<img>|*a*"
    found = diff(invented(0, {name: 1.0, "b": 1.0}), invented(1, {name: 2.0, "b": 1.0}, torch="3"))
    text = render(found, "markdown")
    assert "torch (2.14 → 3)" in text
    assert r"| &lt;img&gt;\|\*a\* | slower |" in text


def test_runs_with_nothing_in_common_are_refused():
    with pytest.raises(InputError, match="no measured case in common"):
        diff(invented(0, {1: 1.0}), invented(0, {2: 1.0}))


def test_sweeps_are_matched_report_by_report(tmp_path):
    for sweep, factor in (("old", 1.0), ("new", 2.0)):
        invented(0, {1: 1.0}, folder=tmp_path / sweep / "a/quick")
        invented(1, {1: factor}, folder=tmp_path / sweep / "b/quick")
    found = diff(load_sweep(tmp_path / "old"), load_sweep(tmp_path / "new"))
    assert [case.axes["report"] for case in found.cases if case.verdict == "slower"] == ["b/quick"]


def test_the_commands_status_is_the_gate(cli, tmp_path):
    old = invented(0, {1: 1.0, 2: 1.0}, folder=tmp_path / "old")
    new = invented(1, {1: 1.0, 2: 1.5}, folder=tmp_path / "new")
    done = cli("diff", old, new, "--fail-over", "5%", "--format", "json")
    assert (done.returncode, json.loads(done.stdout)[0]["n"]) == (1, 2)
    assert cli("diff", old, new, "--fail-over", "80").returncode == 0
    assert cli("diff", old, new, "--fail-over", "-1").returncode == 2


@pytest.mark.slow
def test_the_compare_notebook_shows_a_history(cli, root, tmp_path):
    for day, factor in enumerate((1.0, 1.0, 1.6)):
        invented(day, {1: 1.0, 2: factor}, folder=tmp_path / f"runs/<day {day}>")
    invented(0, {9: 1.0}, folder=tmp_path / "runs/unrelated")
    (tmp_path / "weekly.yaml").write_text("runs: runs\n")
    shutil.copy(root / "notebooks/compare.ipynb", tmp_path)
    done = cli("run", "weekly.yaml", "--notebook", "compare.ipynb", "--out", "o", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "From <day 0> to <day 2>: 1 of 2 cases is clearly more than 5% slower." in done.stderr
    assert (tmp_path / "o/compare/weekly/report.html").read_text().count("<img") == 2


@pytest.mark.parametrize(("is_retaken", "verdict"), [(True, "slower"), (False, "inconclusive")])
def test_a_case_is_judged_only_if_its_disturbed_turns_were_taken_again(is_retaken, verdict):
    new = invented(1, EVEN | {7: 10.0})
    for trial in new[""].history.good_trials(7).values():
        trial.disturbed = dict.fromkeys(trial.turns[::2], 0.5)
        trial.retaken = list(trial.disturbed) if is_retaken else []
    case = diff(invented(0, EVEN), new).cases[7]
    assert (case.verdict, case.unjudged) == (verdict, verdict == "inconclusive")


def test_side_by_side_keeps_two_configs_with_the_same_cases_apart(tmp_path):
    invented(0, {1: 100.0}, folder=tmp_path / "a/net/cpu")
    for sweep in ("a", "b"):
        invented(0, {1: 1.0}, folder=tmp_path / sweep / "net/gpu")
    times = compare_runs([tmp_path / "a", tmp_path / "b"], None, 5).times
    assert times.total_s[0] == times.total_s[1]


def test_a_gate_that_compared_no_time_does_not_pass():
    assert not diff(invented(0, {1: "error"}), invented(1, {1: 1.0})).is_fully_judged


def test_waiting_in_the_old_run_hides_no_slowdown():
    old = with_times(invented(0, {1: 1.0}, slow_share=0, rounds=40), [1.09])
    for trial in old[""].history.good_trials(0).values():
        trial.disturbed = {0: 0.08}
    assert diff(old, invented(1, {1: 1.09}, slow_share=0, rounds=40)).cases[0].unjudged


def test_an_axis_with_the_name_of_a_column_keeps_its_values():
    old, new = (invented(seed, {"fused": 1, "plain": 2}) for seed in (1, 2))
    for runs in (old, new):
        cases = [{"benchmark": "b", "change": case["n"]} for case in runs[""].manifest["cases"]]
        runs[""] = benchlib.Run(runs[""].manifest | {"cases": cases}, runs[""].history, None)
    rows = json.loads(render(diff(old, new), "json"))
    assert {row["axis_change"] for row in rows} == {"fused", "plain"}
    assert all(abs(row["change"]) < 1 for row in rows)
