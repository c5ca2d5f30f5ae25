"""`backends.kernels` names the kernel that ran, and not the operator that chose it."""

import torch
from torch import nn

from benchlib import backends


def kernel_of(layer):
    return backends.kernels(lambda: layer(torch.ones(1, 3, 9, 9)))


def test_same_padding_has_the_kernel_of_explicit_padding():
    same, explicit = (nn.Conv2d(3, 4, 3, padding=padding) for padding in ("same", 1))
    assert kernel_of(same) == kernel_of(explicit) != ""


def test_a_transposed_convolution_names_its_kernel():
    assert kernel_of(nn.ConvTranspose2d(3, 4, 3)).startswith(("slow_conv", "mkldnn_conv"))
