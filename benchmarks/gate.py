"""How often `benchlib diff` is wrong: `python benchmarks/gate.py DIR [THREADS]`.

Measures 11 runs of 100 cases into DIR, when idle. In each run another case has 30% more work, and
each run is set against the one before. Runs that are already there are used again.
"""

import random
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

import benchlib
from benchlib.report.diff import table
from benchlib.results.diff import diff

CASES = benchlib.grid(kind=["matmul", "add", "sum", "exp", "mlp"], side=range(32, 192, 8))
SLOWED = random.Random(0).sample(CASES, 11)  # one in each run


def suite(slowed: dict[str, object]) -> Callable[..., Callable[[], None]]:
    def work(kind: str, side: int) -> Callable[[], None]:
        a, (large, out) = torch.randn(side, side), torch.randn(2, 4 * side, 4 * side)
        layers = [torch.nn.Linear(side, side), torch.nn.ReLU(), torch.nn.Linear(side, side)]
        network, batch = torch.nn.Sequential(*layers).requires_grad_(False), a[:8]
        once = {
            "matmul": lambda: a @ a,
            "add": lambda: torch.add(large, large, out=out),
            "sum": large.sum,
            "exp": a.exp,
            "mlp": lambda: network(batch),
        }[kind]
        repeats = range(13 if slowed == {"kind": kind, "side": side} else 10)

        def call() -> None:
            for _ in repeats:
                once()

        return call

    return work


def record(root: Path, threads: int) -> list[benchlib.Run]:
    options = {"threads": threads, "rounds": 16, "seconds": 0.08, "progress": False}
    for number, slowed in enumerate(SLOWED):
        if not (root / str(number)).exists():
            benchlib.measure(suite(slowed), CASES, out=root / str(number), **options)
    return [benchlib.load(root / str(number)) for number in range(len(SLOWED))]


def main(root: Path, threads: int) -> None:
    runs, first, found, alarms = record(root, threads), 0, 0, 0
    for old, new, slowed in zip(runs, runs[1:], SLOWED[1:], strict=False):
        rows = table(diff({"": old}, {"": new}))
        is_planted = (rows["kind"] == slowed["kind"]) & (rows["side"] == slowed["side"])
        planted = rows[is_planted].iloc[0]
        first += bool(is_planted[0])
        found += planted["verdict"] == "slower"
        alarms += (rows[~is_planted]["verdict"] == "slower").any()
        print(
            f"{slowed}: row {planted.name + 1}, {planted['verdict']}, {planted['change']:+.0%} "
            f"[{planted['change_low']:+.0%}, {planted['change_high']:+.0%}]; the typical raw time "
            f"moved by {median(rows['new_s'] / rows['old_s']) - 1:+.0%}, and "
            f"{rows['unjudged'].sum()} cases are unjudged"
        )
    print(
        f"Of {len(runs) - 1} pairs, the case is named first in {first} and called slower in "
        f"{found}. Another case is called slower in {alarms}."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1)
