"""The shipped notebooks, at their smallest."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

import benchlib


def papermill(notebook, folder, **parameters):
    command = [sys.executable, "-m", "papermill", notebook, "out.ipynb"]
    for name, value in parameters.items():
        command += ["-p", name, str(value)]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )


@pytest.fixture
def smallest(cli, root, tmp_path):
    """Runs a notebook's quick config with these parameters; gives its table and its page."""

    def run(name, **parameters):
        options = {"rounds": 2, "seconds": 0.01} | parameters
        words = [word for pair in options.items() for word in ("-p", *pair)]
        done = cli("run", root / f"params/{name}/quick.yaml", "--out", tmp_path, *words)
        assert done.returncode == 0, done.stderr
        folder = tmp_path / name / "quick"
        return benchlib.load(folder).table(), (folder / "report.html").read_text(encoding="utf-8")

    return run


def test_convnets(smallest):
    table, page = smallest("convnets", models="resnet18", batch="1,2", size="32x24")
    # At this size the last feature map is one pixel, so batch norm can't train on one image.
    assert table.status.tolist() == ["ok", "unsupported", "ok", "ok"]
    assert table.loc[3, ["forward_s", "backward_s", "update_s", "flops"]].gt(0).all()
    assert page.count("<img") >= 4


def test_a_misspelt_parameter_stops_plain_papermill_before_timing(root, tmp_path):
    done = papermill(root / "notebooks/convnets.ipynb", tmp_path, bacth=32)
    assert done.returncode != 0
    assert "Did you mean 'batch'?" in done.stderr
    assert not (tmp_path / "reports").exists()


def test_an_edited_cell_is_what_gets_measured(project):
    path = project / "notebooks/tiny.ipynb"
    notebook = nbformat.read(path, as_version=4)
    edited = "def tiny(n, note):\n    return benchlib.Workload(int, items=7)"
    notebook.cells += map(nbformat.v4.new_code_cell, [edited, notebook.cells[4].source])
    nbformat.write(notebook, path)
    assert papermill(path, project, n="[1,2]").returncode == 0
    first, second = (benchlib.load(folder).table() for folder in sorted(project.glob("reports/*")))
    assert "items" not in first
    assert second["items"].tolist() == [7, 7]


def test_sources_are_clean_and_take_the_common_parameters(root):
    for path in root.glob("notebooks/*.ipynb"):
        cells = [c for c in nbformat.read(path, as_version=4).cells if c.cell_type == "code"]
        assert not any(cell.outputs for cell in cells)
        (tagged,) = [cell for cell in cells if "parameters" in cell.metadata.get("tags", ())]
        defaults = {}
        exec(tagged.source, defaults)
        assert {
            "out",
            "device",
            "threads",
            "rounds",
            "seconds",
            "seed",
            "resume",
        } <= defaults.keys()
