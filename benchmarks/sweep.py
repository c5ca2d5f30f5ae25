"""A large sweep's time, and its overhead: `python benchmarks/sweep.py [CASES]`, when idle."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import benchlib
from benchlib.calls.stopwatch import Stopwatch


def main(count: int, scratch: Path) -> None:
    def work(kind: str, side: int) -> Callable[[], object]:
        # Each worker logs the time of its calls, in the pilot and the warm-up too.
        log, loop = os.open(scratch / "inside", os.O_WRONLY | os.O_APPEND), Stopwatch.sample

        def logged(watch: Stopwatch, loops: int) -> list[float]:
            sample = loop(watch, loops)
            os.write(log, b"%r\n" % (loops * sum(sample)))
            return sample

        Stopwatch.sample = logged
        a = torch.randn(side, side)
        return {"matmul": lambda: a @ a, "add": lambda: a + a, "sum": a.sum, "exp": a.exp}[kind]

    (scratch / "inside").touch()
    cases = benchlib.grid(kind=["matmul", "add", "sum", "exp"], side=range(1, count // 4 + 1))
    start = time.perf_counter()
    run = benchlib.measure(work, cases, out=scratch / "run", progress=False)
    wall = time.perf_counter() - start
    inside = sum(map(float, (scratch / "inside").read_text().split()))
    samples = run.samples()
    kept = (samples.time_s * samples.loops).sum()
    print(
        f"{run}: {wall:.0f} s, {inside / wall:.1%} in the workloads, {kept / wall:.1%} in samples"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]) if sys.argv[1:] else 1000, Path(folder))
