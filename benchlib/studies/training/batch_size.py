"""Finds the largest batch that fits a memory budget."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import psutil
from torch.utils._pytree import tree_leaves
from torch.utils.data import RandomSampler

from benchlib import api, units
from benchlib.files import subrun_settings
from benchlib.spec.cases import grid
from benchlib.spec.workload import Workload
from benchlib.studies.training.loop import Loop
from benchlib.studies.training.step import as_plain

_MAX_GUESSES = 4
_BUDGET_MARGIN = 0.98  # aim slightly below the predicted size, so that the guess usually fits
_BACK_OFF = 0.9  # a guess is at most this fraction of any size that was too large
_MIN_GROWTH = 1.05  # a guess is measured only if it exceeds the best size by this factor
_MEMORY_COLUMNS = ["held_bytes", "peak_bytes", "loader_bytes"]


def search(
    loop: Loop, budget: int, settings: Mapping[str, Any], setting: str, change: str
) -> pd.DataFrame | None:
    """Return a table of the memory at each batch size tried, or None if the size can't vary.

    Two sizes show how the memory grows. The largest batch that they predict is then measured, and
    lowered until it fits. A size that has failed counts as too large.
    """
    own = loop.loaders.own
    if loop.loaders.is_stream or not own.batch_size:
        return None

    def one_step(batch: int) -> Workload:
        return _workload(loop, batch, setting, change)

    def measure(*sizes: int) -> pd.DataFrame:
        options = subrun_settings(settings, f"memory-{sizes[-1]}", rounds=1, seconds=0.01)
        table = api.measure(one_step, grid(batch=sizes), memory=True, **options).table()
        table = table.reindex(columns=["batch", *_MEMORY_COLUMNS])
        total = table[_MEMORY_COLUMNS].sum(axis=1, min_count=len(_MEMORY_COLUMNS))
        return table.assign(total_bytes=total)

    table = measure(own.batch_size, 4 * own.batch_size)
    for _ in range(_MAX_GUESSES):
        if (guess := next_size(table, budget, len(own.dataset))) is None:  # type: ignore[arg-type]
            break
        table = pd.concat([table, measure(guess)], ignore_index=True)
    return table.sort_values("batch")


def next_size(table: pd.DataFrame, budget: int, examples: int) -> int | None:
    """Return the next batch size to try, or None if no clearly larger one is expected to fit."""
    fits = table["total_bytes"] <= budget
    known = table.dropna()
    if len(known) < 2:
        return None
    slope, base = np.polyfit(known["batch"], known["total_bytes"], 1)
    predicted = _BUDGET_MARGIN * (budget - base) / max(slope, 1)
    size = int(min(predicted, examples, *(_BACK_OFF * table["batch"][~fits])))
    largest_fitting = max(table["batch"][fits], default=0)
    return size if size > _MIN_GROWTH * largest_fitting else None


def in_words(table: pd.DataFrame | None, budget: int | None) -> str:
    if budget is None:
        return ""
    if table is None:
        return (
            "The largest batch is unknown, because benchlib can't change the batch size of an "
            "IterableDataset, or of a DataLoader that has no batch_size."
        )
    if table["total_bytes"].isna().all():
        return "The largest batch is unknown, because the memory of a step could not be measured."
    fitting = table["batch"][table["total_bytes"] <= budget]
    if fitting.empty:
        return f"None of the batch sizes that were tried fits within {units.size(budget)}."
    return f"The largest batch within {units.size(budget)} is {fitting.max():,}."


def _workload(loop: Loop, size: int, setting: str, change: str) -> Workload:
    dataset: Any = loop.loaders.own.dataset
    indices = RandomSampler(dataset, replacement=True, num_samples=size)
    step = loop.step(change)
    batch = loop.loaders.own.collate_fn([dataset[i] for i in indices])

    def loader_bytes() -> int:
        """Return the memory of the loader's workers and of the batches in their queue."""
        if loop.device != "cpu":
            return 0
        loader = loop.loaders.new(setting, (list(indices) for _ in itertools.count()))
        batches = iter(loader)
        for _ in range(loop.loaders.batches_for_all_workers):
            next(batches)
        of_workers = sum(child.memory_full_info().uss for child in psutil.Process().children())
        queued = 1 + loader.num_workers * (loader.prefetch_factor or 0)
        batch_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(as_plain(batch)))
        return of_workers + queued * batch_bytes

    return Workload(lambda: step(batch), details=lambda: {"loader_bytes": loader_bytes()})
