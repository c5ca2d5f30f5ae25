"""What the checks cost, and how small a hidden switch they see: `python benchmarks/checks.py`.

It uses only released functions, so `PYTHONPATH` can point it at another version.
"""

import sys
import time
from statistics import median

import numpy as np
import torch

import benchlib

REPEATS = 12


def work(x: torch.Tensor, units: int = 100) -> torch.Tensor:
    for _ in range(units):
        y = x @ x
    return y


def with_hidden_switch(units: int) -> object:
    np.hidden_switch, x = units, torch.randn(80, 80)
    return lambda: work(x, np.hidden_switch)


def wall_time() -> None:
    times, apart = [], 0
    for _ in range(REPEATS + 1):
        start = time.perf_counter()
        result = benchlib.compare(work, work, lambda: torch.randn(80, 80), progress=False)
        times.append(time.perf_counter() - start)
        apart += bool(result.run.table().apart[0])
    call_ms = 1e3 * result.run.table().median_s[0]
    # The first comparison also starts the template.
    print(f"compare on {call_ms:.1f} ms calls: {median(times[1:]):.2f} s, {apart} times apart")


def hidden_switches() -> None:
    for percent in (1, 10, 15, 25):
        cases = benchlib.grid(units=[100, 100 + percent])
        options = {"compare": "units", "rounds": 1, "seconds": 0.05, "progress": False}
        runs = [benchlib.measure(with_hidden_switch, cases, **options) for _ in range(2 * REPEATS)]
        caught = sum(bool(run.table().apart[0]) for run in runs)
        print(f"a hidden switch of {percent}%: apart in {caught} of {len(runs)}")


if __name__ == "__main__":
    wall_time()
    if "--time-only" not in sys.argv:
        hidden_switches()
