"""A sweep's kernels are forks, and a notebook can't tell."""

import functools
import json
import signal
import subprocess
import sys
import time

import nbformat
import psutil
import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks"),
]

LOOK_AROUND = """
import json, os, sys
had_torch = "torch" in sys.modules
import benchlib, helper, matplotlib.pyplot as plt

def look():
    return benchlib.Workload(int, details=lambda: {"place": helper.PLACE})

seen = {
    "had_torch": had_torch,
    "in_worker": benchlib.measure(look, rounds=1, seconds=0.001).table().place[0],
    "helper": helper.PLACE,
    "inherits": hasattr(benchlib, "left_behind"),
    "cwd": os.getcwd(),
}
benchlib.left_behind = True
never_closed = open("seen.json", "w")
never_closed.write(json.dumps(seen))
plt.plot([1, 2]);
"""


def sweep_of(folder, **codes):
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    (folder / "notebooks").mkdir()
    for name, code in codes.items():
        new = nbformat.v4.new_code_cell
        cells = [new("out = None", metadata={"tags": ["parameters"]}), new(code)]
        book = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
        nbformat.write(book, folder / f"notebooks/{name}.ipynb")
        (configs := folder / "params" / name).mkdir(parents=True)
        (configs / "quick.yaml").write_text("{}")
        (configs / "helper.py").write_text(f"PLACE = {name!r}")
    (folder / "helper.py").write_text("PLACE = 'the command'")


def test_each_notebook_starts_afresh_in_its_own_folder_even_after_a_crash(cli, tmp_path):
    sets_variable = f"import os\nos.environ['OMP_PROC_BIND'] = 'false'\n{LOOK_AROUND}"
    sweep_of(tmp_path, a=LOOK_AROUND, b="import os\nos.abort()", c=LOOK_AROUND, d=sets_variable)
    done = cli("run", "params", "--out", "o", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert "The kernel died" in (tmp_path / "o/b/quick/report.html").read_text()
    for name in "acd":
        assert json.loads((tmp_path / f"params/{name}/seen.json").read_text()) == {
            "had_torch": name != "d",
            "in_worker": name,
            "helper": name,
            "inherits": False,
            "cwd": str(tmp_path / "params" / name),
        }
        assert "image/png" in (tmp_path / f"o/{name}/quick/report.ipynb").read_text()


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_sweep_leaves_no_process(tmp_path, stop, status):
    waits = (
        "import benchlib, pathlib, time\n"
        "benchlib.measure(lambda: lambda: (pathlib.Path('began').touch(), time.sleep(600)))"
    )
    sweep_of(tmp_path, a=waits, b="1")
    command = [sys.executable, "-m", "benchlib", "run", "params", "--out", "o"]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"cwd": tmp_path, "stderr": subprocess.DEVNULL, "preexec_fn": as_in_a_terminal}
    with subprocess.Popen(command, **options) as sweep:
        try:
            while not (tmp_path / "params/a/began").exists():
                assert sweep.poll() is None
                time.sleep(0.05)
            started = psutil.Process(sweep.pid).children(recursive=True)
            sweep.send_signal(stop)
            assert sweep.wait(60) == status
        finally:
            sweep.kill()
    alive = psutil.wait_procs(started, 30)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert not (tmp_path / "o/b/quick/report.html").exists()
