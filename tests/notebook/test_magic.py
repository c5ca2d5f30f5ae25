import re
import subprocess
import sys

import pytest
import torch

from benchlib import InputError
from benchlib.notebook import magic
from benchlib.notebook.magic import compare_cell

pytestmark = pytest.mark.both_places

QUICK = "rounds=2 seconds = 0.004"


def compared(cell, line=QUICK):
    return compare_cell(
        line, cell, {"__name__": "__main__", "torch": torch, "x": torch.ones(4), "_": sys.stdin}
    )


@pytest.mark.slow
def test_the_extension_loads_in_ipython_and_sees_its_variables():
    cell = f"get_ipython().run_cell_magic('compare', {QUICK!r}, 'n + 1\\nn + 2')"
    code = f"%load_ext benchlib\nn = 1\nprint({cell}.verdict)"
    command = [sys.executable, "-m", "IPython", "--HistoryManager.enabled=False", "-c", code]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.strip().endswith("mismatch"), done.stdout + done.stderr


def test_blocks_may_assign_the_notebooks_variables_and_show_as_a_table_and_a_plot():
    result = compared(
        "for _ in [1]:\n  x = x * 2  # doubled\nx.sum()\n---\ny = (x < 2).sum() * 2.0"
    )
    assert result.speedup is not None
    page = result._repr_html_()
    assert ">y = (x &lt; 2).sum() * 2.0" in page
    assert "outputs agree" in page
    assert page.count("<img") == 1


def test_three_statements_give_a_run():
    run = compared("x + x\nx * 2\nx + x")
    assert run.table().variant.tolist() == ["x + x", "x * 2", "x + x #3"]
    assert re.search(r"x [+*] \w( #3)? (takes|is the fastest)", run._repr_html_())


@pytest.mark.parametrize(
    ("line", "cell", "words"),
    [
        ("", "# nothing", "needs a statement"),
        ("", "x\nbreak", "Can't run 'break'"),
        ("for y in", "y\ny", "Write a loop"),
        ("for y in bathces", "y\ny", "'bathces' is not defined"),
        ("", "x +\nx", "Can't read"),
        ("", "y = x\ny + 1\nx + 1", "line of ---"),
        ("", "y = x.clone()\ny.sum()", "set-up in a cell above"),
        ("-n 10", "x\nx", "settings such as"),
        ("thraeds=1", "x\nx", "Did you mean 'threads'"),
        ("rtol=big", "x\nx", "rtol must be a number"),
    ],
)
def test_a_bad_cell_is_explained(line, cell, words):
    with pytest.raises(InputError, match=words):
        compared(cell, line)


@pytest.mark.slow
@pytest.mark.parametrize(
    "block",
    [
        "with torch.inference_mode(): x @ x",
        "with torch.no_grad():\n  y: float = x @ x",
        "if x is None: 0\nelif len(x): x @ x",
        "try: 1 / 0\nexcept ZeroDivisionError: x @ x\nfinally: 0",
        "for n in range(5): torch.tensor(n)",
        "match len(x):\n  case 4: x @ x",
    ],
)
def test_a_block_that_ends_in_a_compound_statement_has_its_last_value(block):
    assert compared(f"x.sum()\n---\n{block}", "rounds=1 seconds=0.001").speedup is not None


@pytest.mark.parametrize(
    ("baseline", "is_random"),
    [("x + 1", False), ("torch.rand(4)", True), ("x * __import__('os').urandom(1)[0] + 0.5", True)],
)
def test_a_mismatch_says_if_the_baseline_disagrees_with_itself(baseline, is_random):
    reason = compared(f"{baseline}\nx").run.table().reason[1]
    assert "differs" in reason and ("changes from call to call" in reason) == is_random


@pytest.mark.parametrize(
    ("cell", "lines"),
    [
        (
            "x\ntroch.neg(x)",
            ["The name 'troch' is not defined in this notebook. Did you mean 'torch'?"],
        ),
        ("x\nx[9]", ["`x[9]` gave no time (error): IndexError", "    in: x[9]"]),
    ],
)
def test_a_failing_statement_is_a_line_or_two(cell, lines):
    with pytest.raises(RuntimeError) as caught:
        compared(cell)
    shown = caught.value._render_traceback_()
    assert all(line.startswith(start) for line, start in zip(shown, lines, strict=True))


def test_the_kernels_threads_are_used_and_shown(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert "Measured on 1 thread." in compared("x + x\nx * 2")._repr_html_()
    assert compared("x\nx", f"{QUICK} threads=2").run.manifest["settings"]["threads"] == 2


def test_one_statement_is_just_timed():
    assert compared("x + 1").table().status.tolist() == ["ok"]
    with pytest.raises(RuntimeError, match="IndexError"):
        compared("x[9]")


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        f"for a, b in [(x, 1), (x, 2), (x, 0)] {QUICK}",
        f"{QUICK} for (a, b) in zip([x] * 3, range(3), strict = True):",
    ],
)
def test_a_loop_in_the_first_line_gives_the_inputs(line):
    assert "Timed on all 3 inputs" in repr(compared("a * b\nb * a", line))
    assert "On input #" in repr(compared("a * b\na * max(b, 1)", line))


def test_a_statement_may_await():
    result = compared("await __import__('asyncio').sleep(0.005, 1)\n1")
    assert result.speedup and result.run.table().mean_s[0] >= 0.005


@pytest.mark.slow
def test_an_explanation_cites_the_cells_own_line():
    cell = "x.sum()\n---\n\ny = torch.ones(300, 300)\n(y @ y).sum() * 0 + 4"
    table = compared(cell, "explain=True rounds=4 seconds=0.02 threads=1").explanation()
    assert table.set_index("operator")["where"]["aten::mm"].startswith("line 6: (y @ y).sum() *")


def test_a_statement_is_timed_in_a_loop_of_its_own_and_not_as_a_function():
    """A call would cost more than a short statement. In a loop, the frame stays the same."""
    frames = []
    namespace = {"__name__": "__main__", "frames": frames, "frame": sys._getframe}
    compare_cell(
        f"{QUICK} in_process=True",
        "frames.append(frame()) if len(frames) < 100 else None",
        namespace,
    )
    assert len(set(frames)) < len(frames) / 2


@pytest.mark.parametrize(
    "line",
    [
        *("for a in x.missing", "for a in x[9]", "for a in (1 / n for n in [1, 0])", "for a in 3"),
        *("check=torch.allclos", "check=nothing", "cases=[1]", "setup=1", "inputs=x", "rtol=x"),
        *("threads", "threads=", "threads=(1", "out=3", "only=3", "environments=3", "seed=x"),
    ],
)
def test_a_mistake_on_the_first_line_gets_one_line(line):
    with pytest.raises(InputError) as caught:
        compared("x + 1\nx + 1", line)
    (shown,) = caught.value._render_traceback_()
    assert "\n" not in shown


@pytest.mark.parametrize(
    ("check", "verdict_is_mismatch"),
    [("torch.allclose", True), ("lambda a, b: torch.allclose(a, b, atol=2)", False)],
)
def test_a_setting_may_be_an_expression(check, verdict_is_mismatch):
    result = compared("x + 1\nx + 2", f"check={check} {QUICK}, threads=x.dim()")
    assert (result.verdict == "mismatch") == verdict_is_mismatch
    assert result.run.manifest["settings"]["threads"] == 1


@pytest.mark.parametrize("second", ["list(map(lambda t: t * 2, x))", "[x[0] * 2] * 4"])
@pytest.mark.parametrize("first", ["[t * 2 for t in x]", "[x * 2 for x in torch.ones(4)]"])
def test_the_variable_of_a_comprehension_or_a_lambda_is_not_the_notebooks(first, second):
    assert len(magic._parse_blocks([f"{first}\n{second}"])) == 2


def test_a_name_that_a_library_lacks_is_not_blamed_on_the_notebook():
    namespace = {"__name__": "__main__", "broken": eval("lambda: missing", {})}
    with pytest.raises(RuntimeError, match=r"`broken\(\)` gave no time \(error\): NameError"):
        compare_cell(QUICK, "broken()", namespace)


def test_an_undefined_name_matters_only_if_the_statement_fails():
    assert compared("x + 1 if len(x) else missing").table().status.tolist() == ["ok"]
    with pytest.raises(RuntimeError, match="'missing' is not defined in this notebook"):
        compared("[abs(missing) for t in x]")


def test_a_branch_that_is_not_taken_leaves_the_notebooks_variable():
    result = compared("if False:\n  x = None\nx + x\n---\nx * 2")
    assert result.speedup is not None
