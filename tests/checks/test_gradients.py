"""Gradients are checked when the user's own code runs the backward pass."""

import copy

import pytest
import torch
from kernels_with_faults import draw, rms_norm, rms_norm_with
from torch import nn

import benchlib
from benchlib import Workload

pytestmark = pytest.mark.both_places
QUICK = {"rounds": 2, "seconds": 0.004, "threads": 1}


def compare(*arguments, **options):
    return benchlib.compare(*arguments, **QUICK | options)


def draw_leaves():
    return tuple(tensor.requires_grad_() for tensor in draw())


def returning_nothing(function):
    return lambda x, weight: function(x, weight).sum().backward()


def returning_the_loss(function):
    def step(x, weight):
        loss = function(x, weight).sum()
        loss.backward()
        return loss

    return step


def clearing_at_the_end(function):
    def step(x, weight):
        function(x, weight).sum().backward()
        x.grad = weight.grad = None

    return step


@pytest.mark.slow
@pytest.mark.parametrize("step", [returning_nothing, returning_the_loss, clearing_at_the_end])
def test_the_gradients_of_arguments_are_checked(step):
    right = compare(step(rms_norm), step(rms_norm_with()), draw_leaves)
    assert "outputs and 2 gradients agree" in repr(right)
    wrong = compare(step(rms_norm), step(rms_norm_with("dropped term")), draw_leaves)
    assert repr(wrong).startswith("mismatch: The gradient of x differs")


def test_phases_without_an_output_have_their_gradients_checked(measure):
    def setup(fault):
        x, weight = draw_leaves()
        function = rms_norm_with(fault)
        forward = lambda: function(x, weight).sum()  # noqa: E731
        return Workload(phases={"forward": forward, "backward": lambda loss: loss.backward()})

    faults = ["", "none", "wrong scale", "no weight gradient"]
    rows = measure(setup, benchlib.grid(fault=faults), compare="fault").table()
    assert list(rows.status) == ["ok", "ok", "mismatch", "mismatch"]
    assert rows.gradients[1] == 2
    assert "gradient of x" in rows.reason[2] and "times 1.5" in rows.reason[2]
    assert rows.reason[3].startswith("Only the baseline computes the gradient of weight")


@pytest.mark.parametrize("is_baselines", [True, False])
def test_a_backward_pass_on_one_side_only_is_a_mismatch(is_baselines):
    steps = [returning_the_loss(rms_norm), lambda x, weight: rms_norm(x, weight).sum()]
    result = compare(*(steps if is_baselines else steps[::-1]), draw_leaves)
    who = "the baseline" if is_baselines else "this variant"
    assert f"Only {who} computes the gradient of x" in repr(result)


def test_gradients_that_both_sides_return_need_not_come_from_autograd():
    def by_autograd(x):
        x.square().sum().backward()
        return x.grad.clone()

    result = compare(by_autograd, lambda x: 2 * x, lambda: torch.randn(50, requires_grad=True))
    assert "outputs agree" in repr(result)


def test_a_gradient_may_be_assigned_by_hand():
    def by_hand(factor):
        return lambda x: setattr(x, "grad", factor * x.detach())

    inputs = lambda: torch.randn(50, requires_grad=True)  # noqa: E731
    baseline = lambda x: x.square().sum().backward()  # noqa: E731
    assert "1 gradient agree" in repr(compare(baseline, by_hand(2), inputs))
    assert compare(baseline, by_hand(3), inputs).verdict == "mismatch"


def test_old_gradients_neither_count_nor_change():
    model, x = nn.Linear(16, 16).bfloat16(), torch.randn(4, 16).bfloat16()
    other = copy.deepcopy(model)
    model.weight.grad = old = torch.full_like(model.weight, 1e4)
    result = compare(lambda: model(x).sum().backward(), lambda: other(x).sum().backward())
    assert "2 gradients agree" in repr(result)
    assert model.weight.grad is old and (old == 1e4).all() and other.weight.grad is None
    assert model.weight._backward_hooks is None


def training_step(model, x, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9, momentum=0.9, **options)

    def step():
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def test_a_step_that_clears_its_gradients_has_them_checked():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)), torch.randn(16, 8)
    same, wrong = copy.deepcopy(model), copy.deepcopy(model)
    wrong[0].register_forward_hook(lambda module, inputs, y: 2 * y - y.detach())
    result = compare(training_step(model, x), training_step(same, x))
    assert "4 gradients agree" in repr(result)
    result = compare(training_step(model, x), training_step(wrong, x))
    assert "The gradient of model.0.weight differs" in repr(result)
    assert "eval" not in repr(result) and "random" not in repr(result)


@pytest.mark.parametrize("check", [True, False])
def test_a_hidden_backward_pass_gets_no_advice_on_inference(check):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout()), torch.randn(16, 8)
    steps = (training_step(copy.deepcopy(model), x) for _ in range(2))
    assert "eval" not in repr(compare(*steps, check=check))


def test_an_optimizer_that_overwrites_the_gradients_is_not_accused():
    model, x = nn.Linear(8, 8), torch.randn(16, 8)
    steps = [
        training_step(copy.deepcopy(model), x, nesterov=True, foreach=foreach)
        for foreach in (False, True)
    ]
    assert compare(*steps).verdict != "mismatch"


def test_a_gradient_of_pure_rounding_error_is_no_mismatch_unless_it_is_far_larger():
    def step(softmax):
        return lambda x: softmax(x).sum().backward()

    inputs = lambda: torch.randn(32, 64, requires_grad=True)  # noqa: E731
    baseline = step(lambda x: x.softmax(1))
    right = compare(baseline, step(lambda x: (x - x.logsumexp(1, True)).exp()), inputs)
    assert right.verdict != "mismatch" and "mostly rounding error" in repr(right)
    wrong = compare(baseline, step(lambda x: (x - x.logsumexp(1, True).detach()).exp()), inputs)
    assert wrong.verdict == "mismatch"


@pytest.mark.slow
def test_an_output_or_a_check_of_the_users_decides_alone(measure):
    steps = [returning_the_loss(rms_norm_with(fault)) for fault in ("", "wrong scale")]
    assert compare(*steps, draw_leaves, check=torch.allclose).verdict != "mismatch"

    def setup(index):
        return Workload(steps[index], inputs=draw_leaves, output=lambda: 1)

    run = measure(setup, benchlib.grid(index=[0, 1]), compare="index")
    assert list(run.table().status) == ["ok", "ok"]


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "is_mismatch"), [(1, False), (2, True)])
def test_a_wrong_scale_shows_through_the_noise_of_relus_in_bfloat16(factor, is_mismatch):
    torch.manual_seed(0)  # the noise must not follow the weights that a usual seed gives
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(64, 64), nn.ReLU())))

    def candidate(x):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = model[:4](x)
            hidden.register_hook(lambda gradient: factor * gradient)
            return model[4:](hidden).float()

    result = compare(model, candidate, lambda: (torch.randn(64, 64),), backward=True)
    assert (result.verdict == "mismatch") == is_mismatch


@pytest.mark.parametrize("wrong", [0, 1])
def test_weights_without_names_of_their_own_do_not_share_their_noise(wrong):
    layers, x = [nn.Linear(8, 8, bias=False) for _ in range(2)], torch.randn(16, 8)

    def step(factor):
        def call():
            for layer in layers:
                layer.zero_grad()
            hook = layers[wrong].weight.register_hook(lambda gradient: factor * gradient)
            layers[1](layers[0](x).tanh()).square().sum().backward()
            hook.remove()

        return call

    assert compare(step(1), step(1)).verdict != "mismatch"
    assert compare(step(1), step(1.2)).verdict == "mismatch"


def test_an_input_from_inference_mode_is_refused_and_the_others_stay_as_they_were():
    x = torch.ones(4)
    with torch.inference_mode():
        y = torch.ones(4)
    with pytest.raises(RuntimeError, match="Pass a clone"):
        compare(torch.mul, torch.mul, lambda: (x, y), backward=True)
    assert not x.requires_grad
