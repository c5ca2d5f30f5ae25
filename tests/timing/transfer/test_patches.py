"""Changes to modules stay in the caller, which must not go unsaid."""

import functools
import importlib
import sys

import pytest
import torch
from torch import nn

from benchlib.notebook.magic import compare_cell
from benchlib.timing.transfer.patches import patch_warnings

MODEL = """
import time
import my_settings

STARTED = time.time()
calls = 0
backend = None
try:
    import torch as backend
except ImportError:
    pass

def run(x):
    global calls
    calls += 1
    return x * my_settings.SCALE
"""


@pytest.fixture
def my_model(tmp_path, monkeypatch):
    (tmp_path / "my_settings.py").write_text("SCALE: int = 1\nFUSED = False")
    (tmp_path / "my_model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("my_model")
    del sys.modules["my_model"], sys.modules["my_settings"]


def test_a_modules_own_changes_are_no_patches(my_model):
    my_model.run(1)
    assert patch_warnings({"my_model", "torch"}, [nn.Linear]) == []


@pytest.mark.parametrize(("name", "value"), [("SCALE", 2), ("SCALE", torch.ones(2)), ("FUSED", 1)])
def test_a_changed_constant_is_named_also_in_a_module_further_down(my_model, name, value):
    setattr(my_model.my_settings, name, value)
    (warning,) = patch_warnings({"my_model"}, [])
    assert f"`my_settings.{name}`" in warning


@pytest.mark.parametrize(
    ("owner", "name"), [(nn.ReLU, "forward"), (nn.Module, "train"), (nn.functional, "relu")]
)
def test_a_notebooks_function_in_a_library_is_named_in_the_result(monkeypatch, owner, name):
    names = {"__name__": "__main__", "layer": nn.ReLU(), "x": torch.ones(2)}
    patch = eval("lambda *arguments, **options: 0", names)
    monkeypatch.setattr(owner, name, functools.wraps(getattr(owner, name))(patch))
    with pytest.warns(UserWarning, match=f"{owner.__name__}.{name}`"):
        result = compare_cell("rounds=2 seconds=0.004", "layer(x)\nx.relu()", names)
    assert "import modules anew" in result._repr_html_()


def test_a_hook_on_all_modules_is_named():
    with nn.modules.module.register_module_forward_hook(print):
        assert "a hook on all modules" in patch_warnings(set(), [])[0]
