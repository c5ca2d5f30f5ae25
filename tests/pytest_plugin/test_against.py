"""`pytest --benchmark-against`, in scratch repositories. Each change is far beyond any noise."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from repositories import commit, git, write
from suites import run_pytest

import benchlib

GATE = ("--benchmark-against", "main", "--benchmark-fail-over", "100")
LIBRARY = """
import time

def default_config():
    return {"pause": PAUSE}

def work(x, pause=0.002):
    time.sleep(pause)
    return x + 1

def answer():
    return work(ANSWER)
"""
TESTS = """
import random, numpy as np, pytest, torch
import mine

@pytest.fixture
def config():
    return mine.default_config()

def test_config(benchmark, config):
    benchmark(mine.work, 1, **config)

def test_seeded(benchmark):
    benchmark(mine.work, torch.randn(9) + np.random.rand() + random.random())

def test_answer(benchmark):
    benchmark(mine.answer)

def test_unseeded(benchmark):
    benchmark(mine.work, np.random.default_rng().random(9))

def test_object(benchmark):
    benchmark(lambda: mine.work(1) and object())

def size():
    return SIZE

def test_edited(benchmark):
    benchmark(mine.work, size())

def test_NAME(benchmark):
    benchmark(mine.work, 1)
"""
ONE_TEST = (
    "import mine\ndef test_it(benchmark):\n    benchmark(mine.work, 1, **mine.default_config())"
)


def library(pause=0.002, answer=1):
    return LIBRARY.replace("PAUSE", str(pause)).replace("ANSWER", str(answer))


def summary(folder=".benchmarks"):
    return Path(folder, "summary.md").read_text(encoding="utf-8")


def outcomes(text):
    return dict(re.findall(r"^\| test_(\w+) \| ([a-z ]+) \|", text, re.MULTILINE))


@pytest.mark.slow
@pytest.mark.both_places
def test_each_side_runs_its_own_tests(repository, cli):
    tests = TESTS.replace("SIZE", "1").replace("NAME", "old")
    commit({"src/mine.py": library(), "tests/test_speed.py": tests})
    tests = (
        TESTS.replace("SIZE", "2")
        .replace("NAME", "added")
        .replace("import mine", "import mine, os")
    )
    write({"src/mine.py": library(0.04, answer=2), "tests/test_speed.py": f"# a comment\n{tests}"})
    done = run_pytest(*GATE, "--benchmark-out=run", "-Werror", PYTHONPATH=str(repository / "src"))
    assert done.returncode == 1 and "7 passed, 1 gate failed" in done.stdout, done.stdout

    text = summary("run")
    assert outcomes(text) == {
        **{"config": "slower", "answer": "mismatch", "added": "new", "old": "removed"},
        **dict.fromkeys(["seeded", "unseeded", "object", "edited"], "within"),
    }
    assert re.search(r"Why, for test_config: .*mine\.py:8: time\.sleep", text)
    assert "- test_edited: The benchmark's own test has changed" in text
    unchecked = re.findall(r"- test_(\w+): The outputs are unchecked", text)
    assert sorted(unchecked) == ["edited", "object", "unseeded"]
    assert "git:main" in cli("show", "run").stdout


def test_a_branch_may_add_a_function_with_its_benchmark(repository):
    commit({"mine.py": library(), "test_old.py": ONE_TEST})
    new = "from mine import added\ndef test_new(benchmark):\n    benchmark(added)"
    write({"mine.py": library() + "def added(): return 1", "test_new.py": new})
    done = run_pytest(*GATE, repository / "test_new.py", "test_old.py::test_it")
    assert done.returncode == 0, done.stdout
    assert outcomes(summary()) == {"new": "new", "it": "within"}
    assert "**Passed: no more than 100% slower, in 1 comparison. 1 benchmark is new.**" in summary()


@pytest.mark.slow
def test_a_close_call_is_decided_by_new_processes(repository, tmp_path):
    logged = (
        f"import mine, os\ndef test_it(benchmark):\n    with open({str(tmp_path / 'log')!r}, 'a') "
        "as log:\n        print(os.getpid(), file=log)\n    benchmark(mine.answer)"
    )
    commit({"mine.py": library(), "test_it.py": logged})
    options = ["--benchmark-fail-over=0", "--benchmark-margin-timeout=1", "--benchmark-out=run"]
    write({"mine.py": library().replace("pause=0.002", "pause=0.00204")})
    done = run_pytest("--benchmark-against=main", *options)
    assert "1 to be measured again" in done.stdout, done.stdout
    processes = set(map(int, (tmp_path / "log").read_text().split()))
    run = benchlib.load("run")
    assert len(processes) == 2 + 2 * run.table().rounds[1] and not run.unfinished
    assert not any(map(psutil.pid_exists, processes))


@pytest.mark.slow
def test_a_python_that_a_test_starts_imports_its_own_side(repository):
    test = """
import subprocess, sys
def test_it(benchmark):
    answer = subprocess.check_output([sys.executable, "-c", "import mine; print(mine.answer())"])
    benchmark(int, answer)
"""
    commit({"src/mine.py": library(), "test_it.py": test})
    write({"src/mine.py": library(answer=2)})
    run_pytest(*GATE, PYTHONPATH=str(repository / "src"))
    assert outcomes(summary()) == {"it": "mismatch"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("assert 0, 'broken'", "pass", "could not be judged"),
        ("__import__('os')._exit(3)", "pass", "Its pytest has ended"),
        ("pass", "assert 0", "Some tests fail in the working tree"),
    ],
)
def test_a_failing_test_fails_the_gate(repository, old, new, words):
    test = "def test_it(benchmark):\n    {}\n    benchmark(int)\ndef test_next(benchmark): pass"
    commit({"test_it.py": test.format(old)})
    write({"test_it.py": test.format(new)})
    assert run_pytest(*GATE).returncode == 1
    assert words in summary() and "Passed" not in summary()


@pytest.mark.slow
def test_a_mistyped_revision_leaves_a_stored_runs_summary(repository):
    commit({"test_it.py": ONE_TEST, "mine.py": library()})
    write({"r/manifest.json": "{}", "r/summary.md": "Passed"})
    done = run_pytest("--benchmark-against", "mian", "--benchmark-out", "r")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and summary("r") == "Passed"


@pytest.mark.slow
def test_each_obstacle_gets_one_error_and_replaces_an_earlier_summary(repository, tmp_path):
    def refused(revision, words, **variables):
        write({".benchmarks/summary.md": "Passed"})
        done = run_pytest("--benchmark-against", revision, **variables)
        assert done.returncode == pytest.ExitCode.USAGE_ERROR, done.stdout
        assert done.stdout.count("ERROR") == 1 and "Traceback" not in done.stdout, done.stdout
        assert words in done.stdout and words in summary() and "Passed" not in summary()

    commit({"src/mine.py": library(), "test_it.py": "import absent"})
    commit({"test_it.py": ONE_TEST, "conftest.py": "import missing"})
    commit({"conftest.py": ""})
    source = {"PYTHONPATH": str(repository / "src")}
    refused("mian", "no revision 'mian'")
    refused("HEAD~2", "can't collect its tests. test_it.py: ModuleNotFoundError", **source)
    refused("HEAD~1", "No module named 'missing'", **source)
    shutil.copytree("src", tmp_path / "installed")
    refused("HEAD", "pip install -e", PYTHONPATH=str(tmp_path / "installed"))
    git("clone", "-q", "--depth=1", repository.as_uri(), tmp_path / "shallow")
    os.chdir(tmp_path / "shallow")
    refused("HEAD~1", "shallow clone")


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "status"), [(0.002, 0), (0.08, 1)])
def test_the_ci_job_of_the_docs(repository, root, seconds, status):
    page = (root / "docs/revisions.md").read_text(encoding="utf-8")
    test, job = (
        re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "yaml")
    )
    steps = yaml.safe_load(job)["jobs"]["speed"]["steps"]
    commands = [step["run"] for step in steps if "run" in step and "pip" not in step["run"]]
    solver = "import time\ndef solve(x):\n    time.sleep({})\n    return x + 1"
    commit({"mypackage.py": solver.format(0.01), "test_speed.py": test})
    git("update-ref", "refs/remotes/origin/main", "main")
    commit({"mypackage.py": solver.format(seconds)})
    variables = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GITHUB_BASE_REF": "main",
        "GITHUB_STEP_SUMMARY": "step.md",
    }
    codes = [subprocess.run(["sh", "-c", c], env=variables).returncode for c in commands]
    assert codes == [status, 0]
    assert outcomes(Path("step.md").read_text("utf-8")) == {"solve": ["within", "slower"][status]}


def test_absolute_paths_in_options_lead_to_the_revisions_tests_and_to_shared_data(repository):
    conftest = "def pytest_addoption(parser): parser.addoption('--data')"
    test = (
        "import pathlib\ndef test_it(benchmark, pytestconfig):\n"
        "    benchmark.pedantic(pathlib.Path(pytestconfig.option.data).read_text)"
    )
    files = {"conftest.py": conftest, "test_it.py": test, "test_gpu.py": "import absent"}
    commit(files | {".gitignore": "data.txt", "data.txt": "1"})
    options = [f"--ignore={repository / 'test_gpu.py'}", f"--data={repository / 'data.txt'}"]
    done = run_pytest(*GATE, *options, ".")
    assert outcomes(summary()) == {"it": "within"}, done.stdout
