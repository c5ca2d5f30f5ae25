"""The user's DataLoader, and copies of it with other settings."""

import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, IterableDataset

from benchlib.machine.global_state import seed_everything
from benchlib.studies.model.changes import UNCHANGED
from benchlib.studies.training.step import as_plain

_KEPT_OPTIONS = (
    "num_workers",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory",
    "collate_fn",
    "worker_init_fn",
)
_USUAL_PREFETCH = 2


class Loaders:
    """Builds variants of the user's DataLoader.

    `settings` maps each variant's name to the options in which it differs from the user's loader.
    """

    def __init__(
        self, own: DataLoader[Any], workers: Sequence[int], prefetch: int | None, device: str
    ) -> None:
        self.own = own
        self.is_stream = isinstance(own.dataset, IterableDataset)
        self.batches_in_epoch = _length(own)
        # Loading this many batches makes every worker deliver at least two.
        self.batches_for_all_workers = 2 * max([1, *workers])
        # These are drawn only once, because a sampler may have random state that no seed resets.
        self._checked_indices = []
        if not self.is_stream:
            first = itertools.islice(self._index_batches(), self.batches_for_all_workers)
            self._checked_indices = list(first)
        self.settings: dict[str, dict[str, Any]] = {UNCHANGED: {}}
        # Each worker would repeat an IterableDataset's items, unless it was written for workers.
        counts = [] if self.is_stream else [n for n in workers if n <= (os.cpu_count() or 1)]
        for count in counts:
            if count != own.num_workers:
                self._add(f"num_workers={count}", count, persistent_workers=False)
        if most := max([own.num_workers, *counts]):
            if prefetch:
                self._add(
                    f"num_workers={most}, prefetch={prefetch}", most, prefetch_factor=prefetch
                )
            if not (own.persistent_workers and most == own.num_workers):
                self._add(
                    f"num_workers={most}, persistent_workers=True", most, persistent_workers=True
                )
        if device.startswith("cuda"):
            name = "not pinned" if own.pin_memory else "pinned"
            self.settings[name] = {"pin_memory": not own.pin_memory}

    def _add(self, name: str, workers: int, **options: Any) -> None:
        usual = {"num_workers": workers, "prefetch_factor": _USUAL_PREFETCH if workers else None}
        self.settings[name] = usual | options

    def new(
        self, setting: str, batches: Iterable[Any], dataset: Dataset[Any] | None = None
    ) -> DataLoader[Any]:
        """Return a loader with that setting.

        `batches` yields the indices of each batch. It is ignored for an IterableDataset.
        """
        own = self.own
        options = {name: getattr(own, name) for name in _KEPT_OPTIONS} | self.settings[setting]
        if options["num_workers"]:
            options["multiprocessing_context"] = own.multiprocessing_context
            # The check passes its own dataset, and needs the batches in order.
            if dataset is None and not getattr(own, "in_order", True):
                options["in_order"] = False
        if self.is_stream:
            return DataLoader(own.dataset, own.batch_size, drop_last=own.drop_last, **options)
        dataset = own.dataset if dataset is None else dataset
        if own.batch_sampler is None:
            return DataLoader(dataset, None, sampler=batches, **options)
        return DataLoader(dataset, batch_sampler=batches, **options)

    def endless(self, setting: str) -> Iterator[Any]:
        """Yield batches without ending an epoch, so that the workers never restart."""
        while True:
            yield from self.new(setting, self._index_batches())

    def shortest_epoch(self, setting: str) -> Iterable[Any]:
        """Return an epoch of one batch. Each pass over it starts and stops the workers."""
        if self.is_stream:
            return _FirstBatch(self.new(setting, ()))
        return self.new(setting, [next(self._index_batches())])

    def first_examples(self, setting: str) -> list[Any] | None:
        """Return checksums of the first batches, to verify that a setting gives the same data."""
        if self.is_stream:
            return None
        delivered = self.new(setting, self._checked_indices, _SeededByIndex(self.own.dataset))
        leaves = tree_leaves([as_plain(batch) for batch in delivered])
        return [leaf.double().sum().item() if torch.is_tensor(leaf) else leaf for leaf in leaves]

    def advice(self, setting: str) -> str:
        """Return a comment for the recipe that lists the setting's options, if it has any."""
        options = ", ".join(f"{key}={value}" for key, value in self.settings[setting].items())
        return f"# Give your DataLoader: {options}" if options else ""

    def _index_batches(self) -> Iterator[Any]:
        own = self.own
        while True:
            yield from own.sampler if own.batch_sampler is None else own.batch_sampler


def _length(loader: DataLoader[Any]) -> int | None:
    try:
        return len(loader)
    except TypeError:  # its dataset or its sampler has no length
        return None


class _FirstBatch:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._loader, 1)


class _SeededByIndex(Dataset[Any]):
    """Seeds each item by its index, so that random augmentation is the same in every process."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        self.dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        seed_everything(zlib.crc32(str(index).encode()))
        return self.dataset[index]
