"""`benchlib compare`, on files in KernelBench's convention and on functions."""

import json
import sys

import pytest

import benchlib
from benchlib.cli.file_comparison import Source

QUICK = ("--rounds", 2, "--seconds", 0.004, "--threads", 1)
MODEL = """
import os, time, torch
print("importing")
torch.rand({draws})

class {name}(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, width)

    def forward(self, x):
        return {body}
"""
INPUTS = """
def get_inputs():
    return [torch.randn(4, 8)]

def get_init_inputs():
    return [8]
"""


@pytest.mark.slow
def test_each_candidate_gets_a_row_and_standard_output_only_the_result(cli, tmp_path):
    bodies = {
        "right": "x @ self.layer.weight.T + self.layer.bias",
        "wrong": "x @ self.layer.weight.T",
        "crashes": "os.abort()",
        "hangs": "time.sleep(60)",
        "garbled": "(",
    }
    (tmp_path / "ref.py").write_text(
        MODEL.format(draws=1, name="Model", body="self.layer(x)") + INPUTS
    )
    for folder, body in bodies.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "new.py").write_text(MODEL.format(draws=9, name="ModelNew", body=body))
    files = ["ref.py", *(f"{folder}/new.py" for folder in bodies), "ref.py"]
    done = cli("compare", *files, "--format", "json", "--timeout", 3, *QUICK, cwd=tmp_path)
    rows = json.loads(done.stdout)
    statuses = ["ok", "ok", "mismatch", "crashed", "timeout", "error", "error"]
    assert ([row["status"] for row in rows], done.returncode) == (statuses, 1)
    assert rows[1]["speedup"] > 0 and "defines no ModelNew" in rows[-1]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("inputs", ["draw", "DATA"])
def test_functions_take_their_inputs_from_a_file(cli, tmp_path, inputs):
    code = "import torch\nold, new = torch.neg, lambda x: -x\ndraw = lambda: torch.randn(3)\n"
    (tmp_path / "a b.py").write_text(f"{code}DATA = [draw(), draw()]")
    arguments = "a b.py:old", "a b.py:new", "--inputs", f"a b.py:{inputs}"
    done = cli("compare", *arguments, *QUICK, cwd=tmp_path)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 3), done.stderr


def test_a_missing_file_is_bad_input(cli, tmp_path):
    (tmp_path / "reference.py").touch()
    done = cli("compare", "reference.py", "refrence.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Did you mean 'reference.py'" in done.stderr


@pytest.mark.slow
def test_each_folder_has_its_own_helper_and_a_bare_margin_is_in_percent(cli, tmp_path):
    for folder, seconds in (("old", 0.002), ("new", 0.02)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "helper.py").write_text(f"SECONDS = {seconds}")
        (tmp_path / folder / "k.py").write_text(
            "import helper, time\ndef f():\n    time.sleep(helper.SECONDS)\n    return 1"
        )
    options = "--margin", 0.5, "--out", "o"
    cli("compare", "old/k.py:f", "new/k.py:f", *options, *QUICK, cwd=tmp_path)
    run = benchlib.load(tmp_path / "o")
    assert (run.table().apart[1], run.manifest["settings"]["margin"]) == (
        "each variant has its own process",
        0.005,
    )
    assert run.table().mean_s[1] >= 0.02


@pytest.mark.slow
def test_a_candidate_gets_the_references_weights_where_they_correspond(cli, tmp_path):
    model = """
import torch
from torch import nn
class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        {}
    def forward(self, x):
        return {}
"""
    parameters = "self.w, self.b = (nn.Parameter(torch.randn(s)) for s in [(width, width), width])"
    folded = "self.layer = nn.Linear(width, width); self.layer.weight.data *= 2"
    candidates = {
        "same_names": ("torch.rand(3); self.layer = nn.Linear(width, width)", "self.layer(x)"),
        "same_order": (parameters, "x @ self.w.T + self.b"),
        "folded": (folded, "self.layer(x / 2)"),
        "joined": ("self.w = nn.Parameter(torch.randn(width, width + 1))", "x @ self.w[:, 1:]"),
    }
    reference = MODEL.format(draws=1, name="Model", body="self.layer(x)") + INPUTS
    (tmp_path / "ref.py").write_text(reference)
    for name, parts in candidates.items():
        (tmp_path / f"{name}.py").write_text(model.format(*parts))
    files = ["ref.py", *(f"{name}.py" for name in candidates)]
    rows = json.loads(cli("compare", *files, "--format", "json", *QUICK, cwd=tmp_path).stdout)
    assert [row["status"] for row in rows] == ["ok"] * 4 + ["mismatch"]
    assert "baseline's values of layer.weight" in rows[-1]["reason"]


def test_a_file_that_fails_to_import_gives_its_own_error_each_time(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (file := tmp_path / "both.py").write_text("def old(): pass\n1 / 0\ndef new(): pass")
    for name in ("old", "new", "old"):
        with pytest.raises(ZeroDivisionError):
            Source.parse(f"{file}:{name}").load()
