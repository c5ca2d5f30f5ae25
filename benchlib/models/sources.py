"""Where a model comes from. This file has the sources that need no optional package."""

from dataclasses import dataclass
from typing import Any

import torch
import torchvision
from torch import nn
from torchvision.models.resnet import Bottleneck, ResNet

from benchlib.copying import deep_copy
from benchlib.errors import InputError


@dataclass(frozen=True)
class Source:
    """A model that has been found, but not yet built."""

    name: str  # the name by which `find_model` finds the model again
    title: str  # the name for reports, without parent folders

    def load(self, dtype: torch.dtype = torch.float32) -> nn.Module:
        """Build the model, with trained weights if it has any. float32 leaves its dtypes alone."""
        model = self._load()
        return model if dtype == torch.float32 else model.to(dtype)

    def untrained(self) -> nn.Module:
        """Build the model without downloading weights."""
        return self._load()

    def image_shape(self) -> tuple[int, int, int] | None:
        """Return the channels, height and width of the model's input images, if they are known."""
        return None

    def _load(self) -> nn.Module:
        raise NotImplementedError


def torchvision_names() -> list[str]:
    return [*torchvision.models.list_models(torchvision.models), "resnet200"]


class TorchvisionModel(Source):
    """One of torchvision's classifiers, or resnet200. Its weights are random."""

    def image_shape(self) -> tuple[int, int, int]:
        return (3, 299, 299) if self.name == "inception_v3" else (3, 224, 224)

    def _load(self) -> nn.Module:
        if self.name == "resnet200":
            return ResNet(Bottleneck, [3, 24, 36, 3])
        # These two default to an initialisation that is slow and warns.
        options = {"init_weights": False} if self.name in ("googlenet", "inception_v3") else {}
        return torchvision.models.get_model(self.name, weights=None, **options)


@dataclass(frozen=True)
class Factory(Source):
    """The user's function or class, or a finished module."""

    value: Any

    def make(self) -> Any:
        return deep_copy(self.value) if isinstance(self.value, nn.Module) else self.value()

    def _load(self) -> nn.Module:
        if not isinstance(model := self.make(), nn.Module):
            raise InputError(
                f"{self.title} gave a {type(model).__name__} instead of a torch.nn.Module."
            )
        return model
