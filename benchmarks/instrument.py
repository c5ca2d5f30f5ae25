"""Measures the instrument: `python benchmarks/instrument.py [REPEATS]` on an idle machine."""

import statistics
import sys
import time
import timeit
from collections import Counter
from collections.abc import Callable

import torch

import benchlib


def products(count: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """The same product `count` times, so that the true ratio of two of these is known."""

    def work(a: torch.Tensor) -> torch.Tensor:
        for _ in range(count):
            result = a @ a
        return result

    return work


def side_for_a_millisecond() -> int:
    def distance(side: int) -> float:
        a = torch.randn(side, side)
        return abs(min(timeit.repeat(lambda: products(20)(a), number=5, repeat=10)) / 5 - 1e-3)

    return min(range(64, 257, 16), key=distance)


def planted(side: int, count: int, repeats: int) -> None:
    truth = 20 / count
    walls, results = [], []
    for _ in range(repeats):
        start = time.perf_counter()
        results.append(
            benchlib.compare(products(20), products(count), lambda: (torch.randn(side, side),))
        )
        walls.append(time.perf_counter() - start)
    covered = sum(result.low <= truth <= result.high for result in results)
    errors = sorted(abs(result.speedup / truth - 1) for result in results)
    tables = [result.run.table() for result in results]
    print(
        f"{count / 20 - 1:.0%} slower, "
        f"{statistics.median(table['median_s'][0] for table in tables) * 1e3:.2f} ms a call: "
        f"covered {covered}/{repeats}, {dict(Counter(result.verdict for result in results))}, "
        f"error median {statistics.median(errors):.2%} and largest {errors[-1]:.2%}, "
        f"wall median {statistics.median(walls):.2f} s and longest {max(walls):.2f} s, "
        f"moved apart {sum(bool(table['apart'][0]) for table in tables)}"
    )


def empty_function() -> None:
    def nothing() -> None:
        pass

    # In turns, and summed up alike: a shared core runs this loop at two quite different speeds.
    ours, theirs = [], []
    for _ in range(20):
        ours.append(benchlib.measure(lambda: nothing).table()["median_s"][0])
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
        ratios.append((compared["median_s"] / alone["median_s"]).tolist())
    for library, found in zip(("torch", "numpy"), zip(*ratios, strict=True), strict=True):
        print(
            f"384×384 in {library}, compared over alone: median {statistics.median(found):.2f}, "
            f"{min(found):.2f} to {max(found):.2f}"
        )


if __name__ == "__main__":
    empty_function()
    torch_against_numpy()
    side = side_for_a_millisecond()
    for count in (20, 21):
        planted(side, count, repeats=int(sys.argv[1]) if sys.argv[1:] else 40)
