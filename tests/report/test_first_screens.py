"""What a reader sees first: the findings, the order of a page, and its tables."""

import nbformat
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from invented_runs import MACHINE, invented, pilot_of, run_of, trial_of

import benchlib
from benchlib import grid, notebook
from benchlib.plots.input_sizes import by_input_size
from benchlib.report import latex, page, tables
from benchlib.results.records import Round

v4 = nbformat.v4


def steady(*times):
    return [[time * wobble for wobble in (1, 1.001, 0.999)] for time in times]


def soup(markup):
    return BeautifulSoup(markup, "html.parser")


def test_wins_and_losses_are_counted_along_the_axis_that_decides_them():
    cases = grid(function=list("abcd"), elements=[1000, 10**6], library=["numpy", "torch"])
    torch_times = [2, 0.5, 2, 0.5, 2, 0.5, 0.5, 0.5]
    run = invented(cases, steady(*(t for own in torch_times for t in (1, own))), "library")
    assert notebook.verdicts(run, "torch", "NumPy")[0] == (
        "torch is faster than NumPy in all 4 cases with 1,000,000 elements, "
        "and slower in 3 of the 4 cases with 1,000 elements."
    )


def test_the_limit_is_given_for_each_mode():
    run = invented(grid(mode=["inference", "training"]), steady(1, 1), flops=[9.2e10, 6.6e10])
    assert notebook.limits(run) == (
        "At best, inference reaches 92% of this machine's peak FLOP rate, and training 66%."
    )


def test_a_run_on_a_busy_machine_says_so_first_and_claims_no_limit():
    records = [MACHINE, pilot_of(flops=1e6)]
    records += [Round(number=n, trials=[trial_of([(1, 3)] * 4)]) for n in range(3)]
    run = run_of([{}], records)
    shown = repr(notebook.findings(run, ["It takes 4 ms.", notebook.limits(run)]))
    assert shown.startswith("The machine was too busy")
    assert "FLOP" not in shown and "1 case has a warning." in shown
    assert str(run).startswith("The machine was too busy")


def test_the_winner_at_each_size_of_input_is_named_and_plotted(machine):
    def costing(fixed_s, each_s):
        return lambda text: machine.work(fixed_s + each_s * len(text))

    candidates = {"lean": costing(1e-4, 4e-5), "wide": costing(2e-3, 1e-6)}
    texts = ["x" * length for length in (500, 5, 10, 1000, 5)]
    run = benchlib.compare(costing(1e-3, 3e-5), candidates, texts)
    expected = "lean wins from 5 items to 10 items and wide wins from 500 items to 1000 items"
    assert expected in str(run)
    assert "Time against the size of the input" in run._repr_html_()
    (panel,) = by_input_size(run).axes
    wide = list(panel.containers[2].lines[0].get_ydata())
    assert wide == pytest.approx([2e-3 + 1e-6 * n for n in (5, 10, 500, 1000)], rel=0.01)


@pytest.mark.parametrize("name", ["accuracy", "coverage", "gpu_share", "error_median", "l2_error"])
def test_a_users_detail_is_shown_as_it_is(name):
    run = invented([{}], steady(1), details=[{name: 93.5}])
    assert tables.readable(run)[name.replace("_", " ")][0] == "93.5"


def test_latex_has_the_peak_memory_if_it_was_measured():
    measured = invented([{}], steady(1), peak_bytes=[2**20], held_bytes=[2**21])
    assert "& Peak memory" in latex.as_latex(measured)
    assert r"& 3.00\,MiB \\" in latex.as_latex(measured)
    assert "memory" not in latex.as_latex(invented([{}], steady(1)))


def test_a_notebooks_own_columns_stay_and_its_labels_come_first():
    run = invented(grid(n=[1, 2]), steady(1, 2))
    rows = pd.DataFrame({"n": [1, 2], "against": "int8", "speedup": [2.0, 3.0], "range": "none"})
    header = soup(notebook.table(run, rows).html()).find_all("th")
    assert [cell.get_text() for cell in header] == ["n", "against", "speed-up", "range"]


def test_a_long_table_shows_its_top_rows_and_folds_the_rest():
    rows = pd.DataFrame({"name": [f"row {n}" for n in range(40)], "own_s": 1.0})
    table = soup(notebook.table(None, rows).html())
    folded = [bool(row.find_parent("details")) for row in table.select("tbody tr")]
    assert folded == [False] * 12 + [True] * 28


def showing(markup):
    return v4.new_code_cell("x", outputs=[v4.new_output("display_data", {"text/html": markup})])


def prose(text, tag):
    return v4.new_markdown_cell(text, metadata={"tags": [tag]})


def rendered(cells, folder):
    book = v4.new_notebook(cells=[v4.new_markdown_cell("# Title"), *cells])
    for cell in book.cells:
        cell.metadata.setdefault("tags", [])
    return soup(page.render(book, folder))


def test_prose_appears_only_with_its_output_or_with_its_code(tmp_path):
    cells = [
        prose("## Measuring\n\nHow it is done.", "about-code"),
        v4.new_code_cell("run = 1"),
        prose("## Memory\n\nEach size was measured.", "about-output"),
        showing(""),
        showing('<footer class="benchlib-footer">The end</footer>'),
    ]
    report = rendered(cells, tmp_path)
    assert "Each size" not in report.get_text() and "Memory" not in report.get_text()
    assert "How it is done." in report.details.get_text()
    assert report.nav is None


def test_a_long_report_has_a_list_of_contents(tmp_path):
    names = [f"Part <{n}>" for n in range(5)]
    cells = [c for n in names for c in (prose(f"## {n}", "about-output"), showing("<p>x</p>"))]
    report = rendered(cells, tmp_path)
    targets = [report.find(id=link["href"][1:]).get_text() for link in report.select("nav a")]
    assert targets == names


@pytest.mark.parametrize("status", ["pending", "completed"])
def test_a_notebook_that_was_killed_says_so(status, tmp_path):
    metadata = {"tags": [], "papermill": {"status": status}}
    cell = nbformat.v4.new_code_cell("measure()", metadata=metadata)
    markup = page.render(nbformat.v4.new_notebook(cells=[cell]), tmp_path)
    assert ("has not run to its end" in markup) == (status == "pending")
