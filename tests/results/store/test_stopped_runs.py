"""Runs that are interrupted, edited or overlap are shown as what they are."""

import shutil

import pytest

import benchlib
from benchlib import InputError, grid, notebook
from benchlib.cli.sweep.index import Index
from benchlib.report.margin import Gate
from benchlib.results.store import Journal
from benchlib.studies.compare import compare_runs

PARAMETERS = "model: str = 'a'\nn: int = 1\nout = None"


def setup(v):
    return int


@pytest.mark.slow
@pytest.mark.parametrize("records", [0, 4])
def test_an_interrupt_is_one_line_and_its_run_reads_as_partial(tmp_path, monkeypatch, records):
    def measure(name, **more):
        options = {"compare": "v", "seconds": 0.01, "out": tmp_path / name}
        return benchlib.measure(setup, grid(v=["a", "b"]), **options, **more)

    assert "partial" not in measure("whole").method()
    add, written = Journal.add, []

    def add_or_stop(journal, record):
        if len(written) == records:
            raise KeyboardInterrupt
        written.append(add(journal, record))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(Journal, "add", add_or_stop)
        measure("cut")
    (line,) = caught.value._render_traceback_()
    assert f"out={str(tmp_path / 'cut')!r} and resume=True" in line

    cut, folders = benchlib.load(tmp_path / "cut"), [tmp_path / "whole", tmp_path / "cut"]
    assert "This run is partial" in Gate.of(cut, 0.03).markdown("t")
    if records:
        assert set(cut.table().status) == {"ok"}
        assert repr(notebook.findings(cut, [])).startswith("This run is partial")
        assert repr(compare_runs(folders, None, 5).findings()).startswith("The run cut is partial")
    else:
        with pytest.raises(InputError, match=r"The run cut is partial.* 0 of 2 cases"):
            compare_runs(folders, None, 5)
    measure("cut", resume=True)
    assert "partial" not in benchlib.load(tmp_path / "cut").method()


def test_the_command_is_that_of_the_stored_run(tmp_path):
    names = {"In": [PARAMETERS, "built = build(model)"], "model": "a", "n": 1, "out": tmp_path}
    parameters = notebook.read_parameters("mine", names)
    run = benchlib.measure(lambda: int, rounds=1, seconds=0.001, **parameters.settings())
    names["In"].append(PARAMETERS)
    names |= {"n": 2, "model": "b"}
    for shown in (run, benchlib.load(tmp_path)):
        assert "-p model a -p n 1" in repr(notebook.footer(shown, parameters))


@pytest.mark.slow
def test_the_index_keeps_the_reports_of_a_command_that_overlaps(cli, project):
    assert cli("run", "params/tiny", "--out", "done", cwd=project).returncode == 0
    folders = [project / "shared/tiny" / name for name in ("first", "second")]
    indexes = [Index(project / "shared", [folder]) for folder in folders]
    for index, folder in zip(indexes, folders, strict=True):
        shutil.copytree(project / "done/tiny/quick", folder)
        index.add_report(folder)
    text = indexes[0].path.read_text(encoding="utf-8")
    assert "tiny/first/report.html" in text and "tiny/second/report.html" in text
    assert text.count("Ran plain") + text.count("too busy") == 2
