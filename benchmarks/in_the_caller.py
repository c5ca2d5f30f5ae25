"""What it costs to protect the caller's objects: `python benchmarks/in_the_caller.py`. Linux only.

Each case runs without forks in a new Python. It prints the wait, the most memory that was added,
and the bytes that were written to files.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

import benchlib
from benchlib.machine.memory import status_bytes

GIB = 1 << 30


def large_model() -> tuple[torch.nn.Module, torch.Tensor]:
    layers = [torch.nn.Linear(4096, 4096, bias=False) for _ in range(16)]
    return torch.nn.Sequential(*layers).requires_grad_(False), torch.randn(1, 4096)


def compare_1_gib() -> Callable[[], Any]:
    model, x = large_model()
    return lambda: benchlib.compare(lambda: model(x), lambda: model(x) * 1)


def measure_1_gib() -> Callable[[], Any]:
    model, x = large_model()
    return lambda: benchlib.measure(
        lambda n: lambda: model(x.expand(n, -1)), benchlib.grid(n=[1, 2])
    )


def beside(held: Any) -> Callable[[], Any]:
    x = torch.randn(1000)
    return lambda: benchlib.compare(lambda: x * len(held), lambda: x.mul(len(held)))


CASES = {
    "compare, a model of 1 GiB": compare_1_gib,
    "measure, a model of 1 GiB": measure_1_gib,
    "nothing else in reach": lambda: beside([1]),
    "a dict of 100,000 lists in reach": lambda: beside({n: [n] * 9 for n in range(100_000)}),
    "100,000 tensors in reach": lambda: beside([torch.ones(9) for _ in range(100_000)]),
    "more than the free memory in reach": lambda: beside(
        [
            torch.empty(GIB, dtype=torch.uint8)
            for _ in range(psutil.virtual_memory().total // GIB + 1)
        ]
    ),
}


def try_case(name: str) -> None:
    benchlib.compare(int, int, rounds=1, seconds=0.001)  # this imports what is needed
    run, process = CASES[name](), psutil.Process()
    Path("/proc/self/clear_refs").write_text("5")
    start, held, written = (
        time.monotonic(),
        status_bytes("VmRSS"),
        process.io_counters().write_chars,
    )
    run()
    print(
        f"{name}: {time.monotonic() - start:.1f} s, "
        f"{(status_bytes('VmHWM') - held) / GIB:.2f} GiB added, "
        f"{(process.io_counters().write_chars - written) / 1e6:.1f} MB written"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        try_case(sys.argv[1])
    else:
        for case in CASES:
            command = [sys.executable, __file__, case]
            subprocess.run(command, env=os.environ | {"BENCHLIB_FORK": "0"}, check=True)
