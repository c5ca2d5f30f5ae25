"""Counts against values derived by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchlib import flops

small = st.integers(1, 4)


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
