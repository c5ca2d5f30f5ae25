"""Filters, the machine's lock, and what survives a kill or a full disk."""

import shlex
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest
from click.testing import CliRunner

import benchlib
from benchlib import InputError, grid
from benchlib.cli.commands import commands
from benchlib.cli.sweep import orchestration
from benchlib.cli.sweep.config import find_configs
from benchlib.machine import lock
from benchlib.results import store
from benchlib.spec.patterns import select_cases

LABELS = grid(model=["ResNet18", "vgg11"], batch=[1, 32], way=["old", "new"])


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [
        (["model=resnet*, BATCH=32"], [2, 3]),
        (["vgg11,way=new,batch=1"], [4, 5]),  # the baseline comes along
        (["batch=1,way=old", "32,vgg*,old"], [0, 4, 6]),
    ],
)
def test_a_pattern_picks_cases(patterns, kept):
    assert select_cases(LABELS, patterns, "way") == kept


def test_a_pattern_that_fits_nothing_suggests_an_axis():
    with pytest.raises(InputError, match="Did you mean 'batch'"):
        select_cases(LABELS, ["bacth=1"], None)


def test_a_dry_run_lists_the_filtered_cases_and_writes_nothing(cli, project):
    (project / "params/tiny/other.yaml").write_text("n: 3")
    done = cli("run", "params", "--dry-run", "--only", "n=2", cwd=project)
    assert done.stdout == "tiny/quick: 1 case\n  benchmark=tiny, n=2, note=plain\n", done.stderr
    assert not (project / "reports").exists()


def test_a_second_run_waits_and_says_so():
    code = "from benchlib.machine import lock\nwith lock.holding(lock.MACHINE): print('in')"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with lock.holding(lock.MACHINE):
        second = subprocess.Popen([sys.executable, "-c", code], **pipes)
        assert "Waiting" in second.stderr.readline()
        assert second.poll() is None
    assert second.communicate()[0] == "in\n"


@pytest.mark.slow
def test_a_killed_sweep_resumes_to_every_trial_once(cli, project):
    (project / "params/tiny/quick.yaml").write_text("n: 1,2,3\nrounds: 20\nseconds: 0.4")
    folder = project / "o/tiny/quick"
    command = [sys.executable, "-m", "benchlib", "run", "params", "--out", "o"]
    with subprocess.Popen(command, cwd=project, stderr=subprocess.DEVNULL) as sweep:
        trials = folder / store.TRIALS
        while not (trials.exists() and trials.read_bytes().count(b"\n") > 10):
            assert sweep.poll() is None
            time.sleep(0.01)
        sweep.kill()  # its kernel lives on for a moment, and the next command must wait for it
    done = cli("run", "params", "--out", "o", "--resume", cwd=project)
    assert done.returncode == 0, done.stderr
    rounds = benchlib.load(folder).history.all_rounds
    counts = Counter((trial.case, found.number) for found in rounds for trial in found.trials)
    assert counts == {(case, number): 1 for case in range(3) for number in range(20)}


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the size of files")
def test_a_full_disk_loses_no_finished_trial(measure, tmp_path):
    def setup(n):
        return lambda: n

    options = {"out": tmp_path, "rounds": 50}
    measure(setup, grid(n=1))  # the template must start outside the limit
    limits = psutil.Process().rlimit(psutil.RLIMIT_FSIZE)
    psutil.Process().rlimit(psutil.RLIMIT_FSIZE, (16_000, limits[1]))
    try:
        with pytest.raises(InputError, match="finished trials are kept"):
            measure(setup, grid(n=[1, 2]), **options)
    finally:
        psutil.Process().rlimit(psutil.RLIMIT_FSIZE, limits)
    before = benchlib.load(tmp_path).history.all_rounds
    after = measure(setup, grid(n=[1, 2]), resume=True, **options)
    assert 0 < len(before) < 100
    assert after.history.all_rounds[: len(before)] == before
    assert benchlib.load(tmp_path).table().rounds.tolist() == [50, 50]


def test_slurms_options_need_slurm(cli, project):
    done = cli("run", "params", "--gpus", "1", cwd=project)
    assert (done.returncode, "need --slurm" in done.stderr) == (2, True)


@pytest.mark.slow
def test_braces_in_the_output_folder_are_plain_text(cli, project):
    done = cli("run", "params/tiny/quick.yaml", "--out", "{a} {0} }", cwd=project)
    assert (project / "{a} {0} }/tiny/quick/report.html").exists(), done.stderr


def test_a_folder_for_the_locks_is_made(measure, tmp_path, monkeypatch, recwarn):
    monkeypatch.setenv("BENCHLIB_LOCK_DIR", str(tmp_path / "not/there"))
    measure(lambda: int)
    assert list((tmp_path / "not/there").glob("*.lock"))
    assert not [each for each in recwarn if "BENCHLIB_LOCK_DIR" in str(each.message)]


def test_jupyterlabs_checkpoints_are_not_configs(tmp_path):
    folder = tmp_path / ".project/params"
    (folder / ".ipynb_checkpoints").mkdir(parents=True)
    for name in ("quick.yaml", "._quick.yaml", ".ipynb_checkpoints/quick-checkpoint.yaml"):
        (folder / name).touch()
    assert find_configs([folder]) == [folder / "quick.yaml"]


@pytest.mark.parametrize("options", [[], ["--out", "o"], ["-p", "out", "mine"]])
def test_the_advice_after_ctrl_c_continues_in_the_same_folder(project, monkeypatch, options):
    folders = []

    def interrupt(runs, root, executor):
        folders.append(runs[0].folder)
        raise KeyboardInterrupt

    monkeypatch.chdir(project)
    monkeypatch.setattr(orchestration, "run_sweep", interrupt)
    command = ["run", "params", *options]
    advice = CliRunner().invoke(commands, command).output.partition("add: ")[2]
    CliRunner().invoke(commands, [*command, *shlex.split(advice)])
    assert "--resume" in advice and folders[0] == folders[1]
