"""The core on a Linux from which all that macOS or gVisor lacks has been taken away."""

import json
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it takes features from Linux")

SCRIPT = r"""
import json, os, queue, re, sys, threading, time
import torch
import benchlib, benchlib.run, benchlib.timing.measurement, benchlib.report.method

system = sys.argv[1]
missing = {"macOS": "/proc|/sys", "gVisor": "/proc/.*/(schedstat|syscall|clear_refs)"}[system]

def is_asked_by_benchlib():
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith(("pathlib", "glob")):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("benchlib")

def hide_files(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and re.match(missing, str(arguments[0])):
        if is_asked_by_benchlib():
            raise FileNotFoundError(arguments[0])

sys.addaudithook(hide_files)
if system == "macOS":
    del os.waitid, os.sched_getaffinity, os.sched_setaffinity

    class Darwin:
        platform = "darwin"

        def __getattr__(self, name):
            return getattr(sys, name)

    for name, module in list(sys.modules.items()):
        if name.startswith("benchlib") and getattr(module, "sys", None) is sys:
            module.sys = Darwin()

def loader():
    batches = queue.Queue(4)
    def fill():
        while True:
            time.sleep(0.002)
            batches.put(1)
    threading.Thread(target=fill, daemon=True).start()
    return batches.get

quick = {"rounds": 2, "seconds": 0.004, "progress": False}
draw = lambda: torch.randn(1 << 16)
compared = benchlib.compare(torch.relu, lambda x: x.clamp(0), draw, explain=True, **quick)
cases = benchlib.grid(n=range(1, 33))
run = benchlib.measure(lambda n: torch.ones(n).sum, cases, memory=True, out="run", **quick)
loaded = benchlib.measure(loader, **quick)
print(json.dumps({
    "compared": compared.speedup > 0 and len(compared.explanation()) > 0,
    "statuses": sorted(set(run.table().status)),
    "warnings": run.table().warnings[0],
    "method": run.method(),
    "place": run.history.all_rounds[0].place,
    "runs_ahead": loaded.history.pilots[0].warmup.runs_ahead,
}))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("system", "place"), [("macOS", "caller"), ("gVisor", "fork")])
def test_it_works_and_says_what_it_could_not_measure(tmp_path, system, place):
    command = [sys.executable, "-c", SCRIPT, system]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert (seen["compared"], seen["statuses"], seen["place"]) == (True, ["ok"], place)
    assert "There is no memory figure" in seen["warnings"]
    assert "lacks these defences" in seen["method"] and seen["runs_ahead"]


def test_an_allocator_that_keeps_freed_memory_gives_no_memory_figure(measure, monkeypatch):
    kept, ones = [], torch.ones

    def keeping(*arguments, **options):
        kept.append(ones(*arguments, **options))
        return kept[-1]

    monkeypatch.setattr(torch, "ones", keeping)
    row = measure(lambda: int, memory=True).table().iloc[0]
    assert row.status == "ok" and "There is no memory figure" in row.warnings
    assert row[["peak_bytes", "held_bytes"]].isna().all()
