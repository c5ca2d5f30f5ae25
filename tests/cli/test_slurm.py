"""Against the real daemons that `.ci/with-slurm` starts."""

import itertools
import json
import os
import re
import subprocess
import sys
import time

import pytest

import benchlib
from benchlib import InputError
from benchlib.cli.sweep.slurm import parse_minutes
from benchlib.results import store

needs_slurm = pytest.mark.skipif(
    not os.environ.get("BENCHLIB_TEST_SLURM"), reason="run the tests under .ci/with-slurm"
)


@pytest.mark.parametrize(
    ("text", "expected"), [("90", 90), ("8H", 480), ("2d", 2880), ("1-02:00:30", 1561)]
)
def test_a_time_limit_is_read_in_minutes(text, expected):
    assert parse_minutes(text) == expected


@pytest.mark.parametrize("text", ["", "0", "8:00", "soon"])
def test_an_unclear_time_limit_is_refused(text):
    with pytest.raises(InputError, match="Bad time limit"):
        parse_minutes(text)


def facts_of(folder):
    job = (folder / ".slurm-job").read_text().split()[0]
    text = subprocess.check_output(["scontrol", "show", "job", job], text=True)
    return dict(re.findall(r"(\w+)=(\S+)", text))


@pytest.mark.slow
@needs_slurm
def test_jobs_on_one_node_never_overlap_and_a_cancelled_one_resumes(cli, project):
    (project / "params/tiny/a.yaml").write_text("n: 1\nrounds: 40\nseconds: 3")
    (project / "params/tiny/b.yaml").write_text("n: 2")
    out = project / "o/tiny"
    options = ["run", "params", "--out", "o", "--slurm", "--partition", "main"]
    command = [sys.executable, "-m", "benchlib", *options, "--time-limit", "1h"]
    # Both nodes are this machine, whose lock would keep the jobs apart whatever Slurm did.
    unlocked = os.environ | {"BENCHLIB_LOCKS_HELD": "machine timing"}
    with subprocess.Popen(command, cwd=project, env=unlocked, stderr=subprocess.PIPE) as sweep:
        trials = out / "a" / store.TRIALS
        while not (trials.exists() and trials.read_bytes().count(b"\n") > 3):
            assert sweep.poll() is None, sweep.stderr.read()
            time.sleep(0.02)
        subprocess.run(["scancel", facts_of(out / "a")["JobId"]], check=True)
        assert b"tiny/a: cancelled" in sweep.communicate()[1]
    assert sweep.returncode == 1
    assert "cancelled" in (project / "o/index.html").read_text()

    jobs = [facts_of(out / name) for name in ("a", "b", "quick")]
    assert {job["NodeList"] for job in jobs} == {"one", "two"}
    assert {(job["TimeLimit"], job["NumCPUs"]) for job in jobs} == {("01:00:00", "2")}
    for first, second in itertools.combinations(sorted(jobs, key=lambda j: j["StartTime"]), 2):
        assert first["NodeList"] != second["NodeList"] or first["EndTime"] <= second["StartTime"]

    kept = trials.read_text().splitlines()[:-1]
    assert len(kept) < 40
    done = cli(*options[:1], "params/tiny/a.yaml", *options[2:], "--resume", cwd=project)
    assert done.returncode == 0, done.stderr
    lines = trials.read_text().splitlines()
    assert lines[: len(kept)] == kept
    assert [json.loads(line)["number"] for line in lines[1:]] == list(range(40))
    assert benchlib.load(out / "b").table().status.tolist() == ["ok"]
    assert (project / "o/index.html").read_text().count("<b>done</b>") == 3


@pytest.mark.slow
@needs_slurm
def test_slurms_refusal_is_one_message(cli, project):
    done = cli("run", "params", "--slurm", "--partition", "absent", cwd=project)
    assert done.returncode == 2
    assert "Slurm refused the job" in done.stderr.splitlines()[-1]
