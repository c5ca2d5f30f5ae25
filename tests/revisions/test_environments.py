import os
import re
import shutil
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

import benchlib
from benchlib import InputError, grid, notebook
from benchlib.notebook.values import convert
from benchlib.spec.environments import parse_environments


def test_each_environment_has_its_variables_from_the_start(measure):
    def setup(n):
        import torch

        facts = {"kernels": torch.backends.cpu.get_cpu_capability(), "mark": os.getenv("MARK")}
        return benchlib.Workload(lambda: n, details=lambda: facts)

    environments = {"usual": "current", "plain": "ATEN_CPU_CAPABILITY=default MARK='a b'"}
    run = measure(setup, grid(n=1), environments=environments)
    table = run.table()
    assert table.environment.tolist() == ["usual", "plain"]
    assert table.kernels[1] in ("DEFAULT", "NO AVX") and table.mark[1] == "a b"
    assert table.mark.isna()[0]
    assert table.speedup.notna().all()
    assert "ATEN_CPU_CAPABILITY is set to default" in notebook.environment_differences(run)[0]
    assert "MARK" not in os.environ


def test_an_interpreter_without_torch_is_named(measure, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    with pytest.raises(InputError, match=r"'bare' can't run .*No module named '(torch|numpy)'"):
        measure(lambda: int, environments=["current", tmp_path / "bare"])


@pytest.mark.parametrize(
    ("script", "words"), [("echo Python 2.7", "has Python 2.7"), ("exit 3", "no working Python")]
)
def test_another_kind_of_python_is_refused(measure, tmp_path, script, words):
    (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "python").chmod(0o755)
    with pytest.raises(InputError, match=words):
        measure(lambda: int, environments=["current", tmp_path / "python"])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["current"], "2 to 16"),
        (["current", "no/such/venv"], "no Python at"),
        (["current", "OMP_NUM_THREADS=1"], "axis named threads"),
        (["current", "LD_PRELOAD=~/absent.so"], "names /.*absent.so, which is not a file"),
        (["current", "LD_PRELOAD=libjemalloc.so"], "which is not a file's full path"),
        (["current", "A='1"], "Can't read"),
    ],
)
def test_a_bad_environment_is_named(given, words):
    with pytest.raises(InputError, match=words):
        parse_environments(given)


def test_a_parameter_is_parted_at_commas_outside_quotes():
    text = f"current, A='1,2' {sys.executable}"
    expected = ["current", f"A='1,2' {sys.executable}"]
    assert convert("p", text, notebook.Environments) == expected
    assert convert("p", repr(expected), notebook.Environments) == expected


@pytest.mark.slow
def test_a_config_compares_another_configs_cases(cli, project, root):
    config = project / "upgrade.yaml"
    config.write_text(
        "config: params/tiny/quick.yaml\nonly: n=2\nenvironments: [current, current]\n"
        "rounds: 2\nseconds: 0.01\n"
    )
    arguments = ["--notebook", root / "notebooks/environments.ipynb", "--out", project / "o"]
    done = cli("run", config, *arguments)
    assert done.returncode == 0, done.stderr
    table = benchlib.load(project / "o/environments/upgrade").table()
    assert table[["n", "environment"]].values.tolist() == [[2, "current #1"], [2, "current #2"]]


@pytest.mark.slow
def test_without_forks_a_python_serves_one_round_of_all_the_cases(measure, no_fork, tmp_path):
    def setup(n):
        (tmp_path / f"{os.environ.get('SIDE')}-{n}-{os.getpid()}").touch()
        return lambda: 1

    run = measure(setup, benchlib.grid(n=[1, 2, 3]), environments=["SIDE=a", "SIDE=b"])
    seen = [path.name.split("-") for path in tmp_path.iterdir()]
    assert set(run.table().status) == {"ok"} and len(seen) == 2 * 3 * 3
    assert len({(side, pid) for side, _, pid in seen}) == len({pid for *_, pid in seen}) == 2 * 3


@pytest.mark.parametrize("name", ["current", "git:main", "A=1"])
def test_a_folder_does_not_hide_a_keyword(tmp_path, monkeypatch, name):
    expected = parse_environments([name, "B=2"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    assert parse_environments([name, "B=2"]) == expected


def test_another_numpy_in_pythonpath_counts_as_other_files(measure, tmp_path):
    installed = Path(np.__file__).parent
    shutil.copytree(installed, tmp_path / "numpy", ignore=shutil.ignore_patterns("tests"))
    if (libraries := installed.with_name("numpy.libs")).exists():
        (tmp_path / "numpy.libs").symlink_to(libraries)
    version = tmp_path / "numpy/version.py"
    version.write_text(version.read_text().replace(np.__version__, f"{np.__version__}.post1"))
    run = measure(lambda: int, environments=["current", f"PYTHONPATH={tmp_path}"])
    assert "same files" not in run.table().warnings[1]
    assert re.findall(r"NumPy (\S*\d)", run.method()) == [np.__version__, f"{np.__version__}.post1"]
