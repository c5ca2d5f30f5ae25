import json

import psutil
import pytest
import torch

from benchlib import InputError
from benchlib.studies import calibration
from benchlib.studies.calibration import Answer
from benchlib.studies.calibration.load import bursty_load


@pytest.mark.parametrize("workload", calibration.WORKLOADS)
def test_a_planted_slowdown_is_that_much_more_work_with_the_same_result(workload):
    counts, results = [], []
    for percent in (0, 5):
        torch.manual_seed(0)
        call = calibration.planted(workload, percent)
        with torch.profiler.profile() as profile:
            results.append(call())
        counts.append(sum(event.name.startswith("aten::") for event in profile.events()))
    assert counts[1] * 100 == counts[0] * 105
    assert torch.equal(*results)


def test_the_load_ends_with_its_block_even_after_a_failure():
    with pytest.raises(KeyError), bursty_load() as ids:
        assert all(map(psutil.pid_exists, ids))
        raise KeyError
    assert ids
    assert not any(map(psutil.pid_exists, ids))


def test_answers_are_scored_against_the_truth_and_resumed(tmp_path):
    answers = {
        (0, 0): Answer(1.0, "same", 0.99, 1.01),
        (0, 1): Answer(1.04, "slower", 1.02, 1.06),
        (5, 0): Answer(1.05, "slower", 1.04, 1.06),
        (5, 1): Answer(1.05, "inconclusive"),
    }

    def conduct(repeats, conditions, resume):
        trials = calibration.schedule(["idle"], ["model"], [0, 5], repeats)
        return calibration.conduct(
            trials, lambda t: answers.pop((t.percent, t.repeat)), tmp_path, conditions, resume
        )

    conduct(1, {"seconds": 1}, False)
    with pytest.raises(InputError, match="already holds"):
        conduct(2, {"seconds": 1}, False)
    with pytest.raises(InputError, match="What changed: seconds"):
        conduct(2, {"seconds": 2}, True)
    (row,) = calibration.rates(conduct(2, {"seconds": 1}, True), ["load"]).itertuples()
    assert (row.trials, row.coverage, row.false_alarms, row.detection) == (4, 2 / 3, 0.5, 0.5)
    assert row.error_p90 == pytest.approx(0.028)


@pytest.mark.slow
def test_the_notebook_reports_rates(cli, root, tmp_path):
    options = ["-p", "workloads", "model", "-p", "rounds", "2", "-p", "seconds", "0.01"]
    done = cli("run", root / "params/calibration/quick.yaml", "--out", tmp_path, *options)
    assert done.returncode == 0, done.stderr
    assert "detected the 5% slowdown in" in done.stderr
    page = (tmp_path / "calibration/quick/report.html").read_text()
    assert "of 4 confidence intervals contain" in page and "too few for a firm answer" in page
    assert "With new inputs (192×192), the output differs" in page
    stored = json.loads((tmp_path / "calibration/quick/calibration.json").read_text())
    assert {(t["load"], t["percent"]) for t in stored["trials"]} == {
        (load, percent) for load in ("idle", "loaded") for percent in (0, 5)
    }
