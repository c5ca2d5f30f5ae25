"""How often `benchlib diff` is wrong: `python benchmarks/gate.py DIR [THREADS]`.

Measures 21 runs of 100 cases into DIR, when idle. Every second run has one case, another each time,
with 30% more work. Runs that are already there are used again.
"""

import random
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

import benchlib
from benchlib.timing.analysis.diff import diff

PAIRS = 10
CASES = benchlib.grid(kind=["matmul", "add", "sum", "exp", "mlp"], side=range(32, 192, 8))


def suite(slowed: dict[str, object] | None) -> Callable[..., Callable[[], None]]:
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


def main(root: Path, threads: int) -> None:
    def run(name: str, slowed: dict[str, object] | None = None) -> dict[str, benchlib.Run]:
        if not (root / name).exists():
            options = {"threads": threads, "rounds": 16, "seconds": 0.08, "progress": False}
            benchlib.measure(suite(slowed), CASES, out=root / name, **options)
        return {"": benchlib.load(root / name)}

    old, alarms, found, drifts = run("same-0"), 0, 0, []
    for pair, case in enumerate(random.Random(0).sample(CASES, PAIRS), 1):
        changes = diff(old, run(f"slowed-{pair}", case)).cases
        (planted,) = [change for change in changes if case.items() <= change.axes.items()]
        unchanged = diff(old, new := run(f"same-{pair}"))
        found, alarms = found + (planted.verdict == "slower"), alarms + unchanged.failed
        drifts.append(median(c.new_s / c.old_s for c in unchanged.cases) - 1)
        print(
            f"{case}: {planted.verdict}, {planted.change:+.0%} "
            f"[{planted.change_low:+.0%}, {planted.change_high:+.0%}]; unchanged pair "
            f"{'fails' if unchanged.failed else 'passes'}, its raw times {drifts[-1]:+.0%}",
            flush=True,
        )
        old = new
    print(f"False alarms: {alarms} of {PAIRS}. Found and named: {found} of {PAIRS}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1)
