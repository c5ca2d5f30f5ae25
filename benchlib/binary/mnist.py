"""Loads MNIST from a folder or through torchvision, and trains a model on it."""

import contextlib
import gzip
import io
import math
import os
import re
import socket
import struct
import zlib
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path

import torch
from torch import nn

from benchlib.errors import InputError
from benchlib.files import expand_user

MAX_IMAGES = 1_000_000  # MNIST has 70,000, and a damaged header may declare billions
MEAN = 0.1307  # of the pixels of MNIST's training set, scaled to lie between 0 and 1
DEVIATION = 0.3081  # their standard deviation
_HELD_OUT = 0.2  # without training files, this share of the test images is kept for scoring
_NAME = re.compile(r"(train|t10k)[-_.](images|labels)[-_.]idx[13][-_.]ubyte(\.gz)?", re.IGNORECASE)

Labelled = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Digits:
    """The images that are timed, with their labels and the training set if there are any.

    Accuracy is computed on the images from index `unseen` on, which training has not used.
    """

    source: str
    images: torch.Tensor
    labels: torch.Tensor | None = None
    training: Labelled | None = None
    unseen: int = 0

    def for_scoring(self) -> "Digits":
        """Return a copy without the training set, which worker processes don't need."""
        return replace(self, training=None)

    def accuracy(self, logits: torch.Tensor) -> float | None:
        if self.labels is None:
            return None
        right = logits.argmax(1).cpu() == self.labels
        return right[self.unseen :].double().mean().item()


def load(folder: str | os.PathLike[str] | None = None, download: bool = True) -> Digits:
    """Load MNIST from `folder`, or else from torchvision's copy, which is downloaded if needed.

    If neither is available, the result has random images and no labels.
    """
    if folder is not None:
        return _from_folder(expand_user(folder))
    if cached := _torchvision_folder(download):
        return _from_folder(cached)
    noise = torch.randn(10_000, 28, 28, generator=torch.Generator().manual_seed(0))
    return Digits("10,000 synthetic images, since MNIST is not available", noise)


def _torchvision_folder(download: bool) -> Path | None:
    from torchvision.datasets import MNIST

    timeout_before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(10)  # a firewall may drop packets without an answer
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return Path(MNIST(Path(torch.hub.get_dir()) / "data", download=download).raw_folder)
    except (RuntimeError, OSError, HTTPException):
        return None
    finally:
        socket.setdefaulttimeout(timeout_before)


def _from_folder(folder: Path) -> Digits:
    if not folder.is_dir():
        raise InputError(f"mnist must name the folder of MNIST's files, but {folder} is not one.")
    files = {}
    for pattern in ("*/*/*", "*/*", "*"):  # as deep as torchvision's MNIST/raw; the nearest wins
        for path in sorted(folder.glob(pattern)):
            if (found := _NAME.fullmatch(path.name)) and path.is_file():
                files[found[1].lower(), found[2].lower()] = path
    images, labels = _pair(folder, files, "t10k")
    if any(part == "train" for part, _ in files):
        source = f"the {len(images):,} MNIST test images"
        return Digits(source, images, labels, _pair(folder, files, "train"))
    split = len(images) - math.ceil(len(images) * _HELD_OUT)
    if split < 1:
        raise InputError(f"{folder} holds one image, which can't be both trained on and scored.")
    source = (
        f"the {len(images):,} MNIST test images; with no training files available, it trained on "
        f"the first {split:,} and is scored on the other {len(images) - split:,}"
    )
    return Digits(source, images, labels, (images[:split], labels[:split]), split)


def _pair(folder: Path, files: dict[tuple[str, str], Path], part: str) -> Labelled:
    for kind, name in (("images", "images-idx3"), ("labels", "labels-idx1")):
        if (part, kind) not in files:
            raise InputError(f"{folder} has no {part}-{name}-ubyte, plain or gzipped.")
    images, labels = _read(files[part, "images"], (28, 28)), _read(files[part, "labels"], ())
    if len(images) != len(labels):
        raise InputError(f"{folder} has {len(images):,} {part} images and {len(labels):,} labels.")
    if labels.max() > 9:
        raise InputError(f"{files[part, 'labels']} holds labels above 9.")
    return (images / 255 - MEAN) / DEVIATION, labels.long()


def _read(path: Path, item: tuple[int, ...]) -> torch.Tensor:
    """Read an IDX file of bytes, in which each item has the shape `item`.

    Gzip is detected from the content, because a browser may unpack a file and keep its name.
    """
    try:
        with path.open("rb") as file:
            is_gzip = file.read(2) == b"\x1f\x8b"
        with gzip.open(path) if is_gzip else path.open("rb") as stream:
            header = struct.Struct(f">{len(item) + 2}I")
            magic, count, *sides = header.unpack(stream.read(header.size))
            # The magic number is 0x800 for unsigned bytes, plus the number of axes.
            if (magic, tuple(sides)) != (0x801 + len(item), item):
                raise ValueError(f"it is not an IDX file of {'28×28 images' if item else 'labels'}")
            if not 0 < count <= MAX_IMAGES:
                raise ValueError(f"it declares {count:,} items; the limit is 1 to {MAX_IMAGES:,}")
            size = count * math.prod(item)
            data = stream.read(size + 1)
            if len(data) != size:
                raise ValueError(f"its length does not fit the {count:,} items that it declares")
    except (OSError, EOFError, ValueError, zlib.error, struct.error) as error:
        cause = "it is cut short" if isinstance(error, struct.error | EOFError) else error
        raise InputError(f"Can't read {path}: {cause}.") from None
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(count, *item)


def train(model: nn.Module, digits: Digits, steps: int, batch: int = 100, lr: float = 1e-4) -> None:
    """Train the model with Adam on cross-entropy, and leave it in evaluation mode.

    torch's generator decides the order of the batches. Synthetic images are not trained on.
    """
    if digits.training is not None:
        device = next(model.parameters()).device
        images, labels = (tensor.to(device) for tensor in digits.training)
        optimizer = torch.optim.Adam(model.train().parameters(), lr, fused=device.type != "mps")
        batches: list[torch.Tensor] = []
        for _ in range(steps):
            batches = batches or list(torch.randperm(len(images)).split(batch))
            chosen = batches.pop()
            nn.functional.cross_entropy(model(images[chosen]), labels[chosen]).backward()
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
