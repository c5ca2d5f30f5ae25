import json
import os
import re
import subprocess
import sys
import zipfile

import pytest
from bs4 import BeautifulSoup

import benchlib


def text_of(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser").get_text()


def test_run_from_elsewhere_then_show_export_and_resume(cli, project, tmp_path):
    config = project / "params/tiny/quick.yaml"
    config.write_text("n: 1,2\nsource: ../my note.txt\n")
    (project / "params/my note.txt").write_text("<b>beside the config</b>")
    kernel = tmp_path / "jupyter/kernels/python3"
    kernel.mkdir(parents=True)
    (kernel / "kernel.json").write_text(
        '{"argv": ["false"], "display_name": "x", "language": "python"}'
    )
    options = {"cwd": tmp_path, "env": {"JUPYTER_PATH": str(tmp_path / "jupyter")}}

    done = cli("run", config, "--out", "my out", "-p", "n", "[3, 4]", **options)
    folder = tmp_path / "my out/tiny/quick"
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        str(folder / "report.html"),
        str(tmp_path / "my out/index.html"),
    ]
    report = text_of(folder / "report.html")
    assert f"Ran <b>beside the config</b> on {sys.executable}." in report
    assert "papermill notebooks/tiny.ipynb out.ipynb -p n 3,4" in report
    index = (tmp_path / "my out/index.html").read_text()
    assert re.search(r'href="tiny/quick/report.html"[^>]*>Tiny', index)

    assert [row["n"] for row in json.loads(cli("show", folder, "--format", "json").stdout)] == [
        3,
        4,
    ]
    assert cli("export", folder / "report.ipynb", "-o", tmp_path / "a.html").returncode == 0
    assert text_of(tmp_path / "a.html") == report

    assert "already holds a run" in cli("run", config, "--out", "my out", **options).stderr
    refused = cli("run", config, "--out", "my out", "--resume", **options)
    assert refused.returncode == 2
    assert "n: [3, 4] → [1, 2]" in refused.stderr
    assert text_of(folder / "report.html") == report


@pytest.mark.slow
def test_failed_cases_give_status_1_and_still_a_report(cli, project):
    (project / "params/tiny/all.yaml").write_text("n: 13")
    (project / "params/tiny/quick.yaml").write_text("n: [12, 13]")
    assert cli("run", "params", "--out", "o", cwd=project).returncode == 1
    assert "No case succeeded" in text_of(project / "o/tiny/all/report.html")
    some = text_of(project / "o/tiny/quick/report.html")
    assert "1 of the 2 cases could not be timed" in some
    assert "step = 1 / (n - 13)" in benchlib.load(project / "o/tiny/quick").table().traceback[1]
    assert text_of(project / "o/index.html").count("failed") == 2


def test_a_later_configs_mistake_stops_the_command_before_any_run(cli, project):
    (project / "params/tiny/second.yaml").write_text("n: none at all")
    done = cli("run", "params", cwd=project)
    assert done.returncode == 2
    assert "second.yaml: Bad value 'none' for 'n'" in done.stderr
    assert not (project / "reports").exists()


@pytest.mark.slow
def test_a_killed_kernel_is_a_failure(cli, project):
    path = project / "notebooks/tiny.ipynb"
    path.write_text(path.read_text().replace("notebook.table(run)", "import os; os._exit(1)"))
    assert cli("run", "params", "--out", "o", cwd=project).returncode == 1
    assert "The kernel died" in text_of(project / "o/index.html")
    (executed,) = (project / "o").rglob("*.ipynb")
    cells = json.loads(executed.read_text())["cells"]
    (marked,) = (cell for cell in cells if "The kernel died" in str(cell.get("outputs")))
    assert "os._exit" in str(marked["source"]) and marked is not cells[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "params/tiny/quick.yaml", "-p", "nite", "x"], "Did you mean 'note'"),
        (["run", "params/tiny/quick.yaml", "-p", "n", "0"], "Bad value 0 for 'n'"),
        (["run", "missing.yaml"], "Can't read"),
        (["show", "notebooks"], "holds no run"),
        (["export", "params/tiny/quick.yaml"], "not a Jupyter notebook"),
        (["export", "notebooks/tiny.ipynb"], "Run it first"),
    ],
)
def test_bad_input_gives_status_2_and_one_message(cli, project, arguments, words):
    done = cli(*arguments, cwd=project)
    assert done.returncode == 2
    assert words in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert not list(project.glob("reports/*"))


def test_a_wheel_carries_the_notebooks_and_init_overwrites_nothing(cli, root, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, root]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert all(name.startswith("benchlib") for name in wheel.namelist())
    (tmp_path / "site/benchlib/starter/params/convnets/from_wheel.yaml").touch()
    mine = tmp_path / "work/params/convnets/quick.yaml"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    done = cli("init", "work", cwd=tmp_path, env={"PYTHONPATH": os.fspath(tmp_path / "site")})
    assert done.returncode == 0, done.stderr
    assert mine.read_text() == "mine"
    assert mine.with_name("from_wheel.yaml").exists()
    assert sorted(p.name for p in tmp_path.glob("work/notebooks/*")) == sorted(
        p.name for p in root.glob("notebooks/*.ipynb")
    )
