"""`backward=True`."""

import copy
import json
import sys

import pytest
import torch
from kernels_with_faults import draw, rms_norm, rms_norm_with
from torch import nn
from torch.utils.checkpoint import checkpoint

import benchlib
from benchlib import plots
from benchlib.notebook.magic import compare_cell

QUICK = {"rounds": 2, "seconds": 0.004, "threads": 1}
FAULTS = ["dropped term", "wrong scale", "no weight gradient", "ignored upstream"]


def compare(*arguments, **options):
    return benchlib.compare(*arguments, backward=True, **QUICK | options)


def matrix():
    return torch.randn(16, 8)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_fault_is_a_mismatch_that_names_its_gradient(dtype, place):
    candidates = {
        fault: rms_norm_with(fault) for fault in ["none", "overwritten upstream", *FAULTS]
    }
    run = compare(rms_norm, candidates, lambda: draw(4, 8192, dtype))
    rows = run.table()
    assert list(rows.status) == ["ok"] * 3 + ["mismatch"] * 4
    for reason, name in zip(rows.reason[3:], ["x", "x", "weight", "x"], strict=True):
        assert f"gradient of {name}" in reason and "rtol" not in reason
    assert "the outputs and 2 gradients agree" in str(run)


def test_each_pass_has_its_own_time_and_speed_up(machine):
    def costing(forward_s, backward_s):
        def function(x):
            machine.work(forward_s)
            y = x * 2
            y.register_hook(lambda _: machine.work(backward_s))
            return y

        return function

    result = compare(costing(4e-3, 6e-3), costing(1e-3, 12e-3), matrix, rounds=4, seconds=0.2)
    row = result.run.table().iloc[1]
    assert (row.forward_s, row.backward_s) == pytest.approx((1e-3, 12e-3), rel=0.01)
    assert (row.forward_speedup, row.backward_speedup) == pytest.approx((4, 0.5), rel=0.01)
    assert "outputs and 1 gradient agree" in repr(result)
    assert "Forward is 4.00x faster" in repr(result) and "backward is 2.0" in repr(result)
    assert "backward speed-up" in result._repr_html_().partition("<details>")[0]
    assert "random upstream gradient" in result.run.method()


def test_the_upstream_gradient_is_random_and_the_same_for_all_variants():
    seen = [], []

    def noting(into):
        def function(x):
            y = x + 1
            y.register_hook(lambda upstream: into.append(upstream.clone()))
            return y

        return function

    compare(*map(noting, seen), matrix, in_process=True)
    assert all(upstream.equal(seen[0][0]) for upstream in (*seen[0], *seen[1]))
    assert len(seen[0][0].unique()) == seen[0][0].numel()


@pytest.mark.parametrize("in_process", [False, True])
def test_the_users_tensors_stay_as_they_were_and_nothing_accumulates(no_fork, in_process):
    model, x, seen = nn.Linear(8, 8), matrix(), []
    model.weight.grad = old = torch.ones(8, 8)
    weight, memory = model.weight.detach().clone(), model.weight.data_ptr()

    def function(x):
        seen.append(model.weight.grad is None and x.grad is None)
        return model(x)

    result = compare(function, model, [x], in_process=in_process)
    assert "3 gradients agree" in repr(result) and all(seen)
    assert model.weight.grad is old and (old == 1).all() and model.bias.grad is None
    assert model.weight.equal(weight) and model.weight.data_ptr() == memory
    assert x.grad is None and not x.requires_grad


def test_a_failure_in_the_backward_pass_leaves_the_gradients_too():
    model = nn.Linear(8, 8)
    model.weight.grad = old = torch.ones(8, 8)

    def failing(x):
        y = model(x)
        y.register_hook(lambda _: 1 / 0)
        return y

    with pytest.raises(ZeroDivisionError):
        compare(failing, model, matrix, in_process=True)
    assert model.weight.grad is old


def test_a_graph_of_the_users_survives(no_fork):
    leaf = torch.randn(8, 8, requires_grad=True)
    weight, x = leaf.tanh(), torch.randn(4, 8, requires_grad=True).exp()
    result = compare(lambda x: x @ weight, lambda x: (weight.T @ x.T).T, [x])
    assert "2 gradients agree" in repr(result) and leaf.grad is None
    (weight.sum() + x.sum()).backward()


@pytest.mark.parametrize(
    "function",
    [torch.argmax, lambda x: x.detach(), torch.no_grad()(torch.sin), lambda x: x.sum().backward()],
)
def test_a_function_with_nothing_to_differentiate_is_an_error(function):
    with pytest.raises(RuntimeError, match="needs an output to differentiate"):
        compare(function, torch.sin, matrix)


def test_phases_are_refused(measure):
    run = measure(lambda: benchlib.Workload(phases={"one": int}), backward=True)
    assert "makes its own phases" in run.table().reason[0]


def network():
    layers = nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 8)
    return nn.Sequential(*layers)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rewrite",
    [
        copy.deepcopy,
        lambda model: nn.Sequential(nn.Identity(), *copy.deepcopy(model)),
        lambda model: torch.compile(model, backend="aot_eager"),
        lambda model: lambda x: torch.autocast("cpu", torch.bfloat16)(model)(x),
        lambda model: lambda x: checkpoint(model, x, use_reentrant=True),
        lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    ],
    ids=["copy", "other names", "compiled", "autocast", "reentrant", "recomputed"],
)
def test_a_network_agrees_with_its_honest_rewrites(rewrite, place):
    model = network()
    result = compare(model, rewrite(model), lambda: torch.randn(64, 8))
    assert "outputs and 7 gradients agree" in repr(result)


def test_a_frozen_parameter_is_a_mismatch_and_one_that_a_variant_lacks_is_not():
    model = nn.Linear(8, 8)
    frozen = copy.deepcopy(model)
    frozen.bias.requires_grad_(False)
    assert "Only the baseline computes the gradient of bias" in repr(compare(model, frozen, matrix))
    joined = nn.Parameter(torch.cat([model.weight, model.bias[:, None]], 1).detach())
    result = compare(model, lambda x: x @ joined[:, :8].T + joined[:, 8], matrix)
    assert "1 gradient agree" in repr(result) and "only one variant has that" in repr(result)


def test_arguments_may_be_nested_named_shared_or_changed_in_place(place):
    batches = [{"pair": (x, x), "index": torch.arange(4)} for x in (matrix(), matrix())]
    kept = copy.deepcopy(batches)
    result = compare(
        lambda pair, index: {"y": (pair[0] * pair[1])[index].relu(), "n": index},
        lambda pair, index: {"n": index, "y": pair[0].pow_(2)[index]},
        batches,
    )
    assert "outputs and 1 gradient agree" in repr(result)
    assert all(new["pair"][0].equal(old["pair"][0]) for new, old in zip(batches, kept, strict=True))


def test_the_callers_modes_do_not_get_in_the_way():
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        result = compare(torch.mm, torch.matmul, lambda: (matrix(), matrix().T))
    assert "2 gradients agree" in repr(result)


def test_a_check_of_the_users_judges_the_outputs_only():
    result = compare(rms_norm, rms_norm_with("wrong scale"), draw, check=torch.allclose)
    assert "The gradient of x differs" in repr(result)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells a process's peak memory.")
def test_memory_shows_what_the_forward_pass_saves(forks):
    run = compare(
        rms_norm,
        {"custom": rms_norm_with()},
        lambda rows: draw(rows, 1024),
        cases=benchlib.grid(rows=[512, 1024]),
        memory=True,
    )
    saved_mib = run.table().saved_bytes / 2**20
    assert list(saved_mib) == pytest.approx([2, 0, 4, 0], abs=0.5)
    assert "Peak memory" in plots.scaling(run, "rows", "peak_memory_bytes").get_suptitle()


@pytest.mark.slow
def test_an_explanation_covers_the_backward_pass():
    result = compare(torch.sin, lambda x: x.clone().sin(), matrix, explain=True)
    assert "aten::cos" in set(result.explanation().operator)


@pytest.mark.slow
def test_the_magic_differentiates_by_the_variables_that_it_names(place):
    x, weight = draw()
    x = x.requires_grad_().exp()
    namespace = {"x": x, "weight": weight, "old": rms_norm, "new": rms_norm_with()}
    settings = "backward=True rounds=2 seconds=0.004"
    right = compare_cell(settings, "old(x, weight)\nnew(x, weight)", namespace)
    assert "outputs and 2 gradients agree" in repr(right)
    namespace |= {"new": rms_norm_with("no weight gradient"), "batches": [x.detach()]}
    cell = "old(batch, weight)\nnew(batch, weight)"
    wrong = compare_cell(f"for batch in batches {settings}", cell, namespace)
    assert "gradient of weight" in repr(wrong)
    assert weight.grad is None and not weight.requires_grad


@pytest.mark.slow
def test_the_command(cli, tmp_path):
    model = """
import torch
class {}(torch.nn.Linear):
    def forward(self, x):
        return x @ {}.T + self.bias
get_inputs, get_init_inputs = lambda: [torch.randn(4, 8)], lambda: [8, 8]
"""
    (tmp_path / "old.py").write_text(model.format("Model", "self.weight"))
    (tmp_path / "right.py").write_text(model.format("ModelNew", "self.weight.clone()"))
    (tmp_path / "wrong.py").write_text(model.format("ModelNew", "self.weight.detach()"))
    options = "--backward", "--format", "json", "--rounds", 2, "--seconds", 0.004
    done = cli("compare", "old.py", "right.py", "wrong.py", *options, cwd=tmp_path)
    _, right, wrong = json.loads(done.stdout)
    assert (right["gradients"], done.returncode) == (3, 1) and right["backward_speedup"] > 0
    assert "gradient of weight" in wrong["reason"]
