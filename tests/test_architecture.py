"""What import-linter can't see. Its contracts are in pyproject.toml, and `make lint` runs them."""

import ast
import dataclasses
import re
import subprocess
import sys

from benchlib.timing.analysis import run_data
from benchlib.timing.analysis.case_results import CaseResult
from benchlib.timing.spec.records import RESERVED_COLUMNS


def test_only_an_init_file_names_one_of_our_modules_in_a_string(root):
    modules = "|".join(path.stem for path in root.glob("benchlib/[a-z]*"))
    naming = set()
    for path in root.glob("benchlib/**/*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            is_text = isinstance(node, ast.Constant) and id(node) not in docstrings
            if is_text and re.search(rf"benchlib\.({modules})\b", str(node.value)):
                naming.add(path.name)
    assert naming == {"__init__.py"}


def test_every_field_of_a_result_is_a_reserved_column_of_the_table():
    fields = {field.name for field in dataclasses.fields(CaseResult)}
    assert fields - RESERVED_COLUMNS == {"axes", "details", "phases", "gpu", "item_name"}
    listed = [names for key, names in vars(run_data).items() if key.endswith("_COLUMNS")]
    assert (fields & RESERVED_COLUMNS) - set().union(*listed) == {"apart", "traceback"}


def test_measuring_needs_no_jupyter_pandas_or_plotting():
    banned = ["IPython", "papermill", "nbformat", "pandas", "matplotlib", "seaborn", "bs4"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({banned}))\n"
        "import benchlib.timing.worker.main, benchlib.own_model, benchlib.sparse, benchlib\n"
        "print(benchlib.compare(lambda: 1, lambda: 2, rounds=1, seconds=0.001).verdict)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "mismatch\n", done.stderr
