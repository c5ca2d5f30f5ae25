"""Whether intervals hold for the caller's own tensors: `python benchmarks/captured.py [TRIALS]`.

Each trial compares equal work on two copies of the same data, so the true speed-up is 1, and only
their luck in memory differs. Rounds that kept one layout would take that luck for a result.
"Unmoved" keeps the layout, as for memory that no round can move, and shows the allowance for it.
"""

import contextlib
import copy
import itertools
import math
import sys
from collections.abc import Callable
from statistics import fmean, median
from typing import Any
from unittest import mock

import torch

import benchlib
from benchlib.values import new_buffers

Pair = list[Callable[[], Any]]


def sums() -> Pair:
    return [torch.ones(12_000_000).sum for _ in range(2)]


def mlps() -> Pair:
    layers = [part for _ in range(3) for part in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
    model, x = torch.nn.Sequential(*layers).requires_grad_(False), torch.randn(16, 1024)
    return [lambda each=each: each(x) for each in (model, copy.deepcopy(model))]


def compare(make: Callable[[], Pair], way: str) -> benchlib.Comparison:
    unmoved = mock.patch.object(new_buffers, "_SHARE_OF_FREE_MEMORY", 0)
    with unmoved if way == "unmoved" else contextlib.nullcontext():
        return benchlib.compare(*make(), progress=False, in_process=way != "forked")


def main(trials: int) -> None:
    ways = itertools.product((sums, mlps), ("forked", "in the caller", "unmoved"))
    found: dict[Any, list[tuple[float, float, float]]] = {way: [] for way in ways}
    for trial, (make, way) in itertools.product(range(trials), found):
        if way != "unmoved" or trial % 4 == 0:
            result = compare(make, way)
            found[make, way].append((result.low, result.speedup, result.high))
    for (make, way), rows in found.items():
        covered = sum(low <= 1 <= high for low, _, high in rows)
        width = median(high - low for low, _, high in rows) / 2
        error = math.sqrt(fmean(math.log(value) ** 2 for _, value, _ in rows))
        print(
            f"{make.__name__}, {way}: {covered} of {len(rows)} intervals hold 1; "
            f"the median one is ±{width:.1%}; the speed-ups scatter by {error:.1%}"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
