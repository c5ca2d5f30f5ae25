"""In the caller, no object is harmed, and no variant changes the work of another."""

import copy
import os
import random
import signal
import sys
import time
import types

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import benchlib
from benchlib.notebook.magic import compare_cell
from benchlib.values import reach as reaching
from benchlib.values import saved_state

pytestmark = pytest.mark.usefixtures("no_fork")

QUICK = {"rounds": 2, "seconds": 0.004, "threads": 1}
LINE = "rounds=2 seconds=0.004 threads=1"


def test_a_data_frame_stays_sound():
    df = pd.DataFrame({"a": np.arange(100.0)})
    cell = 'df["b"] = df.a.apply(f)\ndf["b"] = df.a * 2'
    assert compare_cell(LINE, cell, {"df": df, "f": lambda value: value * 2}).speedup
    assert df.sum().to_dict() == {"a": 4950, "b": 9900} and len(repr(df)) > 100


def has_our_hook(tensor):
    """benchlib adds hooks of its own while it checks a call's gradients."""
    return abs in (tensor._backward_hooks or {}).values()


def describe(model):
    """All that a change below alters."""
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    return [
        [(type(part), part.training, len(part._forward_hooks)) for part in model.modules()],
        {
            name: (id(t), t.dtype, t.stride(), t.requires_grad, t.grad is None, t.tolist())
            for name, t in tensors.items()
        },
        [has_our_hook(tensor) for tensor in tensors.values()],
        vars(model.config).copy(),
    ]


class LayerConfig:
    kernel = "usual"


CHANGES = {
    "layout": lambda model: model.to(memory_format=torch.channels_last),
    "dtype": lambda model: model.to(torch.bfloat16),
    "frozen": lambda model: model.requires_grad_(False),
    "mode": lambda model: model.train(),
    "values": lambda model: model[0].weight.data.mul_(2),
    "values through NumPy": lambda model: model[0].bias.detach().numpy().fill(3),
    "a gradient": lambda model: model[0].bias.sum().backward(),
    "a parameter": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(2))),
    "a layer": lambda model: model.add_module("1", nn.Identity()),
    "a tensor's hook": lambda model: (
        has_our_hook(model[0].bias) or model[0].bias.register_hook(abs)
    ),
    "a hook": lambda model: model._forward_hooks or model.register_forward_hook(print),
    "pruning": lambda model: prune.is_pruned(model) or prune.identity(model[0], "weight"),
    "a parametrization": lambda model: (
        type(model[0]) is nn.Conv2d and parametrizations.weight_norm(model[0])
    ),
    "its config": lambda model: setattr(model.config, "kernel", "fused"),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_baseline", [False, True])
def test_a_change_to_a_model_reaches_no_other_variant_and_is_undone(change, is_baseline):
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2)).eval()
    model.config = LayerConfig()
    before = describe(model)

    def reads():
        return 1 / (describe(model) == before)

    def writes():
        CHANGES[change](model)
        return 1 / (describe(model) != before)

    pair = (writes, reads) if is_baseline else (reads, writes)
    # The usual check calls a gradient that only one side computes a mismatch.
    check = (lambda expected, actual: expected == actual) if change == "a gradient" else True
    assert benchlib.compare(*pair, check=check, **QUICK).speedup
    assert describe(model) == before
    assert all(len(each._backward_hooks or ()) == 0 for each in model.parameters())


def test_a_candidate_that_converts_the_shared_model_gets_the_true_figure(machine):
    model = nn.Conv2d(2, 2, 2)

    def call():
        machine.work(2.11e-3 if model.weight.is_contiguous() else 1e-3)

    def converted():
        model.to(memory_format=torch.channels_last)
        call()

    assert benchlib.compare(call, converted).speedup == pytest.approx(2.11, rel=0.01)


def test_two_variants_that_change_one_array_each_go_on_from_their_own_values():
    x, counts = np.zeros(1), {}

    def step(sign):
        counts[sign] = 1 if x[0] == 0 else counts[sign] + 1
        x[0] += sign
        return 1 / (x[0] == sign * counts[sign])

    assert benchlib.compare(lambda: step(1), lambda: step(-1), **QUICK | {"seconds": 0.05}).speedup
    assert x[0] == 0


def quantized():
    with torch.inference_mode():
        return torch.quantize_per_tensor(torch.tensor([-1.0, 1]), 0.1, 0, torch.qint8)


UNUSUAL_TENSORS = {
    "COO": (lambda: torch.eye(3).to_sparse(), lambda tensor: tensor.mul_(2)),
    "COO, emptied": (lambda: torch.eye(3).to_sparse(), torch.Tensor.zero_),
    "CSR, emptied": (lambda: torch.eye(3).to_sparse_csr(), torch.Tensor.zero_),
    "quantized": (quantized, torch.inference_mode()(torch.Tensor.relu_)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", UNUSUAL_TENSORS)
def test_an_unusual_tensor_is_put_back(kind):
    make, change = UNUSUAL_TENSORS[kind]
    tensor = make()
    assert benchlib.compare(lambda: change(tensor), lambda: change(tensor), **QUICK).speedup
    dense = torch.dequantize if tensor.is_quantized else torch.Tensor.to_dense
    assert torch.equal(dense(tensor), dense(make()))


def without_last_node(model):
    *_, last, output = model.graph.nodes
    if last.target == "1":
        output.args = last.args
        model.graph.erase_node(last)
        model.recompile()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("convert", "change"),
    [(torch.jit.script, lambda model: model.train()), (torch.fx.symbolic_trace, without_last_node)],
)
def test_a_scripted_or_traced_model_is_put_back_whole(convert, change):
    model, x = (
        convert(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, eps=1.0)).eval()),
        torch.eye(4),
    )
    expected = model(x).detach()

    def changed():
        change(model)
        return 1 / (not torch.equal(model(x), expected))

    assert benchlib.compare(lambda: 1 / torch.equal(model(x), expected), changed, **QUICK).speedup
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize(
    "view", [lambda a: a[:50], torch.from_numpy, lambda a: torch.from_numpy(a[:50]).numpy()]
)
def test_views_of_one_memory_get_one_version(measure, view):
    head = view(whole := np.ones(100))

    def setup(scale):
        np.multiply(whole, scale, out=whole)
        return lambda: 1 / (float(head[0]) == whole[0] == whole[-1] == scale)

    table = measure(setup, benchlib.grid(scale=[1, 2, 3]), compare="scale").table()
    assert set(table.status) == {"ok"} and whole.sum() == 100


def test_an_expanded_input_may_be_given_a_gradient():
    def step(x):
        return x.requires_grad_().sum()

    assert benchlib.compare(step, step, [torch.ones(4).expand(3, 4)], **QUICK).speedup


DRAWS = {
    "torch": (torch.Generator, lambda generator: torch.rand(4, generator=generator)),
    "NumPy": (np.random.default_rng, lambda generator: generator.random(4)),
    "old NumPy": (np.random.RandomState, lambda generator: generator.rand(4)),
    "Python": (random.Random, lambda generator: generator.random()),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DRAWS)
def test_both_sides_may_draw_from_the_users_generator(kind):
    make, draw = DRAWS[kind]
    twin = copy.deepcopy(generator := make())
    assert benchlib.compare(lambda: draw(generator), lambda: draw(generator), **QUICK).speedup
    assert np.array_equal(draw(generator), draw(twin))
    wrong = benchlib.compare(lambda: draw(generator), lambda: 2 * draw(generator), **QUICK)
    assert wrong.verdict == "mismatch"


def test_state_that_can_not_be_put_back_gives_no_verdict_and_no_mismatch():
    state = types.SimpleNamespace(steps=0)

    def step():
        state.steps += 1
        return state.steps

    result = benchlib.compare(step, step, **QUICK)
    assert (result.verdict, result.speedup) == ("inconclusive", None) and state.steps > 1
    assert "did not start from the same state" in repr(result)


def test_a_wrong_candidate_is_a_mismatch_although_the_calls_keep_a_log():
    log = []
    result = benchlib.compare(lambda: log.append(1) or 1, lambda: log.append(2) or 2, **QUICK)
    assert result.verdict == "mismatch"


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill would end the process")
def test_an_interrupt_waits_until_everything_is_restored(monkeypatch, interruptible):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    model.config = LayerConfig()
    before, overwrite = describe(model), saved_state.overwrite

    def interrupted(*arrays):
        os.kill(os.getpid(), signal.SIGINT)
        overwrite(*arrays)

    def change():
        monkeypatch.setattr(saved_state, "overwrite", interrupted)
        return [weight.data.add_(1) for weight in model.requires_grad_(False).parameters()] and 1

    with pytest.raises(KeyboardInterrupt):
        benchlib.compare(lambda: 1, change, **QUICK)
    assert describe(model) == before


def test_a_tensor_stays_resizable_and_its_graph_usable():
    weight, out = torch.ones(1 << 21, requires_grad=True), torch.zeros(1 << 21, dtype=torch.double)
    loss = weight.square().sum()
    assert benchlib.compare(lambda: weight[0] + out[0], lambda: weight[0], **QUICK).speedup
    loss.backward()
    assert len(out.resize_(1 << 22)) == 1 << 22


def test_the_check_does_not_write_to_the_users_tensors_that_inputs_returns():
    data = torch.randn(64, 8)
    version, rows = data._version, list(data)
    for inputs in (lambda: random.choice(rows), lambda: data[random.randrange(64)]):
        assert benchlib.compare(torch.neg, torch.neg, inputs, **QUICK).speedup
    assert data._version == version


@pytest.mark.parametrize("item", [lambda n: [n, [n]], lambda n: types.SimpleNamespace(name=str(n))])
def test_the_bulk_of_plain_data_is_not_searched(item):
    tensor = torch.ones(1)
    table = {n: item(n) for n in range(100_000)} | {"weight": tensor}
    reached = [found.value for found in reaching.reach(table)]
    assert len(reached) < 1000 and any(value is tensor for value in reached)


def test_tensors_that_do_not_fit_the_free_memory_are_not_copied(monkeypatch):
    monkeypatch.setattr("benchlib.timing.shared_objects.usable_memory", lambda: 1 << 20)
    large, small, sizes = torch.zeros(1 << 20), torch.zeros(1), []
    save = saved_state.SavedValues.save
    monkeypatch.setattr(
        saved_state.SavedValues, "save", lambda self: sizes.append(self.size_bytes) or save(self)
    )
    assert benchlib.compare(lambda: large[0] + 1, lambda: small.fill_(1)[0], **QUICK).speedup
    assert max(sizes) == 4 and small == 0
    with pytest.raises(RuntimeError, match="too large to copy"):
        benchlib.compare(lambda: large.add_(1)[0], int, **QUICK)
    assert large[0] == 1


def test_a_model_that_the_calls_do_not_change_is_copied_once(monkeypatch):
    model, sizes = nn.Linear(256, 256, bias=False), []
    model.view = model.weight.detach()[1:]
    save = saved_state.SavedValues.save
    monkeypatch.setattr(
        saved_state.SavedValues, "save", lambda self: sizes.append(self.size_bytes) or save(self)
    )
    assert benchlib.compare(model, model, lambda: torch.randn(256), **QUICK).speedup
    assert sizes == [4 * 256 * 256]


@pytest.mark.slow
def test_a_variable_of_a_module_has_the_callers_value(measure, tmp_path, monkeypatch):
    (tmp_path / "my_sizes.py").write_text("SIZE = 10")
    monkeypatch.syspath_prepend(tmp_path)
    import my_sizes

    monkeypatch.setattr(my_sizes, "SIZE", 1_000_000)

    def setup():
        return benchlib.Workload(time.time, items=my_sizes.SIZE)

    for apart in (False, True):
        assert measure(setup, apart=apart).table()["items"][0] == 1_000_000


def test_spinning_threads_are_looked_for_right_after_a_call(monkeypatch):
    events = []
    has_state = "benchlib.values.belongings.Belongings.shows_changes"
    monkeypatch.setattr(has_state, lambda self: events.append("a slow search"))
    monkeypatch.setattr(
        "benchlib.machine.background.spinning_s", lambda: events.append("look") or 0
    )
    monkeypatch.setattr("benchlib.machine.waits._SchedulerMeter.active_threads", lambda self: 2)
    benchlib.compare(*[lambda: events.append("call")] * 2, **QUICK)
    assert [events[i - 1] for i, event in enumerate(events) if event == "look"] == ["call"] * 2
