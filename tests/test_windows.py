"""benchlib in a Windows virtual environment. `.ci/windows-python` builds one under Wine."""

import json
import os
import subprocess

import pytest

pytestmark = pytest.mark.slow

SCRIPT = r"""
import json, os, pathlib, sys, threading
import psutil, torch
import benchlib
from benchlib.files import from_project

quick = {"rounds": 2, "seconds": 0.05, "progress": False}
x, lock = torch.randn(200, 200), threading.Lock()
before = x.clone()

def setup(n):
    if n == 2:
        os._exit(3)
    return x.sum

compared = benchlib.compare(lambda: x.relu(), lambda: lock.locked() or x.relu_(), **quick)
wrong = benchlib.compare(torch.relu, torch.neg, lambda: torch.randn(9), **quick)
run = benchlib.measure(setup, benchlib.grid(n=[1, 2]), out="run", apart=True, **quick)
debugged = benchlib.measure(lambda: x.sum, in_process=True, **quick)
pathlib.Path("seen.json").write_text(json.dumps({
    "system": [sys.platform, sys.prefix != sys.base_prefix],
    "compare": [compared.speedup > 0, torch.equal(x, before)],
    "mismatch": wrong.verdict,
    "measure": run.table()[["status", "reason"]].values.tolist(),
    "method": run.method(),
    "loaded": benchlib.load("run").table().equals(run.table()),
    "in_process": debugged.table().status[0],
    "children": len(psutil.Process().children(recursive=True)),
    "paths": from_project(f"{os.getcwd()}\\a {os.path.join(os.getcwd(), 'b')!r}"),
}))
"""


@pytest.fixture(scope="module")
def seen(root, tmp_path_factory):
    if not (python := os.environ.get("BENCHLIB_TEST_WINDOWS_PYTHON")):
        pytest.skip("BENCHLIB_TEST_WINDOWS_PYTHON does not name a Windows Python")
    (script := tmp_path_factory.mktemp("windows") / "script.py").write_text(SCRIPT)
    variables = os.environ | {"PYTHONPATH": str(root)}
    done = subprocess.run(
        [python, script.name], cwd=script.parent, env=variables, capture_output=True, timeout=900
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    found = json.loads(script.with_name("seen.json").read_text())
    assert found["system"] == ["win32", True]
    return found


def test_compare_leaves_the_callers_tensor_alone_and_finds_a_mismatch(seen):
    assert (seen["compare"], seen["mismatch"], seen["in_process"]) == (
        [True, True],
        "mismatch",
        "ok",
    )


def test_a_crash_costs_one_row_and_leaves_no_process(seen):
    assert seen["measure"] == [["ok", ""], ["crashed", "The process exited with code 3."]]
    assert seen["children"] == 0


def test_a_stored_run_loads_and_says_what_it_lacks(seen):
    assert seen["loaded"] and "lacks these defences" in seen["method"]


def test_a_report_keeps_no_path(seen):
    assert seen["paths"] == "a 'b'"
