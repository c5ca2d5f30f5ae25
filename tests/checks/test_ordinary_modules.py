"""Ordinary modules agree with themselves, and not with a replay of their first output."""

import functools

import pytest
import torch
import torchvision
from torch import nn

import benchlib

pytestmark = pytest.mark.both_places

IMAGE, SEQUENCE = (2, 4, 8, 8), (2, 5, 4)

# All stay in training mode, so dropout draws and BatchNorm updates its statistics.
MODULES = {
    "Linear": (lambda: nn.Linear(4, 3), SEQUENCE),
    "LazyLinear": (lambda: nn.LazyLinear(3), SEQUENCE),
    "Conv1d": (lambda: nn.Conv1d(5, 3, 2), SEQUENCE),
    "Conv2d": (lambda: nn.Conv2d(4, 4, 3), IMAGE),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(4, 4, 3), IMAGE),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(4), IMAGE),
    "InstanceNorm2d": (lambda: nn.InstanceNorm2d(4, track_running_stats=True), IMAGE),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), IMAGE),
    "LayerNorm": (lambda: nn.LayerNorm(4), SEQUENCE),
    "spectral_norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), SEQUENCE),
    "Dropout": (nn.Dropout, IMAGE),
    "Dropout in place": (lambda: nn.Dropout(inplace=True), IMAGE),
    "RReLU": (nn.RReLU, IMAGE),
    "ReLU in place": (lambda: nn.ReLU(inplace=True), IMAGE),
    "SiLU in place": (lambda: nn.SiLU(inplace=True), IMAGE),
    "Softmax": (lambda: nn.Softmax(-1), SEQUENCE),
    "Identity": (nn.Identity, IMAGE),
    "Flatten": (nn.Flatten, IMAGE),
    "MaxPool2d": (lambda: nn.MaxPool2d(2, return_indices=True), IMAGE),
    "FractionalMaxPool2d": (lambda: nn.FractionalMaxPool2d(2, output_size=3), IMAGE),
    "Upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE),
    "PixelShuffle": (lambda: nn.PixelShuffle(2), IMAGE),
    "LSTM": (lambda: nn.LSTM(4, 4, 2, dropout=0.5), SEQUENCE),
    "GRU": (lambda: nn.GRU(4, 4), SEQUENCE),
    "TransformerEncoderLayer": (lambda: nn.TransformerEncoderLayer(4, 2, 8), SEQUENCE),
    "StochasticDepth": (lambda: torchvision.ops.StochasticDepth(0.1, "row"), IMAGE),
    "SqueezeExcitation": (lambda: torchvision.ops.SqueezeExcitation(4, 2), IMAGE),
    "DropBlock2d": (lambda: torchvision.ops.DropBlock2d(0.2, 3), IMAGE),
    "RandomCrop": (lambda: torchvision.transforms.RandomCrop(4), IMAGE),
    "BasicBlock": (lambda: torchvision.models.resnet.BasicBlock(4, 4), IMAGE),
    "squeezenet1_1": (torchvision.models.squeezenet1_1, (1, 3, 32, 32)),
    "shufflenet_v2_x0_5": (torchvision.models.shufflenet_v2_x0_5, (2, 3, 32, 32)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULES)
def test_a_module_agrees_with_itself_and_not_with_a_replay(name):
    build, shape = MODULES[name]
    module = output = None

    def forward(x):
        nonlocal module
        module = module or build()
        return module(x)

    def replay(x):
        nonlocal output
        output = forward(x) if output is None else output
        return output

    inputs = functools.partial(torch.randn, shape)
    options = {"rounds": 1, "seconds": 0.002, "threads": 1}
    with_itself = benchlib.compare(forward, forward, inputs, **options)
    assert with_itself.speedup is not None, with_itself
    assert benchlib.compare(forward, replay, inputs, **options).verdict == "mismatch"
