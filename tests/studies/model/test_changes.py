"""Changes to a model: their recipes, their accuracy, and what gets recommended."""

import copy
import functools
import importlib.util
import math
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import benchlib
from benchlib import InputError, grid
from benchlib.checks.outputs import Agreement
from benchlib.checks.snapshots import snapshot
from benchlib.studies.model import ChangeSet, Search, Subject, accuracy, combining, tuning
from benchlib.studies.model.advice import Tuning
from benchlib.studies.model.catalogue import BUILT_IN
from benchlib.studies.model.plots import speed_against_error
from benchlib.studies.model.search import can_combine
from benchlib.studies.model.source import source_of

NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten())
        self.words, self.head = nn.Embedding(7, 18), nn.Linear(18, 32)

    def forward(self, image, text, scale=1):
        return {"scores": self.head(self.image(image) + self.words(text).mean(1)) * scale}

def examples(batch, length=3):
    return {"image": torch.randn(batch, 1, 5, 5), "text": torch.randint(7, (batch, length))}

HALF = 0.5

def doubled_and_halved(model, example_inputs):
    return lambda **given: {"scores": model(**given, scale=2)["scores"] * HALF}
"""
PASTED = """
import torch
from changed_net import Net, examples
model, example_inputs = Net(), examples(2)
later = examples(3, 4)
expected = model.eval()(**later)["scores"]
{code}
with torch.no_grad():
    actual = model(text=later["text"], image=later["image"])["scores"]
assert (actual - expected).norm() / expected.norm() < {error}
assert "benchlib" not in __import__("sys").modules
"""


@pytest.fixture
def net(tmp_path, monkeypatch):
    (tmp_path / "changed_net.py").write_text(NET)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Subject("changed_net.py:Net", "changed_net.py:examples")
    sys.modules.pop("changed_net", None)


@pytest.fixture
def rows(measure):
    def measured(search, *changes):
        cases = grid(changes=["unchanged", *changes])
        run = measure(search.workload, cases, compare="changes", apart=True)
        return run.table().set_index("changes")

    return measured


@pytest.mark.slow
def test_the_back_ends_agree_and_export_once(net, rows):
    for package in ("onnxruntime", "torchao"):
        pytest.importorskip(package)
    search = Search(net, ["fuse", "onnxruntime", "int8"], "inference", 2)
    names = ["fuse", "onnxruntime", "int8", "int8 + onnxruntime"]
    table = rows(search, *names).loc[names]
    assert table.status.tolist() == ["ok"] * 4, table.reason.tolist()
    assert table.lossless.tolist() == [True, True, False, False]
    assert (table.error[:2] < 1e-5).all() and table.error[2:].between(1e-4, 0.05).all()
    assert table.cosine.between(0.99, 1.0001).all()
    assert table.compile_s["int8 + onnxruntime"] > table.compile_s["onnxruntime"] > 0
    (exported,) = search._cache._root.rglob("model.onnx")
    written = exported.stat().st_mtime_ns
    assert rows(search, "onnxruntime").compile_s.iloc[1] == table.compile_s["onnxruntime"]
    assert exported.stat().st_mtime_ns == written


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "error"),
    [("int8 + onnxruntime + allocator", 0.05), ("doubled_and_halved + int8", 0.05), ("fuse", 1e-5)],
)
def test_a_recipe_runs_when_pasted_and_takes_other_shapes(net, changes, error):
    for package in ("onnxruntime", "torchao"):
        pytest.importorskip(package)
    search = Search(net, ["changed_net.py:doubled_and_halved"], "inference", 2)
    script = PASTED.format(code=search.code(changes), error=error)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_hugging_face_decoder_with_its_cache_is_loaded_once(rows, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("onnxruntime")
    log = tmp_path / "loads"

    def build():
        with log.open("a") as file:
            file.write("model\n")
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9)
        return transformers.GPT2LMHeadModel(config)

    def tokens(batch):
        ids = torch.arange(4 * batch).view(batch, 4)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def error(expected, actual):
        return (expected.logits.argmax(-1) != actual.logits.argmax(-1)).float().mean()

    subject = Subject(build, tokens)
    subject.load_once()
    subject.check(2)
    search = Search(subject, ["onnxruntime"], "inference", 2, error)
    row = rows(search, "onnxruntime").iloc[1]
    assert (row.status, row.error) == ("ok", 0), row.reason
    assert log.read_text() == "model\n"
    assert search.inputs_in_words() == "your inputs"


def test_a_model_that_is_loaded_once_can_be_resumed(measure, tmp_path):
    for resume in (False, True):
        subject = Subject(nn.PReLU, shape="2")
        subject.load_once()
        search = Search(subject, [], "inference", 1)
        run = measure(search.workload, grid(changes="unchanged"), out=tmp_path, resume=resume)
    assert run.table().rounds[0] == 2


def test_random_inputs_are_called_so(net):
    assert "at random" in Search(net, [], "inference", 1).inputs_in_words()
    assert Search(Subject(nn.ReLU, shape="2"), [], "inference", 1).inputs_in_words() == (
        "random inputs"
    )


def test_what_cannot_run_says_what_would_mend_it(net, monkeypatch):
    class Moody(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    with pytest.raises(benchlib.Unsupported, match="-p device cuda"):
        Search(net, [], "inference", 1).workload("cuda_graph")
    with pytest.raises(benchlib.Unsupported, match="-p modes inference"):
        Search(net, [], "training", 2).workload("fuse")
    if importlib.util.find_spec("onnxruntime"):
        with pytest.raises(
            benchlib.Unsupported, match=r"can't take this model \(.*data-dependent.*pip"
        ):
            Search(Subject(Moody(2, 2), shape="2"), [], "inference", 1).workload("onnxruntime")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(benchlib.Unsupported, match=r"pip install .*onnxscript"):
        Search(net, [], "inference", 1).workload("onnxruntime")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ("onxruntime", "Did you mean 'onnxruntime'"),
        ("nope.py:f", "no file"),
        (3, "a function"),
        (lambda model: model, "two arguments"),
    ],
)
def test_a_bad_change_is_refused_at_once(net, changes, words):
    with pytest.raises(InputError, match=words):
        Search(net, [changes], "inference", 1)


def test_all_means_what_fits_the_device_and_the_mode():
    def tried(mode, device):
        return Search(Subject(nn.ReLU, shape="2", device=device), ["All"], mode, 1).candidates(1)

    assert {"onnxruntime", "int8 + onnxruntime", "fuse"} <= set(tried("inference", "cpu"))
    assert {"cuda_graph", "tf32", "float16", "cudnn_benchmark"} <= set(tried("inference", "cuda"))
    assert not {"cuda_graph", "fused_optimizer"} & set(tried("inference", "cpu"))
    assert "fused_optimizer" in tried("training", "cpu") and "fuse" not in tried("training", "cpu")


def test_training_takes_the_optimizers_and_a_plain_function(net, rows):
    search = Search(net, ["changed_net.py:doubled_and_halved"], "training", 2)
    table = rows(search, "fused_optimizer", "foreach_optimizer", "doubled_and_halved")
    assert table.status.tolist() == ["ok"] * 4, table.reason.tolist()
    assert table.update_speedup_low[1:].notna().all()
    assert search.workload("fused_optimizer").phases["update"].__self__.defaults["fused"]


def scaled(factor):
    return lambda model, _: lambda x: model(x) * factor


def constant(model, example_inputs):
    output = model(*example_inputs).detach()
    return lambda x: output.clone()


def right_only_on_the_example(model, example_inputs):
    return lambda x: model(x) if torch.equal(x, example_inputs[0]) else -model(x)


def test_each_way_of_being_wrong_is_a_mismatch(rows):
    wrong = [scaled(1.1), scaled(math.nan), constant, right_only_on_the_example]
    wrong += [lambda model, _: lambda x: model(x)[:1]]
    subject = Subject(lambda: nn.Linear(8, 8), lambda n: torch.arange(8.0 * n).view(n, 8))
    search = Search(subject, [scaled(1), scaled(1.01), *wrong, lambda *_: None], "inference", 2)
    table = rows(search, *search.candidates(1))[1:]
    assert table.status.tolist() == ["ok", "ok", *["mismatch"] * 5, "error"]
    assert table.lossless[:2].tolist() == [True, False]
    assert table.error[:3].tolist() == pytest.approx([0, 0.01, 0.1], abs=1e-5)
    expected = [
        "budget is 0.05",
        "error is inf",
        "stays the same",
        "other inputs",
        "shape",
        "callable",
    ]
    assert all(words in reason for words, reason in zip(expected, table.reason[2:], strict=True))


def test_the_users_error_and_budget_decide(rows):
    def cosine_distance(expected, actual):
        return 1 - F.cosine_similarity(expected, actual).min()

    subject = Subject(lambda: nn.Linear(8, 8), shape="8")
    changes = [scaled(1.1), lambda model, _: lambda x: model(x) + 0.1]
    search = Search(subject, changes, "inference", 2, cosine_distance, 1e-5)
    assert rows(search, *search.candidates(1)).status.tolist() == ["ok", "ok", "mismatch"]


@pytest.mark.skipif(not benchlib.backends.has_bfloat16(), reason="needs bfloat16 kernels")
@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({}, "ok"),
        ({"bfloat16_tolerance": 1e-4}, "mismatch"),
        ({"error_budget": 1e-4}, "mismatch"),
        ({"error_budget": 1, "bfloat16_tolerance": 1e-4}, "mismatch"),
    ],
)
def test_bfloat16_keeps_its_tolerance(rows, options, status):
    search = Search(Subject(lambda: nn.Linear(8, 8), shape="8"), [], "inference", 2, **options)
    assert rows(search, "bfloat16").status.iloc[1] == status


class Slow(nn.Module):
    def forward(self, x, seconds=0.012):
        time.sleep(seconds)
        return x * 2


@pytest.mark.slow
def test_the_fastest_within_the_budget_is_recommended_with_the_lossless_one_beside_it(tmp_path):
    def exact(model, _):
        return functools.partial(model, seconds=0.005)

    def rough(model, _):
        return lambda x: model(x, 0.001) * 1.01

    def wrong(model, _):
        return lambda x: x * 3

    def memo(model, _):
        return functools.cache(model)

    search = Search(Subject(Slow, shape="4"), [exact, rough, wrong, memo], "inference", 1)
    settings = {"out": tmp_path, "progress": False}
    tuned = tuning.tune(search.workload, search.candidates(1), settings, 4, search)
    assert (tuned.winner["changes"], tuned.lossless["changes"]) == ("rough", "exact")
    text = " ".join(tuned.sentences("it"))
    assert "On random inputs, the relative error is 0.01, within the budget of 0.05" in text
    assert "wrong is a mismatch" in text and "memo is a mismatch" in text
    assert "def rough(" in tuned.recipe("inference", "cpu").text
    assert 'download="recipe.py"' in tuned.recipe("inference", "cpu").markup
    assert "def exact(" in tuned.recipe("inference", "cpu").markup
    assert tuned.ranking().set_index("changes").speedup[["wrong", "memo"]].isna().all()
    (panel,) = speed_against_error(tuned).axes
    points = {line.get_label(): line.get_xdata()[0] for line in panel.lines}
    assert points["wrong (over its budget)"] == pytest.approx(0.5)
    assert [line.get_xdata()[0] for line in panel.lines if line.get_linestyle() == "--"] == [0.05]


@given(st.dictionaries(st.sampled_from([*BUILT_IN, "mine", "int8 + compile"]), st.floats(0.5, 3)))
def test_changes_that_exclude_each_other_are_never_combined(speedups):
    table = pd.DataFrame({"changes": list(speedups), "speedup": list(speedups.values())})
    table = table.assign(verdict="inconclusive", is_module=False)
    for name in combining.contenders(table):
        parts = name.split(" + ")
        assert len(parts) == len(set(parts))
        for rivals in ("fuse onnxruntime compile mine", "int8 bfloat16 float16 tf32"):
            assert len(set(parts) & set(rivals.split())) <= 1
    assert not can_combine(["onnxruntime", "channels_last"])


def test_a_combination_may_start_from_the_second_best():
    table = pd.DataFrame(
        {"changes": ["onnxruntime", "compile", "channels_last"], "speedup": [2, 1.8, 1.5]}
    ).assign(verdict="faster", is_module=True)
    assert combining.contenders(table) == ["onnxruntime", "compile + channels_last"]


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        ([3.0, 4], [3, 4.5], 0.1),
        ([-math.inf, 2], [-math.inf, 1], 0.5),
        ([-math.inf, 2], [0.0, 2], math.inf),
        ([0.0], [0.0], 0),
        ([0.0], [1.0], math.inf),
        ([1, 2, 3, 4], [1, 2, 3, 400], 0.25),
    ],
)
def test_the_relative_error(expected, actual, error):
    found = accuracy.relative_error([torch.tensor(expected)], [torch.tensor(actual)])
    assert found == pytest.approx(error)


def test_source_follows_helpers_classes_closures_and_lambdas():
    offset, weights = 3, torch.ones(1)

    class Shift(nn.Module):
        def forward(self, x):
            return F.relu(x) + offset

    pair = (lambda x: Shift()(x), lambda x: Shift()(x) * 10)
    names = {}
    source = source_of({"f": pair[1], "g": functools.partial(scaled, 2)})
    exec(source, names)
    if sys.version_info >= (3, 11):
        assert names["f"](torch.tensor(-1)) == 30
    else:  # nothing tells two lambdas on one line apart, so it must not guess
        assert "# Define f here" in source and "f" not in names
    assert names["g"]()(abs, None)(-4) == 8
    assert "# Define weights here" in source_of({"f": lambda: weights})


BITS = 8


def test_source_tells_local_names_from_global_ones():
    def sqrt(x):
        from math import sqrt

        return sqrt(x)

    def with_default(x, BITS=BITS):
        return x + BITS

    def with_comprehension(x):
        return sum([BITS * 1 for BITS in range(x)]) + BITS

    for reserved in ([], ["BITS"]):
        names = {}
        wanted = {"sqrt_2": sqrt, "f": with_default, "g": with_comprehension}
        exec(source_of(wanted, reserved), names)
        assert (names["sqrt_2"](9), names["f"](1), names["g"](3)) == (3, 9, 11)


@pytest.mark.parametrize(
    ("change", "device", "words"),
    [("int8", "cuda", "int8 . compile"), ("allocator", "cpu", "undone")],
)
def test_a_change_that_would_mislead_or_harm_the_caller_is_unsupported(change, device, words):
    pytest.importorskip("torchao")
    changes = ChangeSet([change], {}, [change], device)
    with pytest.raises(benchlib.Unsupported, match=words):
        changes.apply(change, nn.Linear(2, 2), (torch.ones(2),))


def test_all_does_not_wait_for_emulated_int8_but_its_name_does(monkeypatch):
    pytest.importorskip("torchao")
    subject = Subject(lambda: nn.Linear(32, 32), shape="32")
    monkeypatch.setattr(torch, "_int_mm", lambda *_: time.sleep(0.2))
    with pytest.raises(benchlib.Unsupported, match="name int8 in changes"):
        Search(subject, ["all"], "inference", 1).workload("int8")
    assert Search(subject, ["all", "int8"], "inference", 1).workload("int8").phases


@pytest.mark.parametrize("name", ["mine", "compile"])
def test_a_notebooks_own_change_runs_as_it_is_written(name):
    code = 'model.options = {"level": 2}'
    changes = ChangeSet([name], {name: code})
    assert changes.recipe(name).text.endswith(code)
    assert changes.apply(name, nn.Linear(2, 2), ())["model"].options == {"level": 2}


def test_an_optimizer_must_hold_the_weights_of_the_changed_model():
    def copied(model, _):
        return copy.deepcopy(model)

    search = Search(Subject(lambda: nn.Linear(2, 2), shape="2"), [copied], "training", 2)
    assert search.workload("copied").phases
    with pytest.raises(benchlib.Unsupported, match="would not train them"):
        search.workload("copied + fused_optimizer")


@pytest.mark.parametrize(("others", "has_hint"), [([], True), (["compile", "onnxruntime"], False)])
def test_the_hint_for_int8_names_no_change_that_was_tried(others, has_hint):
    rows = pd.DataFrame({"changes": ["unchanged", "int8", *others]})
    rows = rows.assign(speedup=1.0, speedup_high=1.0)
    tuned = Tuning(None, None, None, None, None, None, [], None)
    assert ("Add compile" in tuned._without_winner(rows, "it")[-1]) == has_hint


@pytest.mark.parametrize("budget", [0.001, 2])
@pytest.mark.parametrize(("other_scale", "is_refused"), [(1.25, False), (3, True)])
def test_a_budget_in_the_users_units_sets_no_limit_on_other_inputs(budget, other_scale, is_refused):
    given, other = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0))
    old = snapshot({accuracy.GIVEN: [given], accuracy.OTHER: [other]})
    new = snapshot({accuracy.GIVEN: [given * 1.15], accuracy.OTHER: [other * other_scale]})
    judge = accuracy.Judge(lambda expected, actual: 0.0, budget, 4, True, False)
    assert bool(judge(old, new, Agreement(), True).problem) == is_refused
