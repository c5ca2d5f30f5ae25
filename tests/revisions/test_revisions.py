"""Git revisions as environments, in scratch repositories."""

import importlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import nbformat
import pytest
from repositories import SIDES, commit, git, write

from benchlib import InputError, Workload

BENCH = """
import benchlib
from . import core

def setup():
    return benchlib.Workload(int, details=lambda: {"core": core.VERSION, "bench": "VERSION"})
"""


def package(folder, version):
    return {
        f"{folder}/__init__.py": "",
        f"{folder}/core.py": f"VERSION = {version!r}",
        f"{folder}/bench.py": BENCH.replace('"VERSION"', repr(version)),
    }


def state(folder):
    return {p: (p.stat().st_mtime_ns, p.read_bytes()) for p in folder.rglob("*") if p.is_file()}


def importing(name="mine.core"):
    return Workload(int, details=lambda: {"core": importlib.import_module(name).VERSION})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"), [("mine", "mine"), ("src/mine",) * 2, ("mine", "src/mine")]
)
def test_each_side_imports_its_own_copy_and_the_repository_stays_as_it_was(
    measure, repository, old, new
):
    commit(package(old, "old") | {".gitattributes": "*.py export-ignore"})
    git("rm", "-rq", old)
    write(package(new, "new"))
    sys.path[0] = str((repository / new).parent)
    before = state(repository)
    run = measure(importing, environments=SIDES)
    assert state(repository) == before
    table, main = run.table(), git("rev-parse", "--short=12", "main")
    assert table.core.tolist() == ["old", "new"]
    assert f"{old} at {main}" in table.imported[0]
    assert f"{new} in the working tree" in table.imported[1]
    commits = [side["software"]["commit"] for side in run.manifest["environments"].values()]
    assert commits == [main, f"{main}-dirty"]
    assert "same files" not in table.warnings[1]


def test_a_set_up_in_the_package_is_each_sides_own(measure, repository):
    commit(package("mine", "old"))
    write(package("mine", "new"))
    table = measure(importlib.import_module("mine.bench").setup, environments=SIDES).table()
    assert table[["core", "bench"]].values.tolist() == [["old", "old"], ["new", "new"]]


def test_a_set_up_that_the_revision_lacks_is_the_same_on_both_sides(measure, repository):
    commit({"mine/__init__.py": "", "mine/core.py": "VERSION = 'old'"})
    write(package("mine", "new"))
    table = measure(importlib.import_module("mine.bench").setup, environments=SIDES).table()
    assert table[["core", "bench"]].values.tolist() == [["old", "new"], ["new", "new"]]


def test_the_same_holds_for_a_folder_in_pythonpath(measure, repository, tmp_path):
    write(package("mine", "new") | package(tmp_path / "old/mine", "old"))
    setup = importlib.import_module("mine.bench").setup
    table = measure(setup, environments=[f"PYTHONPATH={tmp_path / 'old'}", "current"]).table()
    assert table.bench.tolist() == ["old", "new"]
    assert "…/old/mine" in table.imported[0]
    with pytest.raises(InputError, match=r"PYTHONPATH names .*odl, which does not exist"):
        measure(setup, environments=[f"PYTHONPATH={tmp_path / 'odl'}", "current"])


@pytest.mark.slow
def test_an_editable_installs_own_finder_is_redirected(measure, repository):
    commit(package("lib", "old"))
    write(package("lib", "new"))

    def setup():
        init = Path("lib/__init__.py").resolve()

        class Editable:
            def find_spec(name, path=None, target=None):
                return (
                    importlib.util.spec_from_file_location(name, init) if name == "mine" else None
                )

        sys.meta_path.append(Editable)
        return importing()

    assert measure(setup, environments=SIDES).table().core.tolist() == ["old", "new"]


@pytest.mark.slow
def test_namespace_packages_submodules_and_any_kind_of_revision(measure, repository, tmp_path):
    git("init", "-qb", "main", inner := tmp_path / "inner")
    (inner / "core.py").write_text("VERSION = 'old'")
    git("add", "-A", cwd=inner), git("commit", "-qm", "first", cwd=inner)
    git("submodule", "add", "-q", inner, "mine")
    commit({"a": "1"})
    git("tag", "-am", "a tag", "v1")
    commit({"a": "2"})
    write({"mine/core.py": "VERSION = 'new'"})
    table = measure(importing, environments=["git:v1", "GIT:HEAD~1", "current"]).table()
    assert table.core.tolist() == ["old", "old", "new"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "words"), [(importing, "no module of yours that"), (lambda: int, "same files")]
)
def test_it_says_so_if_both_sides_ran_the_same_files(measure, repository, setup, words):
    commit(package("mine", "old"))
    write({"README.md": "new"})
    assert words in measure(setup, environments=SIDES).table().warnings[1]


@pytest.mark.slow
def test_a_new_module_is_never_taken_from_the_working_tree(measure, repository):
    commit(package("mine", "old"))
    write({"mine/extra.py": "VERSION = 'new'"})
    table = measure(lambda: importing("mine.extra"), environments=SIDES).table()
    assert table.status.tolist() == ["unsupported", "ok"]
    assert "git:main has no module 'mine.extra'" in table.reason[0]


@pytest.mark.slow
def test_a_compiled_module_asks_for_a_build_even_if_there_is_a_fallback(measure, repository):
    fallback = "try:\n    from . import fast\nexcept ImportError:\n    pass\nVERSION = 1"
    commit(package("mine", "old") | {"mine/core.py": fallback})
    write({f"mine/fast{EXTENSION_SUFFIXES[0]}": ""})
    assert "needs a build step" in measure(importing, environments=SIDES).table().reason[0]


def test_each_missing_thing_is_named(measure, repository, tmp_path, monkeypatch):
    def refused(revision, words):
        with pytest.raises(InputError, match=words):
            measure(lambda: int, environments=[f"git:{revision}", "current"])

    commit({"a": "1"}), commit({"a": "2"})
    for revision in ("mian", "--all", "main:a", "main~1..main"):
        refused(revision, "has no revision")
    refused("", "must name one revision")
    git("clone", "-q", "--depth=1", repository.as_uri(), tmp_path / "shallow")
    monkeypatch.chdir(tmp_path / "shallow")
    refused("HEAD~1", "shallow clone")
    git("checkout", "-qb", "feature"), git("branch", "-qD", "main")
    refused("main", "Did you mean 'origin/main'")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    refused("main", "needs a git repository")


def test_a_kill_leaves_neither_a_trace_nor_the_copy(repository, tmp_path):
    commit(package("mine", "old"))
    (scratch := tmp_path / "scratch").mkdir()
    code = f"import benchlib, time; benchlib.measure(lambda: time.sleep(99), environments={SIDES})"
    before, variables = state(repository), os.environ | {"TMPDIR": str(scratch)}

    def wait_for(copies):
        deadline = time.monotonic() + 120
        while len(list(scratch.glob("*/revision-0/mine/core.py"))) != copies:
            assert time.monotonic() < deadline
            time.sleep(0.1)

    with subprocess.Popen([sys.executable, "-c", code], env=variables) as caller:
        wait_for(1)
        caller.send_signal(signal.SIGKILL)
    wait_for(0)
    assert state(repository) == before


@pytest.mark.slow
def test_a_config_is_gated_as_the_docs_show(repository, root, project):
    page = (root / "docs/revisions.md").read_text(encoding="utf-8")
    commands = re.search(r"```sh\n(benchlib run .*?)```", page, re.DOTALL)[1].splitlines()
    book = nbformat.read(project / "notebooks/tiny.ipynb", as_version=4)
    book.cells[3].source = "import mine\ndef tiny(n, note):\n    return mine.work"
    book.cells[1].source = book.cells[1].source.replace("rounds = 2", "rounds = 8")
    work = "import time\ndef work():\n    time.sleep({})"
    files = {"notebooks/mine.ipynb": nbformat.writes(book), "params/mine/ci.yaml": "note: <b>"}
    commit(files | {"notebooks/mine.py": work.format(0.02)})
    git("update-ref", "refs/remotes/origin/main", "main")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def run_job(seconds):
        commit({"notebooks/mine.py": work.format(seconds)})
        summary = repository.parent / f"summary-{seconds}"
        variables = {"PATH": path, "GITHUB_BASE_REF": "main", "GITHUB_STEP_SUMMARY": str(summary)}
        codes = [
            subprocess.run(["sh", "-c", c], env=os.environ | variables).returncode for c in commands
        ]
        report = (repository / "gate/mine/ci/report.html").read_text(encoding="utf-8")
        subprocess.run(shlex.split("rm -r gate"), check=True)
        return codes, summary.read_text(encoding="utf-8"), report

    codes, summary, report = run_job(0.1)
    assert codes == [1, 0]
    assert "mine/ci against origin/main" in summary and "| slower |" in summary
    assert "mine.py:3: time.sleep(0.1)" in summary and "mine.py:3" in report
    assert "--against origin/main --fail-over 3" in report
    codes, summary, _ = run_job(0.001)
    assert (codes, "Passed" in summary) == ([0, 0], True)

    book.cells[4].source = book.cells[4].source.replace("n=n", "n=[*n, 2]")
    commit({"notebooks/mine.ipynb": nbformat.writes(book)})
    codes, summary, _ = run_job(0.002)
    assert (codes, "1 benchmark is new" in summary) == ([0, 0], True)
