"""The parts of the user's training loop, as their factory gives them."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from benchlib.copying import deep_copy
from benchlib.errors import InputError
from benchlib.models.factories import as_input_error, resolve
from benchlib.studies.model.change_set import ChangeSet
from benchlib.studies.model.changes import UNCHANGED
from benchlib.studies.training.example import convnet_on_jpegs
from benchlib.studies.training.loaders import Loaders
from benchlib.studies.training.step import Step

_PARTS = {"model", "data", "optimizer", "loss"}


class Loop:
    """The user's training loop, built once by their factory from the notebook's parameters."""

    def __init__(
        self,
        factory: Any,
        changes: ChangeSet,
        *,
        batch: int,
        workers: Sequence[int],
        prefetch: int | None,
        device: str,
        seed: int,
    ) -> None:
        self._changes, self.device, self._seed = changes, device, seed
        self.name = "a small convnet on JPEG files"
        if factory is not None:
            self.name = getattr(factory, "__name__", None) or Path(str(factory)).name
        torch.manual_seed(seed)
        with as_input_error(f"{self.name} can't be built"):
            make = resolve(factory) if isinstance(factory, str) else (factory or convnet_on_jpegs)
            self._parts = make()
        if not (isinstance(self._parts, dict) and self._parts.keys() >= _PARTS):
            raise InputError(
                f"{self.name} must return a dict with model, data, optimizer and loss."
            )
        with as_input_error(f"The data of {self.name} can't be read"):
            loader = self._parts["data"]
            if not isinstance(loader, DataLoader):
                loader = DataLoader(loader, batch, shuffle=not isinstance(loader, IterableDataset))
            self._first_batch = deep_copy(next(iter(loader)))
            self.loaders = Loaders(loader, workers, prefetch, device)
        if torch.is_tensor(self._first_batch):
            raise InputError(
                f"A batch of {self.name} is a single tensor. It must be (inputs, target) or a dict."
            )
        with as_input_error(f"{self.name} can't take a step"):
            # Only the forward pass runs: a backward pass would initialize CUDA and rule out forks.
            self.step(device="cpu").forward(self._first_batch)

    def step(self, change: str = UNCHANGED, device: str | None = None) -> Step:
        apply = functools.partial(self._changes.apply, change)
        return Step(self._parts, self._first_batch, device or self.device, apply)

    def output(self, setting: str, change: str) -> Callable[[], dict[str, Any]]:
        """Return a function that gives the values to check: the first step and first examples.

        They are computed on demand, because copying the model during the set-up would change the
        allocator's state.
        """

        @functools.cache
        def computed() -> dict[str, Any]:
            examples = self.loaders.first_examples(setting)
            return {"step": self.step(change).first_result(self._seed), "examples": examples}

        return lambda: dict(computed())
