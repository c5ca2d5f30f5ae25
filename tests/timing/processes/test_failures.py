"""Workers that really raise, crash, hang and get killed."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import benchlib
from benchlib import grid


def raises():
    raise KeyError("marker")


def segfaults():
    ctypes.string_at(0)  # marker


def hangs():
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)", "benchlib-stray"])
    time.sleep(60)  # marker


def exhausts():
    torch.empty(psutil.virtual_memory().total * 64, dtype=torch.int8)  # marker


def exits():
    sys.exit("marker")


def is_killed():
    print("marker", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def living(processes):
    found = []
    for process in processes:
        try:
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            continue
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status"),
    [
        (raises, "error"),
        (exits, "error"),
        (segfaults, "crashed"),
        (is_killed, "crashed"),
        (hangs, "timeout"),
        (exhausts, "out_of_memory"),
    ],
)
def test_the_second_of_three_fails_and_only_it_is_repeated(measure, tmp_path, fault, status):
    def setup(n):
        (tmp_path / f"ran {n}").touch()
        return fault if n == 2 and not (tmp_path / "mended").exists() else lambda: n

    options = {"cases": grid(n=[1, 2, 3]), "out": tmp_path / "run"}
    table = measure(setup, timeout=3, **options).table()
    assert table.status.tolist() == ["ok", status, "ok"]
    assert table.mean_s.isna().tolist() == [False, True, False]
    assert "marker" in table.traceback[1]
    assert "worker" not in table.traceback[1]
    children = living(psutil.Process().children(recursive=True))
    ours = [child for child in children if "multiprocessing." not in " ".join(child.cmdline())]
    assert len(ours) <= 2  # a base template, if any
    strays = [
        p for p in psutil.process_iter(["cmdline"]) if "benchlib-stray" in (p.info["cmdline"] or ())
    ]
    assert not living(strays)

    for path in tmp_path.glob("ran *"):
        path.unlink()
    (tmp_path / "mended").touch()
    resumed = measure(setup, resume=True, **options).table()
    assert resumed.status.tolist() == ["ok"] * 3
    assert [path.name for path in tmp_path.glob("ran *")] == ["ran 2"]
    assert resumed.mean_s[0] == table.mean_s[0]


@pytest.mark.skipif(
    sys.platform != "linux" or Path("/dev/nvidiactl").exists(), reason="no cap here"
)
def test_many_allocations_that_each_fit_are_stopped_by_the_cap(measure):
    third = psutil.virtual_memory().total // 3
    row = measure(lambda: [torch.empty(third, dtype=torch.int8) for _ in range(4)]).table().iloc[0]
    assert row.status == "out_of_memory"


def rounds_so_far(folder):
    with (folder / "run/trials.jsonl").open("a+") as file:  # with "r", it would be an input
        file.seek(0)
        return file.read().count('"round"')


def test_a_late_crash_has_one_owner_and_can_be_resumed(measure, tmp_path):
    def setup(variant):
        if variant == "b" and rounds_so_far(tmp_path) == 1 and not (tmp_path / "mended").exists():
            os._exit(3)
        return lambda: 1

    options = {"cases": grid(variant=list("abc")), "compare": "variant", "out": tmp_path / "run"}
    table = measure(setup, rounds=3, **options).table()
    assert table.status.tolist() == ["ok", "crashed", "ok"]
    assert "code 3" in table.reason[1]
    (tmp_path / "mended").touch()
    table = measure(setup, rounds=3, resume=True, **options).table()
    assert table.rounds.tolist() == [5, 3, 3]
    assert table.speedup_low[1:].notna().all()


def test_a_set_up_that_returns_a_value_is_told_what_to_return(measure):
    assert "must return the thing to time" in measure(lambda: torch.ones(2)).table().reason[0]


SCRIPT = """
import pathlib, sys, time, benchlib
folder = pathlib.Path(sys.argv[1])
def setup(variant):
    trials = folder / "run/trials.jsonl"
    def call():
        with trials.open("a+") as file:  # with "r", it would be an input
            file.seek(0)
            rounds = file.read().count('"round"')
        if rounds == 2 and not (folder / "stuck").exists():
            (folder / "stuck").touch()
            time.sleep(60)
        return 1
    return call
benchlib.measure(setup, benchlib.grid(variant=["a", "b"]), compare="variant", apart=True,
                 out=folder / "run", rounds=4, seconds=0.004, resume=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_caller_leaves_no_worker_and_loses_no_trial(tmp_path, stop):
    # A shell starts background jobs with Ctrl-C ignored.
    preamble = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", preamble + SCRIPT, tmp_path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as caller:
        wait_until((tmp_path / "stuck").exists)
        workers = psutil.Process(caller.pid).children(recursive=True)
        caller.send_signal(stop)
    assert len(workers) >= 3
    wait_until(lambda: not living(workers), seconds=20)
    before = benchlib.load(tmp_path / "run").samples()
    assert set(before["round"]) == {0, 1}

    subprocess.run(command, check=True)
    after = benchlib.load(tmp_path / "run").samples()
    assert set(after["round"]) == {0, 1, 2, 3}
    assert after[after["round"] < 2].time_s.tolist() == before.time_s.tolist()
