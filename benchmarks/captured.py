"""Whether intervals hold for the caller's own tensors: `python benchmarks/captured.py [TRIALS]`.

Each trial sums two equal rings of 48 MB, so the true speed-up is 1, and only their luck in memory
differs. Rounds that kept one layout would take that luck for a result.
"""

import contextlib
import itertools
import sys
import warnings
from collections.abc import Callable
from statistics import median

import torch

import benchlib
from benchlib.calibration.load import bursty_load

WAYS = {
    "idle": (contextlib.nullcontext, {}),
    "loaded": (bursty_load, {}),
    "idle, in_process": (contextlib.nullcontext, {"in_process": True}),
}


def ring_sums() -> Callable[[], torch.Tensor]:
    ring = torch.ones(5, 100, 24_000)
    parts = itertools.cycle(range(5))

    def call() -> torch.Tensor:
        for block in ring[next(parts)]:
            result = block.sum()
        return result

    return call


def main(trials: int) -> None:
    warnings.filterwarnings("ignore", "With in_process")
    ends: dict[str, list[tuple[float, float]]] = {way: [] for way in WAYS}
    for _, (way, (load, settings)) in itertools.product(range(trials), WAYS.items()):
        with load():
            result = benchlib.compare(ring_sums(), ring_sums(), progress=False, **settings)
        ends[way].append((result.low, result.high))
    for way, intervals in ends.items():
        covered = sum(low <= 1 <= high for low, high in intervals)
        width = median(high - low for low, high in intervals) / 2
        print(f"{way}: {covered} of {trials} intervals hold 1; the median one is ±{width:.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 40)
