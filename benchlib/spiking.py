"""Spiking networks of leaky integrate-and-fire neurons, with random weights."""

from collections.abc import Iterable

import torch
from torch import nn

__all__ = ["SpikingResNet", "fire"]

DECAY = 0.5  # the share of its potential that a neuron keeps from one step to the next
THRESHOLD = 1.0  # at this potential, a neuron fires and is reset to zero


def fire(currents: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the spikes at each step. The currents may be sparse, but the potential is dense."""
    spikes: list[torch.Tensor] = []
    for current in currents:
        if not spikes:
            potential = torch.zeros(current.shape, dtype=current.dtype, device=current.device)
        potential = DECAY * potential + current
        spikes.append((potential >= THRESHOLD).to(potential.dtype))
        potential = potential * (1 - spikes[-1])
    return spikes


class _Neurons(nn.Module):
    """A layer of neurons whose input has the time steps stacked along the batch dimension.

    With this layout, each convolution runs once for all steps.
    """

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def forward(self, currents: torch.Tensor) -> torch.Tensor:
        return torch.cat(fire(currents.chunk(self.steps)))


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs, momentum=None))


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, steps: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _convolution(inputs, width, 3, stride),
            _Neurons(steps),
            _convolution(width, width, 3, 1),
        )
        self.shortcut = _convolution(inputs, width, 1, stride) if stride > 1 else nn.Identity()
        self.neurons = _Neurons(steps)

    def forward(self, spikes: torch.Tensor) -> torch.Tensor:
        return self.neurons(self.body(spikes) + self.shortcut(spikes))


class SpikingResNet(nn.Module):
    """MPACT's `resnet20`. It maps images (N, 3, H, W) to logits (N, steps, 10).

    Every time step gets the same image.
    """

    def __init__(self, steps: int = 6) -> None:
        super().__init__()
        self.steps = steps
        layers = [nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64, momentum=None), _Neurons(steps)]
        for inputs, width in ((64, 64), (64, 128), (128, 256)):
            layers += [_Block(inputs, width, 2, steps), _Block(width, width, 1, steps)]
        self.features = nn.Sequential(*layers)
        self.classifier = nn.Linear(256, 10)

    def last_spikes(self, images: torch.Tensor) -> torch.Tensor:
        return self.features(torch.cat([images] * self.steps))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits = self.classifier(self.last_spikes(images).mean((2, 3)))
        return logits.view(self.steps, -1, 10).transpose(0, 1)

    def calibrated(self, images: torch.Tensor) -> "SpikingResNet":
        """Set the batch norm statistics from `images`, and return the model in eval mode.

        With the initial statistics, the deep layers would never fire.
        """
        self.requires_grad_(False).train()(images)
        return self.eval()
