"""Operators and modules that the caller has added are there in the workers too."""

import importlib
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
import time

import pytest
import torch
from torch.utils.file_baton import FileBaton

from benchlib.notebook.magic import compare_cell

pytestmark = pytest.mark.slow

CUSTOM_OPERATORS = """
import torch

@torch.library.custom_op("NAME::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 0

twice.register_kernel("cpu", lambda x: x * 2)
twice.register_fake(lambda x: torch.empty_like(x))
twice.register_autograd(lambda context, gradient: twice(gradient))

@torch.library.custom_op("NAME::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.copy_(torch.ops.NAME.twice(x))
"""

COMPILED = """
#include <Python.h>
#include <torch/library.h>

TORCH_LIBRARY(NAME, m) { m.def("twice", [](int64_t n) { return 2 * n; }); }

static PyObject* twice(PyObject*, PyObject* n) { return PyNumber_Add(n, n); }
static PyMethodDef functions[] = {{"twice", twice, METH_O, nullptr}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "NAME_module", nullptr, 0, functions};
PyMODINIT_FUNC PyInit_NAME_module() { return PyModuleDef_Init(&module); }
"""


def statuses(statements, **names):
    """The statements are compared with `x * 2`."""
    cell = "\n---\n".join(["x * 2", *statements])
    result = compare_cell("rounds=1 seconds=0.004 threads=1", cell, {"torch": torch, **names})
    table = getattr(result, "run", result).table()
    return set(table.status + table.reason)


def load(name, file):
    """As `torch.utils.cpp_extension` does it."""
    spec = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_a_notebooks_custom_operator_keeps_its_kernels_and_its_gradient():
    names = {"__name__": "__main__", "x": torch.randn(3, requires_grad=True)}
    exec(CUSTOM_OPERATORS.replace("NAME", "from_a_cell"), names)
    statements = [
        "twice(x)",
        "torch.autograd.grad(twice(x), x, x)[0]",
        "torch.compile(twice, backend='aot_eager', fullgraph=True)(x)",
    ]
    assert statuses(statements, **names) == {"ok"}
    by_name = "y = x.detach().clone(); torch.ops.from_a_cell.double_(y); y"
    assert statuses([by_name], x=names["x"]) == {"ok"}
    assert statuses(["mine.twice(x)"], x=names["x"], mine=torch.ops.from_a_cell) == {"ok"}


def test_an_operator_from_a_module_is_imported_unless_the_caller_has_replaced_it(
    tmp_path, monkeypatch
):
    (tmp_path / "my_operators.py").write_text(CUSTOM_OPERATORS.replace("NAME", "from_a_file"))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("my_operators")
    assert statuses(["torch.ops.from_a_file.twice(x)"], x=torch.randn(3)) == {"ok"}

    @torch.library.custom_op("from_a_file::twice", mutates_args=())
    def halved(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    statement = "module and torch.ops.from_a_file.twice(x) * 4"
    assert statuses([statement], x=torch.randn(3), module=module) == {"ok"}


def test_a_librarys_operator_needs_no_other_mention_of_the_library():
    importlib.import_module("torchvision")
    statement = "2 + torch.ops.torchvision.nms(torch.ones(1, 4), x.float(), 0.5)"
    assert statuses([statement], x=torch.tensor([1])) == {"ok"}


def test_an_operator_that_is_defined_by_hand(measure, place):
    library = torch.library.Library("by_hand", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    run = measure(lambda: lambda: torch.ops.by_hand.twice(torch.ones(1)))
    library._destroy()
    assert run.table().status[0] == "ok"
    assert run.history.all_rounds[0].place == place


def test_a_module_that_was_loaded_from_a_file(tmp_path, monkeypatch):
    (tmp_path / "far-away.py").write_text("def twice(x):\n    return x + x")
    monkeypatch.setitem(sys.modules, "far", module := load("far", tmp_path / "far-away.py"))
    assert statuses(["twice(x)"], x=3, twice=module.twice) == {"ok"}


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("name", ["as_module", "as_library"])
def test_compiled_extensions(name, tmp_path):
    (tmp_path / "source.cpp").write_text(COMPILED.replace("NAME", name))
    home, file = torch.__path__[0], tmp_path / f"{name}.so"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", tmp_path / "source.cpp", "-o", file]
    command += [f"-I{home}/include", f"-I{sysconfig.get_path('include')}", f"-L{home}/lib"]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
    subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
    if name == "as_library":
        torch.ops.load_library(file)
    else:
        module = load(f"{name}_module", file)
        assert statuses(["module.twice(x)"], x=3, module=module) == {"ok"}
        assert statuses(["twice(x)"], x=3, twice=module.twice) == {"ok"}
    assert statuses([f"torch.ops.{name}.twice(x)"], x=3) == {"ok"}


def test_a_build_that_times_out_leaves_no_lock_for_the_next_run_to_wait_for(measure, tmp_path):
    def build():
        """As `load_inline` does before torch 2.14."""
        assert FileBaton(str(tmp_path / "lock")).try_acquire()
        (tmp_path / "build.ninja").touch()
        time.sleep(600)

    assert measure(build, timeout=2).table().status[0] == "timeout"
    assert [path.name for path in tmp_path.iterdir()] == ["build.ninja"]
