"""A printed recipe is right, or it raises."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import benchlib
from benchlib import grid
from benchlib.studies.model import Search, Subject, accuracy, back_ends
from benchlib.studies.model.checkpoints import load_checkpoint
from benchlib.studies.model.source import source_of

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Linear):
    def __init__(self, body=lambda net, x: x):
        super().__init__(4, 4)
        self.body = body

    def forward(self, x, temperature=1.0, mask=None):
        y = super().forward(self.body(self, x)) / temperature
        return y if mask is None else y * mask


def pasted(changes, model, example):
    search = Search(Subject(model, shape="4"), [], "inference", len(example))
    names = {"model": model, "example_inputs": (example,)}
    exec(search.code(changes), names)
    return names["model"]


@pytest.mark.parametrize("changes", ["fuse", "onnxruntime"])
def test_what_was_frozen_raises_and_the_rest_is_right(changes, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    model = Net(lambda net, x: x * 2 if x.shape[0] > 4 else x).eval()
    fast, x = pasted(changes, model, torch.randn(2, 4)), torch.randn(3, 4)
    monkeypatch.chdir(tmp_path.parent)
    assert torch.allclose(fast(x=x, temperature=1.0), model(x), atol=1e-5)
    for keywords in ({"temperature": 2.0}, {"mask": torch.ones(4)}):
        with pytest.raises(ValueError, match="frozen the argument"):
            fast(x, **keywords)
    with pytest.raises(ValueError, match="wrong for"):
        fast(torch.randn(8, 4))


@pytest.mark.parametrize(
    ("body", "is_refused"),
    [
        (lambda net, x: x / 9 if x.max() > 10 else x, True),
        (lambda net, x: x / (x + 1).abs().max().item(), True),
        (lambda net, x: torch.from_numpy(x.numpy()), True),
        (lambda net, x: x * len(x[x > 0]), True),
        (lambda net, x: x.view(len(x), -1) if x.shape[1] == 4 else x, False),
        (lambda net, x: x * net.bias.max().item(), False),
    ],
)
def test_a_branch_on_values_rules_tracing_out(body, is_refused):
    search = Search(Subject(Net(body), shape="4"), [], "inference", 2)
    refusal = pytest.raises(benchlib.Unsupported, match=r"reads its inputs' values \(test_recipes")
    with refusal if is_refused else contextlib.nullcontext():
        assert search.workload("fuse").phases


def test_tracing_that_torch_has_removed_costs_one_row(monkeypatch):
    monkeypatch.delattr(torch.jit, "trace")
    monkeypatch.delattr(torch.jit, "onednn_fusion_enabled")
    search = Search(Subject(Net, shape="4"), [], "inference", 2)
    cases = grid(changes=["unchanged", "fuse"])
    run = benchlib.measure(search.workload, cases, compare="changes", rounds=1, seconds=0.002)
    assert run.table().status.tolist() == ["ok", "unsupported"]


def test_two_files_may_use_one_name(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in (("first_file", 1), ("second_file", 100)):
        code = f"THRESHOLD = model = {value}\ndef helper():\n    return THRESHOLD + model\n"
        (tmp_path / f"{name}.py").write_text(f"{code}def change():\n    return helper()\n")
    functions = {name: __import__(f"{name}_file").change for name in ("first", "second")}
    names = {}
    exec(source_of(functions, ["model"]), names)
    assert (names["first"](), names["second"]()) == (2, 200) and "model" not in names


def ignores_keywords(model, example_inputs):
    return lambda x, **keywords: model(x)


@pytest.mark.slow
def test_the_printed_text_is_tried_in_a_new_python_with_other_keywords():
    search = Search(Subject(Net, shape="4"), [ignores_keywords], "inference", 2)
    assert "on temperature=3.0" in search.problem_when_pasted("ignores_keywords", True, 120)


class Masked(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(8, 8) for _ in range(5)))

    def forward(self, x):
        return super().forward(x).index_fill(1, torch.tensor(0), -1e9)


def test_a_masked_logit_hides_no_lost_layers_and_the_top_prediction_is_reported(measure):
    def shallow(model, _):
        del model[1:]
        return model

    subject = Subject(Masked, shape="8")
    subject.check(4)
    search = Search(subject, [shallow, lambda model, _: model], "inference", 4)
    cases = grid(changes=["unchanged", *search.candidates(1)])
    table = measure(search.workload, cases, compare="changes").table()
    assert table.status.tolist() == ["ok", "mismatch", "ok"]
    assert table.error[1] > 0.5 and table.top_agreement[2] == 1


@pytest.mark.parametrize("fixed", [-1e9, 50.0])
def test_a_value_that_no_input_changes_adds_nothing_to_the_size(fixed):
    expected, other = torch.tensor([[3.0, 4, fixed, 0], [1, 2, fixed, 1]])
    actual = expected + torch.tensor([0, 0.5, 0, 0])
    assert accuracy.relative_error([expected], [actual], [other]) == pytest.approx(0.1)


def test_bound_buffers_give_what_a_plain_run_gives(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x, file = nn.Linear(4, 2), torch.randn(4, 3).T, str(tmp_path / "model.onnx")
    back_ends.export_to_onnx(model, (x,), file)
    session = onnxruntime.InferenceSession(file)
    (actual,) = back_ends.run_in_place(session, {"input_0": x}, torch.device("cpu"), {})
    assert torch.allclose(actual, model(x), atol=1e-6)
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        with pytest.raises(RuntimeError, match="would run on the CPU"):
            back_ends.gpu_session(file, None, 0)


@pytest.mark.parametrize("key", ["model_state", "params", "weights", "module", "anything"])
def test_weights_are_found_under_any_key(tmp_path, key):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.save({key: saved.state_dict(), "epoch": 3, "optimizer": {"lr": 1}}, tmp_path / "file")
    load_checkpoint(model, tmp_path / "file")
    assert torch.equal(model.weight, saved.weight)


def test_a_killed_process_leaves_no_weights():
    code = (
        "from benchlib.studies.model.cache import Cache; c = Cache(); print(c.folder(1)); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", code], **pipes) as process:
        folder = Path(process.stdout.readline().strip())
        assert folder.is_dir()
        os.kill(process.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while folder.parent.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not folder.parent.exists()


@pytest.mark.parametrize(
    ("expected", "actual", "is_close"),
    [
        ([1.0, 2.0], [1.0, float("nan")], False),
        ([0.0, 0.0], [0.0, 1.0], False),
        ([0.0, 0.0], [0.0, 0.0], True),
        ([1.0, float("inf")], [1.0001, float("inf")], True),
    ],
)
def test_a_recipe_that_returns_nan_fails_its_own_check(expected, actual, is_close):
    assert (back_ends.difference(torch.tensor(expected), [torch.tensor(actual)]) < 1e-3) == is_close
