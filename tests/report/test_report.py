import csv
import io
import json

import nbformat
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from invented_runs import invented
from nbconvert.filters import markdown2html

from benchlib import Workload, grid, notebook, units
from benchlib.plots.fitting import wrapped
from benchlib.report import page, tables

LABELS = ["<script>alert(1)</script>", "=1+1", r"$\bad{$", "_a|*b*"]


@pytest.fixture(scope="module")
def run(measure):
    def setup(label, n):
        if n == 2 and label == LABELS[0]:
            raise ValueError(label)
        return Workload(phases={"$<i>_": lambda: n}, items=n)

    return measure(setup, grid(label=LABELS, n=[1, 2]), memory=True)


def test_labels_stay_text_in_html(run):
    for section in (notebook.table(run), notebook.findings(run, LABELS)):
        soup = BeautifulSoup(section._repr_html_(), "html.parser")
        assert not soup.find_all(["script", "i"])
        assert all(label in soup.get_text() for label in LABELS)


def test_labels_stay_text_in_markdown(run):
    markup = markdown2html(tables.as_markdown(run.table()[["label"]][::2]))
    cells = BeautifulSoup(markup, "html.parser").find_all("td")
    assert [cell.get_text() for cell in cells] == LABELS


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_csv_keeps_text_and_numbers_and_holds_no_formula(text):
    written = tables.as_csv(pd.DataFrame({"label": [text, "=1+1"], "x": [-1.5, None]}))
    _, (label, number), last = csv.reader(io.StringIO(written, newline=""))
    assert label in (text, f"'{text}")
    assert not label.startswith(("=", "+", "-", "@"))
    assert (number, last) == ("-1.5", ["'=1+1", ""])


def test_json_has_null_for_what_is_unknown(run):
    rows = json.loads(tables.as_json(run.table()))
    assert [row["mean_s"] for row in rows[:2]] == [run.table().mean_s[0], None]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (units.duration(0.0123), "12.3 ms"),
        (units.duration(0.9999), "1.00 s"),
        (units.duration(2e-8), "20.0 ns"),
        (units.duration(float("nan")), "–"),
        (units.size(3 * 2**20), "3.00 MiB"),
        (units.rate(1.2e11, "FLOP/s"), "120 GFLOP/s"),
    ],
)
def test_units(text, expected):
    assert text == expected


def test_the_page_opens_with_findings_folds_code_and_loads_nothing(tmp_path):
    calm = invented(grid(n=[1]), [[1, 1.01, 1]], stored_warnings=[["Mind it."]])
    v4 = nbformat.v4

    def showing(markup):
        return v4.new_code_cell(
            "x < 1", outputs=[v4.new_output("display_data", {"text/html": markup})]
        )

    (tmp_path / "local.png").write_bytes(b"picture")
    progress = "\rTiming  10%|#| 00:01 elapsed, 00:09 left\n"
    cells = [
        v4.new_markdown_cell("# Title"),
        v4.new_markdown_cell("## Later\n![far](https://example.org/a.png) ![near](local.png)"),
        showing('<script src="https://example.org/a.js"></script><link href="//example.org/a">'),
        v4.new_code_cell("1", outputs=[v4.new_output("stream", name="stderr", text=progress)]),
        showing(notebook.findings(calm, ["First."])._repr_html_()),
    ]
    nbformat.write(v4.new_notebook(cells=cells), tmp_path / "n.ipynb")
    text = page.render(page.read_notebook(tmp_path / "n.ipynb"), tmp_path)
    soup = BeautifulSoup(text, "html.parser")
    assert [h.get_text() for h in soup.find_all(["h1", "h2"])] == ["Title", "Warnings", "Later"]
    assert [tag["src"][:14] for tag in soup.find_all(src=True)] == ["data:image/png"]
    assert not soup.find_all(["script", "link"])
    assert all(code.find_parent("details") for code in soup.select(".highlight"))
    assert "elapsed" not in text
    assert page.title_and_headline(text) == ("Title", "First.")


def test_prose_goes_with_its_output_and_files_are_named_after_the_report(tmp_path):
    def about(text):
        return nbformat.v4.new_markdown_cell(text, metadata={"tags": ["about-output"]})

    def code(markup, *tags):
        outputs = [nbformat.v4.new_output("display_data", {"text/html": markup})] * bool(markup)
        return nbformat.v4.new_code_cell("1", outputs=outputs, metadata={"tags": list(tags)})

    link = '<a class="benchlib-save" download="results.csv">table</a>'
    cells = [about("# My study"), about("## Absent\n\nnothing"), code("")]
    cells[0].metadata.tags = []
    cells += [
        about("## Shown\n\nof the plot"),
        code("plot", "main-plot"),
        about("rows"),
        code(link),
    ]
    soup = BeautifulSoup(
        page.render(nbformat.v4.new_notebook(cells=cells), tmp_path), "html.parser"
    )
    for fold in soup("details"):
        fold.decompose()
    assert " ".join(soup.body.stripped_strings) == "My study plot of the plot Shown rows table"
    assert soup.a["download"] == "my-study-results.csv"


def test_json_has_no_infinity_and_columns_with_one_title_are_both_shown():
    frame = pd.DataFrame({"time": ["noon"], "mean_s": [0.5], "error": [float("inf")]})
    assert json.loads(tables.as_json(frame))[0]["error"] is None
    assert {"noon", "500 ms"} <= set(tables.readable(None, frame).iloc[0])


def test_a_wrapped_label_keeps_a_number_with_its_unit():
    assert wrapped("The slope is 10 GB/s here", 1.3).split("\n")[1].startswith("10")


def test_the_values_in_effect_replace_two_assignments_on_one_line(tmp_path):
    code = nbformat.v4.new_code_cell
    cells = [
        code("rows = 1; width = 2", metadata={"tags": ["parameters"]}),
        code("rows = 1024\nwidth = 64", metadata={"tags": ["injected-parameters"]}),
    ]
    markup = page.render(nbformat.v4.new_notebook(cells=cells), tmp_path)
    assert "rows = 1024; width = 64" in BeautifulSoup(markup, "html.parser").text
