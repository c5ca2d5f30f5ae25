"""The loop that is measured if the user gives none."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torchvision import datasets, transforms

_IMAGES = 512
_CLASSES = 4


def convnet_on_jpegs() -> dict[str, Any]:
    steps = [transforms.RandomResizedCrop(48), transforms.RandomHorizontalFlip()]
    data = datasets.ImageFolder(_write_jpegs(), transforms.Compose([*steps, transforms.ToTensor()]))
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.GroupNorm(4, b), nn.ReLU())
        for a, b in itertools.pairwise([3, 32, 64, 64])
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, _CLASSES))
    optimizer = torch.optim.AdamW(model.parameters())
    return {"model": model, "data": data, "optimizer": optimizer, "loss": nn.CrossEntropyLoss()}


def _write_jpegs() -> Path:
    """Write the example images to torch's cache folder, unless they exist, and return the path."""
    from PIL import Image

    folder = Path(torch.hub.get_dir()) / "benchlib-jpegs"
    for number in range(_IMAGES):
        if not (file := folder / str(number % _CLASSES) / f"{number}.jpg").exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            colours = np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype="uint8")
            draft = file.with_suffix(".part")
            Image.fromarray(colours).resize((192, 192)).save(draft, "JPEG")
            draft.replace(file)
    return folder
