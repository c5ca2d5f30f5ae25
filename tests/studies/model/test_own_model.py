import contextlib
import json
import sys
import time

import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from torch import nn

import benchlib
from benchlib import InputError, backends, notebook
from benchlib.cli.sweep.config import load_config
from benchlib.cli.sweep.orchestration import list_cases
from benchlib.notebook.values import convert
from benchlib.profiling.places import PlaceTracer
from benchlib.studies import model as own_model
from benchlib.studies.model import Subject, costs, tuning
from benchlib.studies.model.cache import Cache
from benchlib.studies.model.changes import Recipe, candidates
from benchlib.studies.model.combining import winners

NET = """
import torch
from torch import nn
from my_neighbour import WIDTH

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.words = nn.Conv2d(1, WIDTH, 3), nn.Embedding(7, WIDTH)

    def forward(self, image, text):
        both = self.conv(image).mean((2, 3)) + self.words(text).mean(1)
        return both, {"best": both.argmax(1)}, object()

def examples(batch):
    return {"image": torch.randn(batch, 1, 5, 5), "text": torch.randint(7, (batch, 3))}

def line():
    return nn.Linear(WIDTH, 2)

def broken():
    return 1 / 0
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_net.py").write_text(NET)
    (tmp_path / "my_neighbour.py").write_text("WIDTH = 4")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("my_net", "my_neighbour"):
        sys.modules.pop(name, None)


@pytest.mark.slow
def test_the_notebook_on_dict_inputs_and_tuple_outputs(cli, root, folder):
    given = {"model": "my_net.py:Net", "inputs": "my_net.py:examples", "batch": "1,2", "threads": 1}
    given |= {"modes": "training,inference", "changes": "channels_last,allocator", "rounds": 2}
    given |= {"trial_rounds": 2, "seconds": 0.02, "latency_budget": "10s"}
    words = [word for pair in given.items() for word in ("-p", *pair)]
    done = cli("run", root / "params/model/quick.yaml", "--out", "o", *words, cwd=folder)
    assert done.returncode == 0, done.stderr
    out = folder / "o/model/quick"
    table = benchlib.load(out).table()
    assert table.flops.tolist() == [1296, 2592, 648, 1296]
    assert benchlib.load(out / "trials").table().status.tolist() == ["ok"] * 3
    events = json.loads((out / "profile/trace.json").read_text())["traceEvents"]
    assert "module: conv" in {event.get("name") for event in events}
    page = BeautifulSoup((out / "report.html").read_bytes(), "html.parser").get_text()
    assert "has 68 parameters" in page
    assert "Within a p95 latency of 10 s" in page


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("my_nett.py:line", {}, r"no file .*Did you mean 'my_net\.py'"),
        ("my_net.py:lime", {}, "Did you mean 'line'"),
        ("my_net.py", {}, r"file\.py:function"),
        ("no_such_package:build", {}, "No module named 'no_such_package'"),
        ("resnet19", {}, "Did you mean 'resnet18'"),
        ("my_net.py:broken", {}, r"ZeroDivisionError.*my_net\.py, line 22"),
        ("my_net.py:examples", {}, "can't be built.*'batch'"),
        ("my_net.py:line", {"shape": "5"}, r"input \(\[1, 5\] float32\) does not fit"),
        ("my_net.py:line", {"shape": None}, "Give input_shape"),
        ("my_net.py:line", {"shape": "99999x99999"}, "limit"),
        ("builtins:dict", {}, "gave a dict"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(folder, model, options, words):
    with pytest.raises(InputError, match=words) as caught:
        Subject(model, **{"shape": "4"} | options).check(1)
    assert "\n" not in str(caught.value)


def test_a_checkpoint_loads_as_training_scripts_save_it_and_runs_no_code(folder):
    def subject():
        return Subject("my_net.py:line", shape="4", checkpoint=folder / "w.pt")

    trained = nn.Linear(4, 2)
    torch.save({"epoch": 3, "state_dict": nn.DataParallel(trained).state_dict()}, "w.pt")
    assert torch.equal(subject().build().weight, trained.weight.cpu())
    torch.save(trained, "w.pt")
    with pytest.raises(InputError, match="not a checkpoint of plain weights"):
        subject().check(1)
    torch.save(nn.Linear(3, 2).state_dict(), "w.pt")
    with pytest.raises(InputError, match=r"does not fit the model.*size mismatch"):
        subject().check(1)


def test_a_model_that_looks_at_its_data_still_gets_a_flop_count():
    class Moody(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.abs().sum() > 0 else x

    assert benchlib.flops.count(Moody(4, 3), torch.ones(2, 4)).flops == 2 * 2 * 4 * 3


def test_bfloat16_autocast_is_tried_and_not_assumed(monkeypatch):
    backends.require_bfloat16_autocast("cpu")
    # This is what torch does, with a warning, on a Mac whose system is too old.
    monkeypatch.setattr(torch, "autocast", lambda *_: contextlib.nullcontext())
    with pytest.raises(benchlib.Unsupported, match="Autocast to bfloat16"):
        Recipe("bfloat16", "inference", "meta").apply(nn.Linear(2, 2), (), Cache())


def test_the_recipe_is_what_gets_applied():
    changes = "bfloat16 + channels_last"
    names = {"model": nn.Conv2d(3, 4, 3)}
    exec(Recipe(changes, "inference", "cpu").code(), names)
    assert names["model"].weight.is_contiguous(memory_format=torch.channels_last)
    assert names["model"](torch.ones(1, 3, 4, 4)).dtype == torch.bfloat16
    with pytest.raises(benchlib.Unsupported, match="no 2-D convolution"):
        Recipe(changes, "inference", "cpu").apply(nn.Linear(2, 2), (), Cache())
    assert candidates(["threads", "compile"], 8, "cpu") == [*("threads=4", "threads=1", "compile")]
    assert candidates(["threads", "allocator"], 8, "cuda") == []


def test_winners_are_combined_with_one_thread_count():
    table = pd.DataFrame(
        [
            ("unchanged", 1.0, None),
            ("threads=4", 1.2, "faster"),
            ("threads=1", 1.3, "faster"),
            ("allocator", 1.02, "inconclusive"),
            ("compile", 1.1, "inconclusive"),
            ("bfloat16", None, "mismatch"),
        ],
        columns=["changes", "speedup", "verdict"],
    )
    assert winners(table) == ["threads=1", "compile"]


@pytest.mark.slow
@pytest.mark.parametrize("helps", [True, False])
def test_only_fresh_rounds_can_confirm_a_winner(tmp_path, helps):
    def setup(changes):
        is_fresh = (tmp_path / "confirmation").exists()
        seconds = 0.002 if changes != "unchanged" and (helps or not is_fresh) else 0.04
        return lambda: time.sleep(seconds * (1 if helps or changes == "unchanged" else 3)) or 1

    search = own_model.Search(own_model.Subject(nn.Identity(), None, "2"), [], "inference", 1)
    tuned = tuning.tune(setup, ["allocator"], {"out": tmp_path, "progress": False}, 2, search)
    assert (tuned.recipe("inference", "cpu") is not None) == helps
    assert tuned.sentences("it")[0].startswith("For it, allocator" if helps else "None of these")
    assert tuned.tried["rounds"] == 4


def test_tails_are_of_single_calls_and_need_enough_of_them(measure):
    def setup(singly):
        return benchlib.Workload(int, singly=singly)

    run = measure(setup, benchlib.grid(singly=[True, False]), rounds=60, seconds=0.001)
    table = costs.with_tails(run)
    assert table.p95_s.notna().tolist() == [True, False]
    assert table.p99_s.isna()[0] == (len(run.samples().query("singly")) < 299)


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [("50 MS", notebook.Duration, 0.05), ("1.5GiB", notebook.Size, 3 << 29)],
)
def test_a_budget_needs_its_unit_and_keeps_it(text, kind, value):
    found = convert("p", text, kind)
    assert found == convert("p", found, kind) == convert("p", str(found), kind) == value
    with pytest.raises(InputError, match="with its unit"):
        convert("p", 50, kind)


def test_two_configs_may_each_have_a_file_of_one_name(root, folder):
    for name, width in (("a", 3), ("b", 5)):
        (folder / name).mkdir()
        (folder / name / "net.py").write_text(
            "import torch\nclass Net(torch.nn.Linear):\n"
            f"    def __init__(self): super(Net, self).__init__({width}, 1)\n"
            f"def make(batch): return torch.ones(batch, {width})"
        )
        (folder / name / "c.yaml").write_text("model: net:Net\ninputs: net.py:make\nbatch: 1")
    paths = [folder / "a/c.yaml", folder / "b/c.yaml"]
    configs = [
        load_config(path, root / "notebooks/model.ipynb", [("threads", "1")]) for path in paths
    ]
    assert [len(cases) for _, cases in list_cases(configs, False)] == [2, 2]


def test_a_checkpoint_keeps_a_prefix_that_is_the_models_own(folder):
    def build():
        return nn.ModuleDict({"model": nn.Linear(1, 1)})

    trained = build()
    torch.save(nn.DataParallel(trained).state_dict(), "w.pt")
    loaded = Subject(build, shape="1", checkpoint=folder / "w.pt").build()
    assert torch.equal(loaded.model.weight, trained.model.weight.cpu())


def test_profiling_leaves_a_fused_layer_fused():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    with torch.no_grad(), PlaceTracer().tracing(), torch.profiler.profile() as found:
        layer(torch.ones(1, 2, 8))
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in found.events()}


def test_a_module_that_calls_its_parents_forward_is_counted_once():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, tracer = nn.Sequential(Doubled(2, 2)), PlaceTracer()
    with tracer.tracing():
        model(torch.ones(2))
    assert tracer.module_calls["0"] == 1


def test_modules_that_are_made_during_a_call_keep_their_own_names():
    class Inline(nn.Module):
        def forward(self, x):
            x = nn.Tanh()(x)
            x = nn.Sigmoid()(x)
            x = nn.ReLU()(x)
            return nn.Softmax(0)(x)

    model, tracer = Inline(), PlaceTracer()
    for _ in range(3):
        with tracer.tracing():
            model(torch.ones(2))
    assert [tracer.module_calls[name] for name in ("Tanh", "Sigmoid", "ReLU", "Softmax")] == [3] * 4


def test_a_file_may_have_the_name_of_its_package(folder):
    (folder / "twin").mkdir()
    (folder / "twin/__init__.py").touch()
    (folder / "twin/twin.py").write_text("from torch.nn import ReLU")
    sys.path.insert(0, str(folder))
    try:
        Subject("twin/twin.py:ReLU", shape="2").check(1)
    finally:
        for name in ("twin", "twin.twin"):
            sys.modules.pop(name, None)


def test_a_file_of_weights_is_not_taken_for_a_name_on_the_hub(folder, monkeypatch):
    monkeypatch.setattr("benchlib.models.names._on_the_hub", pytest.fail)
    (folder / "trained.pt").touch()
    with pytest.raises(InputError, match=r"trained\.pt is a file.*file\.py:function"):
        Subject("trained.pt", shape="2")
