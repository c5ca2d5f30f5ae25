"""The template's cells in a real kernel, edited and run again in any order."""

import random
import re

import nbformat
import pytest
from jupyter_client.manager import run_kernel

SHOW = "print('sizes', run.table().n.unique().tolist(), run.manifest['command'])"


@pytest.fixture(scope="module")
def lab(root, tmp_path_factory):
    book = nbformat.read(root / "notebooks/template.ipynb", 4)
    first, check, benchmark, measuring = [c.source for c in book.cells if c.cell_type == "code"][:4]
    first = first.replace("rounds = None", "rounds = 1").replace("seconds = ", "seconds = 0.01 * ")
    with run_kernel(cwd=tmp_path_factory.mktemp("lab")) as client:

        def run(code):
            messages = []
            reply = client.execute_interactive(code, timeout=300, output_hook=messages.append)
            printed = "".join(message["content"].get("text", "") for message in messages)
            return reply["content"].get("evalue") or printed

        def edit(value, more="", name="n"):
            cell = first.replace("[100, 10000, 1000000]", str(value))
            return run(cell.replace("\nn: ", f"\n{name}: ") + more)

        run.edit, run.check, run.benchmark = edit, check, benchmark
        run.cells = [check, benchmark, *measuring.split("\n", 1), SHOW]
        run.all = lambda: [run(cell) for cell in run.cells][-1]
        yield run


@pytest.mark.slow
def test_in_any_order_of_cells_the_command_has_the_measured_values(lab):
    rng, seen = random.Random(1), set()
    lab.edit([1])
    assert "sizes [1]" in lab.all()
    for _ in range(50):
        if (chance := rng.random()) < 0.15:
            lab.edit([rng.randint(1, 3)])
        elif chance < 0.25:
            lab("n.append(max(n) + 1)")
        lab(rng.choice(lab.cells[:-1]))
        sizes = re.search(r"sizes \[(.*?)\]", text := lab(SHOW))[1].replace(" ", "")
        assert f"-p n {sizes} " in text
        seen.add(sizes)
    assert len(seen) > 2


def test_a_value_that_no_cell_has_used_is_not_recorded(lab):
    lab.edit([4], "\nwidth: int = 3\nscale: int = 1")
    lab.all()
    lab("table = torch.ones(width)\ndef scaled(n):\n    return scale * n")
    lab("width = 12\nscale = 2")
    lab(lab.cells[-2])
    assert "-p width 3 -p scale 2" in lab(SHOW)
    lab.edit([4])
    assert "no longer sets 'width'" in lab(lab.check)
    assert lab(lab.check) == ""


def test_any_run_can_be_plotted_at_any_time(lab):
    lab.edit([5])
    lab.all()
    lab("old = run")
    lab.edit([6])
    lab.all()
    lab("n = 12")
    assert lab("print(type(plots.phases(old)).__name__, old.table().n[0])") == "Plot 5\n"
    assert lab("print(type(plots.phases(run)).__name__, run.table().n[0])") == "Plot 6\n"


def test_a_misspelt_parameter_is_an_error_although_the_kernel_has_the_old_value(lab):
    lab.edit([1])
    lab.all()
    lab.edit([2], name="m")
    assert "no longer sets 'n'. It sets 'm' instead." in lab(lab.check)
    assert "'n' is not defined" in lab(lab.cells[2])
    lab.edit([1], "\nthread = 1")
    assert "Did you mean 'threads'?" in lab(lab.check)
    assert "Did you mean 'threads'?" in lab(lab.cells[-2])
