"""What goes into a paper: the LaTeX table and the method."""

import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchlib import grid
from benchlib.report.latex import rounded

NAMES = ["[a]_b%c&d\\e", "*$x^2$ #{~}", "<µ·×>|--`\n\\input{missing}"]


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ((1.23456, 1.18, 1.29), ("1.23", "[1.18, 1.29]")),
        ((1.23456, 1.2212, 1.2481), ("1.235", "[1.221, 1.249]")),
        ((123.456, 80.2, 190.1), ("120", "[80, 200]")),
        ((2.0, 0.0004, 9000.0), ("2.0", "[0.0004, 9000.0]")),
        ((1.3, 1.004, 1.7, True), ("1.300", "[1.004, 1.700]")),
        ((1.23456, float("nan"), float("nan")), ("1.2", "")),
    ],
)
def test_digits_are_those_that_the_interval_supports(figures, expected):
    assert rounded(*figures) == expected


@given(st.floats(1e-6, 1e6), st.floats(1, 1e9))
def test_a_rounded_interval_holds_the_true_one(value, factor):
    text, interval = rounded(value, value / factor, value * factor)
    low, high = map(float, interval.strip("[]").split(","))
    assert 0 < low <= value / factor * (1 + 1e-9) and value * factor <= high * (1 + 1e-9)
    assert low <= float(text) <= high


@pytest.mark.parametrize("ends", [(1.3, 1.00004, 1.7), (0.7, 0.5, 0.999996)])
def test_rounding_never_moves_an_end_of_a_speed_up_onto_one(ends):
    low, high = map(float, rounded(*ends, is_ratio=True)[1].strip("[]").split(","))
    assert not low <= 1 <= high


def test_the_table_and_the_method_compile_whatever_the_names(measure, cli, tmp_path):
    def setup(**case):
        return lambda: case["my_%&\\axis"] == NAMES[2]

    cases = grid(**{"my_%&\\axis": NAMES})
    run = measure(setup, cases, compare="my_%&\\axis", threads=1, out=tmp_path / "run")
    for fact in ("1 thread,", "in 2 rounds", "PyTorch 2.", "The check failed in 1 case"):
        assert fact in run.method()
    table, method = (
        cli("show", tmp_path / "run", "--format", "latex", *more).stdout
        for more in ([], ["--method"])
    )
    assert r"{[}a{]}\_b\%c\&d\textbackslash{}e &" in table and "mismatch" in table
    assert r"95\% confidence" in method
    if not shutil.which("pdflatex"):
        pytest.skip("there is no pdflatex")
    head = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{head}\n{table}\n{method}\\end{{document}}", "utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
