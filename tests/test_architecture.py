"""What import-linter can't see. Its contracts are in pyproject.toml, and `make lint` runs them."""

import ast
import dataclasses
import re
import subprocess
import sys

import pytest

from benchlib.results import run_data
from benchlib.results.row import CaseResult
from benchlib.spec.cases import RESERVED_COLUMNS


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
    assert fields - RESERVED_COLUMNS == {
        *("axes", "details", "phases", "gpu", "item_name", "notes", "baseline", "calls", "costs"),
        *("inputs", "recompilations", "may_be_cached", "has_fixed_luck", "is_undecided"),
        *("gradients", "saved_bytes", "is_absent"),
    }
    listed = [names for key, names in vars(run_data).items() if key.endswith("_COLUMNS")]
    assert (fields & RESERVED_COLUMNS) - set().union(*listed) == {"apart", "traceback"}


@pytest.mark.slow
def test_measuring_needs_no_jupyter_pandas_or_plotting():
    banned = ["IPython", "papermill", "nbformat", "pandas", "matplotlib", "seaborn", "bs4"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({banned}))\n"
        "import benchlib.timing.processes.main, benchlib.studies.model, benchlib.sparse,"
        " benchlib.studies.generation, benchlib.studies.training, benchlib\n"
        "print(benchlib.compare(lambda: 1, lambda: 2, rounds=1, seconds=0.001).verdict)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "mismatch\n", done.stderr


def test_no_module_reads_the_private_members_of_another(root):
    defined, read = {}, {}
    for path in root.glob("benchlib/**/*.py"):
        own, used = defined.setdefault(path, set()), read.setdefault(path, set())
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                own.add(node.id)
            elif isinstance(node, ast.Attribute):
                is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
                (own if is_own else used).add(node.attr)
            elif isinstance(node, ast.alias):
                used.add(node.name)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
                used.add(str(getattr(node.args[1], "value", "")))
    private = {name for names in defined.values() for name in names if re.match("_[^_]", name)}
    # torch and the standard library have members with these names too.
    private -= {"_base", "_modules", "_name", "_namespace", "_target", "_values", "_version"}
    found = {(path.name, name) for path in read for name in read[path] & private - defined[path]}
    assert found == set()
