"""The template's cells in a real kernel, edited and run again in any order."""

import random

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

        def edit(value, more=""):
            return run(first.replace("[100, 10000, 1000000]", str(value)) + more)

        run.edit, run.check, run.benchmark = edit, check, benchmark
        run.cells = [check, benchmark, *measuring.split("\n", 1), SHOW]
        run.all = lambda: [run(cell) for cell in run.cells][-1]
        yield run


def test_no_order_of_cells_shows_or_stores_old_values(lab):
    rng, size, shown = random.Random(1), 1, 0
    lab.edit([size])
    assert "sizes [1]" in lab.all()
    for _ in range(60):
        if rng.random() < 0.12:
            lab.edit([size := rng.randint(1, 3)])
        lab(rng.choice(lab.cells[:-1]))
        if "sizes" in (text := lab(SHOW)):
            shown += 1
            assert f"sizes [{size}]" in text and f"-p n {size} " in text
        else:
            assert "was made before 'n' changed" in text
    assert 0 < shown < 60
    assert f"sizes [{size}]" in lab.all()


def test_later_cells_refuse_the_last_run_after_a_bad_value(lab):
    lab.edit([4])
    lab.all()
    lab.edit([-4])
    assert "'run' was made before 'n' changed" in lab.all()


def test_an_edited_benchmark_makes_the_run_stale(lab):
    lab.edit([4])
    lab.all()
    lab(lab.benchmark.replace("randn", "rand"))
    assert "before 'vector_length' changed" in lab(SHOW)


def test_an_old_run_may_be_kept_on_purpose(lab):
    lab.edit([5])
    lab.all()
    lab("before = run")
    for size in (6, 7):
        lab.edit([size])
        lab.all()
        assert lab("print(before.table().n[0], run.table().n[0])") == f"5 {size}\n"


def test_a_misspelt_setting_is_an_error(lab):
    lab.edit([1], "\nthread = 1\nmy_own = 2")
    assert "Did you mean 'threads'?" in lab(lab.check)
