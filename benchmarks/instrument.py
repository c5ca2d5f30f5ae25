"""Measures the instrument: `python benchmarks/instrument.py` on an idle machine."""

import statistics
import timeit
from collections.abc import Callable

import torch

import benchlib


def empty_function() -> None:
    def nothing() -> None:
        pass

    # In turns, and summed up alike: a shared core runs this loop at two quite different speeds.
    ours, theirs = [], []
    for _ in range(10):
        ours.append(benchlib.measure(lambda: nothing).table()["mean_s"][0])
        theirs += (seconds / 10**6 for seconds in timeit.repeat(nothing, number=10**6, repeat=8))
    mean_ns = [statistics.geometric_mean(times) * 1e9 for times in (ours, theirs)]
    print("empty function: {:.1f} ns, and {:.1f} ns by timeit".format(*mean_ns))


def torch_against_numpy() -> None:
    """In one process, each library's idle threads would slow the other several times over."""

    def product(library: str) -> Callable[[], object]:
        a = torch.randn(384, 384)
        operand = a if library == "torch" else a.numpy()
        return lambda: operand @ operand

    cases = benchlib.grid(library=["torch", "numpy"])
    ratios = []
    for _ in range(10):
        compared = benchlib.measure(product, cases, compare="library", progress=False).table()
        alone = benchlib.measure(product, cases, progress=False).table()
        ratios.append((compared["mean_s"] / alone["mean_s"]).tolist())
    for library, found in zip(("torch", "numpy"), zip(*ratios, strict=True), strict=True):
        print(
            f"384×384 in {library}, compared over alone: median {statistics.median(found):.2f}, "
            f"{min(found):.2f} to {max(found):.2f}"
        )


if __name__ == "__main__":
    empty_function()
    torch_against_numpy()
