"""What the checks cost, and how often they err.

`python benchmarks/checks.py OTHER`, with the folder of another version's checkout, times `compare`
in both versions by turns.

`python benchmarks/checks.py corpus [kernels|networks|backward]` counts the honest pairs that are
accused, and the wrong ones that agree. For another version's counts, put its checkout on
PYTHONPATH. The networks need transformers and ONNX Runtime. Each part takes a few minutes.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from statistics import median

import backward_pairs
import pairs
import torch

import benchlib

PAIRS = 40
PARTS = {
    "kernels": pairs.kernels,
    "networks": pairs.networks,
    "backward": backward_pairs.everything,
}


def work(x: torch.Tensor, units: int = 100) -> torch.Tensor:
    for _ in range(units):
        y = x @ x
    return y


def serve() -> None:
    """Prints the wall time of one comparison of two 1 ms functions, for each line of input."""
    for _ in sys.stdin:
        start = time.perf_counter()
        benchlib.compare(work, work, lambda: torch.randn(80, 80), progress=False)
        print(time.perf_counter() - start, flush=True)


def wall_times(other: str, empty_folder: str) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, os.path.realpath(__file__), "--serve"]
    servers = [
        subprocess.Popen(command, cwd=empty_folder, env=os.environ | variables, **pipes)
        for variables in ({"PYTHONPATH": os.path.realpath(other)}, {})
    ]

    def ask(server: subprocess.Popen) -> float:
        print(file=server.stdin)
        return float(server.stdout.readline())

    # The first comparison also starts the template.
    walls = [[ask(server) for server in servers] for _ in range(PAIRS + 1)][1:]
    for server in servers:
        server.communicate()
    theirs, ours = map(median, zip(*walls, strict=True))
    added = median(new / old for old, new in walls) - 1
    print(f"{ours:.2f} s against {theirs:.2f} s; the median pair differs by {added:+.0%}")


def corpus(parts: list[str]) -> None:
    counts: Counter[tuple[bool, str]] = Counter()
    for backward, pair in ((part == "backward", pair) for part in parts for pair in PARTS[part]()):
        settings = {"backward": True} if backward else {}  # older versions lack this setting
        try:
            result = benchlib.compare(*pair[2:], rounds=1, seconds=0.01, progress=False, **settings)
            answer = repr(result)
        except (RuntimeError, ValueError) as error:
            answer = f"failed: {error}"
        outcome = next(
            (w for w in ("mismatch", "would have passed", "agree") if w in answer), "failed"
        )
        counts[pair.is_honest, outcome] += 1
        if outcome != ("agree" if pair.is_honest else "mismatch"):
            print(
                f"{'Honest' if pair.is_honest else 'Wrong'}, {pair.name}: {answer[:300]}",
                flush=True,
            )
    for (is_honest, outcome), count in sorted(counts.items()):
        print(f"{'honest' if is_honest else 'wrong'}, {outcome}: {count}")


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    elif sys.argv[1:2] == ["corpus"]:
        corpus(sys.argv[2:] or list(PARTS))
    else:
        with tempfile.TemporaryDirectory() as folder:
            wall_times(sys.argv[1], folder)
