"""Counts against values derived by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchlib import Workload, flops, models
from benchlib.studies import model as own_model

small = st.integers(1, 4)


@pytest.mark.slow
@given(n=small, t=small, d=small, h=small)
def test_lstm(n, t, d, h):
    layer, x = nn.LSTM(d, h), torch.ones(t, n, d)
    forward = 8 * t * n * h * (d + h)
    # The weights' gradients cost a forward pass; the state's gradient stops at the first step.
    training = 2 * forward + 8 * (t - 1) * n * h * h
    assert flops.count(layer, x).flops == forward
    assert flops.count(layer, x, backward=True).flops == training
    assert (
        flops.count(layer, x.requires_grad_(), backward=True).flops == training + 8 * t * n * h * d
    )


@given(groups=small, inputs=small, outputs=small, stride=st.integers(1, 2), batch=small)
def test_grouped_and_depthwise_convolutions(groups, inputs, outputs, stride, batch):
    layer = nn.Conv2d(groups * inputs, groups * outputs, 3, stride, padding=1, groups=groups)
    x = torch.ones(batch, groups * inputs, 8, 6)
    forward = 2 * batch * (8 // stride) * (6 // stride) * groups * outputs * inputs * 9
    assert flops.count(layer, x).flops == forward
    assert flops.count(layer, x, backward=True).flops == 2 * forward
    assert flops.count(layer, x.requires_grad_(), backward=True).flops == 3 * forward


def test_a_grouped_transposed_convolution():
    layer = nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2)
    x = torch.ones(1, 4, 5, 5, requires_grad=True)
    assert flops.count(layer, x, backward=True).flops == 3 * (2 * 25 * 4 * 3 * 9)


def test_bytes_count_each_tensor_once_and_the_model_is_left_alone():
    layer = nn.Linear(8, 8, bias=False)
    model = nn.Sequential(layer, layer)
    assert flops.count(model, torch.ones(2, 8)) == flops.Work(2 * 256, 4 * (64 + 3 * 16), 2)
    flops.count(model, torch.ones(2, 8), backward=True)
    assert (layer.weight.device.type, layer.weight.grad) == ("cpu", None)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model_is_counted_without_compiling():
    def refuse(graph, inputs):
        raise AssertionError

    model = torch.compile(nn.Linear(3, 5), backend=refuse)
    assert flops.count(model, torch.ones(2, 3)).flops == 60


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize(
    ("function", "shapes", "multiply_adds"),
    [
        (torch.matmul, [(3, 4), (4,)], 12),
        (torch.matmul, [(4,), (4,)], 4),
        (torch.addmv, [(3,), (3, 4), (4,)], 12),
        (torch.addbmm, [(3, 5), (2, 3, 4), (2, 4, 5)], 120),
        (torch.Tensor.addmm_, [(3, 5), (3, 4), (4, 5)], 60),
    ],
)
def test_every_form_of_a_product_is_counted(function, shapes, multiply_adds):
    assert flops.count(Calling(function), *map(torch.ones, shapes)).flops == 2 * multiply_adds


def test_a_frozen_transformer_layer_counts_off_the_meta_device_too():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval().requires_grad_(False)
    looks_at_data = nn.Sequential(Calling(lambda x: x * x.sum().item()), layer)
    # Four projections and two feed-forward layers for each of 3 tokens, and the attention itself.
    expected = 2 * (3 * (4 * 8 * 8 + 2 * 8 * 16) + 2 * 3 * 3 * 8)
    assert flops.count(looks_at_data, torch.ones(1, 3, 8)).flops == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (
            lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4))),
            "quantized",
        ),
        (lambda: Calling(lambda x: nn.functional.bilinear(x, x, x.new_ones(2, 4, 4))), "trilinear"),
        (lambda: Calling(lambda x: torch.sparse.mm(x.to_sparse(), x)), "sparse"),
    ],
)
def test_a_total_with_an_uncounted_product_is_unknown_and_names_it(measure, make, name):
    work = flops.count(make(), torch.ones(4, 4))
    assert (work.flops, work.bytes) == (None, None)
    row = measure(lambda: models.inference(make(), torch.ones(4, 4)), rounds=1).table().iloc[0]
    assert (row.status, row.isna().flops) == ("ok", True)
    assert name in row.warnings


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_weight_norm_can_be_counted_trained_and_given_as_a_model():
    model = nn.Sequential(nn.Flatten(), nn.utils.weight_norm(nn.Linear(12, 5)))
    images = torch.ones(2, 3, 2, 2)
    assert flops.count(model, images).flops == 2 * 2 * 12 * 5
    assert models.training(model, images, torch.tensor([0, 1])).flops() == 2 * 2 * 2 * 12 * 5
    built = own_model.Subject(model, shape="3x2x2").build()
    assert built is not model and torch.equal(built(images), model(images))


def test_a_failed_count_never_costs_the_time(measure):
    row = measure(lambda: Workload(int, flops=lambda: 1 / 0)).table().iloc[0]
    assert row.mean_s > 0 and "Counting flops failed. ZeroDivisionError" in row.warnings
