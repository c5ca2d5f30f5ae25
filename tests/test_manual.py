"""The tutorial's code runs as it is written, and the manual's links and reference are whole."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import benchlib
from benchlib import notebook, plots

BLOCK = re.compile(r"(?:<!-- (.*) -->\n)?```(\w+)\n((?s:.*?))```")
AUTHOR = {
    f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
}


def run_all_cells(book, folder):
    NotebookClient(book, timeout=600, kernel_name="python3").execute(cwd=folder)
    return " ".join(str(output) for cell in book.cells for output in cell.get("outputs", ()))


def edit(path, step, code):
    book, (kind, _, what) = nbformat.read(path, 4), step.partition(" ")
    if kind == "cell":
        (cell,) = [cell for cell in book.cells if what in cell.metadata.get("tags", ())]
        cell.source = code
    else:
        line = re.compile(rf"(?m)^{what}.*\n?")
        (cell,) = [c for c in book.cells if c.cell_type == "code" and line.search(c.source)]
        cell.source = line.sub(code, cell.source)
    if step == "cell measure":
        run_all_cells(book, path.parent)
    nbformat.write(book, path)


@pytest.mark.slow
def test_the_tutorial(root, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # other tests share the cores
    folder, cells = tmp_path / "my-benchmarks", []
    for step, language, code in BLOCK.findall((root / "docs/tutorial.md").read_text("utf-8")):
        if language == "sh":
            here = folder if folder.exists() else tmp_path
            options = {"capture_output": True, "text": True, "env": os.environ | AUTHOR}
            done = subprocess.run(["sh", "-ec", code], cwd=here, **options)
            assert done.returncode == (step == "fails"), code + done.stderr
        elif step == "run":
            cells.append(nbformat.v4.new_code_cell(code))
        elif step == "write":
            path = folder / code.split("\n")[0].removeprefix("# ")
            path.parent.mkdir(exist_ok=True)
            path.write_text(code)
        elif step.startswith("last line of "):
            path = folder / step.split()[-1]
            path.write_text("".join([*path.read_text().splitlines(keepends=True)[:-1], code]))
        else:
            edit(folder / "notebooks/distances.ipynb", step, code)

    shown = run_all_cells(nbformat.v4.new_notebook(cells=cells), folder)
    assert "95% interval" in shown and "outputs agree" in shown and "mismatch" in shown
    assert "A term may be missing" in shown and "outputs and 2 gradients agree" in shown
    for page in ("notebooks/distances.html", "out.html", "reports/first/index.html"):
        assert "by_product" in (folder / page).read_text("utf-8")
    assert "PYTHONPATH=notebooks papermill" in (folder / "out.html").read_text("utf-8")
    assert "name of your copy" not in (folder / "out.html").read_text("utf-8")
    summary = (folder / "reports/gate/summary.md").read_text("utf-8")
    assert "| slower |" in summary and "distances.py:" in summary


def test_the_reference_has_every_public_function(root):
    headings = re.findall(r"(?m)^#+ `?([\w.]+)", (root / "docs/api.md").read_text("utf-8"))
    names = {heading.rpartition(".")[2] for heading in headings}
    filters = re.findall(r'"!\^\((.*)\)\$"', (root / "pyproject.toml").read_text("utf-8"))
    left_out = set("|".join(filters).split("|"))
    for module in (benchlib, notebook, plots):
        assert set(module.__all__) - left_out <= names, "run: make docs"


def test_every_link_leads_to_a_page_and_its_heading(root):
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
                slugs = [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, (page.name, target, anchor)
