"""Image classifiers with random weights, and random images for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from benchlib.errors import InputError
from benchlib.models.factories import as_input_error
from benchlib.models.hub import TransformersModel
from benchlib.models.names import find_model
from benchlib.models.sources import Source, TorchvisionModel
from benchlib.values.leaves import leaves

CLASSES = 1000  # the number of classes in ImageNet, and torchvision's default
_USUAL_SIZE = 224

Size = int | str


def build(name: str, device: str = "cpu") -> nn.Module:
    """Build a model from any name that `known_name` accepts, without downloading weights."""
    return find_model(name).untrained().to(device)


def images(
    batch: int, size: Size = 224, device: str = "cpu", channels: int = 3, classes: int = CLASSES
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return random images and labels. `size` is a number, or "240x320" with the height first."""
    sides = [int(side) for side in str(size).lower().split("x")]
    if len(sides) > 2:
        raise InputError(f"The size {size} must be one number, or a height and a width: 240x320.")
    pixels = torch.randn(batch, channels, sides[0], sides[-1])
    return pixels.to(device), torch.randint(classes, (batch,)).to(device)


@dataclass(frozen=True)
class Classifier:
    source: Source
    size: Size  # the image size that the model was designed for
    channels: int = 3
    classes: int = CLASSES

    def build(self, device: str) -> nn.Module:
        return self.source.untrained().to(device)

    def images(self, batch: int, size: Size, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        return images(batch, size, device, self.channels, self.classes)


def find_classifiers(
    names: Sequence[str], sizes: Sequence[Size] | None = None
) -> dict[str, Classifier]:
    """Find the models, and return a dict of them by short name.

    Each has `build(device)`, `images(batch, size, device)` and its own image `size`. A model that
    is not from torchvision is tried with the `sizes`, or else with its own. If it accepts none,
    InputError is raised.
    """
    sources = [find_model(name) for name in names]
    titles = [source.title for source in sources]
    return {
        source.title if titles.count(source.title) == 1 else source.name: _examine(source, sizes)
        for source in sources
    }


def _examine(source: Source, sizes: Sequence[Size] | None) -> Classifier:
    """Call the model with each size until one works, and count the classes in its output.

    Models from torchvision are not called, so the sizes are not checked for them.
    """
    channels, height, width = source.image_shape() or (None, _USUAL_SIZE, _USUAL_SIZE)
    own_size = height if height == width else f"{height}x{width}"
    if isinstance(source, TorchvisionModel):
        return Classifier(source, own_size)
    if isinstance(source, TransformersModel) and not _takes_images(source):
        raise InputError(f"{source.title} takes no images. Use notebooks/model.ipynb for it.")
    with as_input_error(f"{source.title} can't be built"):
        model = source.untrained().eval()
    channels = channels or _guess_channels(model)
    problems = []
    for size in sizes or [own_size]:
        what = f"{source.title} does not take images of size {size}. Set size to one that it takes"
        try:
            with as_input_error(what), torch.no_grad():
                output = model(images(1, size, channels=channels)[0])
        except InputError as problem:
            problems.append(problem)
        else:
            return Classifier(source, own_size, channels, _count_classes(output))
    raise problems[0]


def _takes_images(source: TransformersModel) -> bool:
    return bool(source.model_class().main_input_name == "pixel_values")


def _guess_channels(model: nn.Module) -> int:
    """Return the input channels of the first convolution, or 3 if they are not known."""
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    # A lazy convolution has 0 input channels until its first call.
    return first.in_channels if first is not None and first.in_channels else 3


def _count_classes(output: Any) -> int:
    """Return the width of the first 2-D tensor in the output, which is taken to be the logits."""
    matrices = (leaf for _, leaf in leaves(output) if torch.is_tensor(leaf) and leaf.dim() == 2)
    return next((matrix.shape[1] for matrix in matrices), CLASSES)
