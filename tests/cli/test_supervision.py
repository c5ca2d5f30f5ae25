"""Under `benchlib run`, a crash or a hang costs one row even where nothing is forked."""

import nbformat
import pytest

import benchlib

CODE = """
import os, time
import benchlib

def setup(fate):
    return {"fine": int, "crashes": os.abort, "hangs": lambda: time.sleep(600)}[fate.split()[0]]

cases = benchlib.grid(fate=["fine", "crashes", "hangs", "fine too"])
run = benchlib.measure(setup, cases, rounds=2, seconds=0.004, timeout=5, out=out, resume=resume)
"""


@pytest.mark.slow
def test_a_case_that_kills_the_kernel_costs_one_row(cli, tmp_path):
    new = nbformat.v4.new_code_cell
    cells = [new("out = None\nresume = False", metadata={"tags": ["parameters"]}), new(CODE)]
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    (tmp_path / "quick.yaml").write_text("{}")

    arguments = ("run", "quick.yaml", "--notebook", "mine.ipynb", "--out", "o")
    done = cli(*arguments, cwd=tmp_path, env={"BENCHLIB_FORK": "0"})
    run = benchlib.load(tmp_path / "o/mine/quick")
    assert run.table().status.tolist() == ["ok", "crashed", "timeout", "ok"], done.stderr
    assert "line 5 in <lambda>" in run.table().traceback[2]
    assert {stored.place for stored in run.history.all_rounds} == {"caller"}
    assert "The kernel died" not in (run.folder / "report.html").read_text()
