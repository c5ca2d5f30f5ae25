"""Runs benchmarks/gpu.py, and with it the CUDA tests, on the simulated GPU."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

WITHOUT_JUPYTER = ("IPython", "nbformat", "papermill", "matplotlib", "bs4")


@pytest.fixture
def script(root, simulated_gpu, tmp_path):
    pytest.importorskip("cuda.bindings")
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    for name in WITHOUT_JUPYTER:
        (tmp_path / f"{name}.py").write_text("raise ImportError('not on this machine')")
    path = os.pathsep.join([str(tmp_path), simulated_gpu["PYTHONPATH"]])

    def run(*parts, **variables):
        variables |= {"PYTHONPATH": path, "TORCH_HOME": str(tmp_path)}
        command = [sys.executable, root / "benchmarks/gpu.py", "--small", *parts]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("options", "place"), [([], "fork"), (["--caller"], "caller")])
def test_every_part_runs_without_jupyter(script, options, place):
    done = script(*options)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = done.stdout.splitlines()
    assert lines[0].startswith("Simulated GPU") and lines[0].endswith(place)
    assert sum("Target: " in line for line in lines) == 18
    assert sum(line.startswith("met") and "device_s" in line for line in lines) == 2


def test_a_part_runs_though_an_earlier_one_failed(script):
    done = script("xnor", "clock", BENCHLIB_XNOR_KERNEL="none")
    assert done.returncode == 1
    assert "must be one of wgmma, mma, triton" in done.stdout
    assert "device_s of a kernel" in done.stdout
    assert done.stdout.endswith("Failed: xnor.\n")
