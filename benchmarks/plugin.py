"""Runs the pytest plug-in's 3% gate on a library with ten benchmarks, on one thread.

The trials take turns: in one, a commit gives one benchmark 6% more work, and in the next, a commit
changes no speed. It also reports how the unchanged benchmarks scatter, and how often their
intervals hold. Usage: python benchmarks/plugin.py [TRIALS]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median, pstdev

import benchlib

# By name: the function's argument, and the work of which it does 50 steps.
WORK = {
    "product": ("torch.randn(96, 96)", "x @ x"),
    "softmax": ("torch.randn(64, 256)", "x.softmax(-1)"),
    "layer_norm": ("torch.randn(64, 512)", "F.layer_norm(x, (512,))"),
    "convolution": ("torch.randn(4, 4, 16, 16)", "F.conv2d(x, x)"),
    "attention": ("torch.randn(1, 2, 32, 32)", "F.scaled_dot_product_attention(x, x, x)"),
    "small_sum": ("torch.randn(16)", "(x + 1).sum()"),
    "large_sum": ("torch.randn(500_000)", "x.sum()"),
    "numpy_sort": ("np.random.rand(5000)", "np.sort(x)"),
    "word_count": ("[str(random.randrange(99)) for _ in range(500)]", "collections.Counter(x)"),
    "python_loop": ("list(range(500))", "[item * 2 + 1 for item in x]"),
}
IMPORTS = "import collections, random, torch\nimport numpy as np\nimport torch.nn.functional as F\n"


def library(slower: str = "", addition: str = "") -> str:
    functions = [
        f"def {name}(x):\n    for _ in range({53 if name == slower else 50}):\n"
        f"        result = {step}\n    return result\n"
        for name, (_, step) in WORK.items()
    ]
    return "\n".join([IMPORTS, addition, *functions])


def make_repository(folder: Path) -> None:
    tests = [
        f"def test_{name}(benchmark):\n    benchmark(mylib.{name}, {argument})\n"
        for name, (argument, _) in WORK.items()
    ]
    (folder / "test_speed.py").write_text("\n".join([IMPORTS, "import mylib", *tests]))
    (folder / "mylib.py").write_text(library())
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"]
    for command in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "first"]):
        subprocess.run(["git", *identity, *command], cwd=folder, check=True)


def trial(folder: Path, number: int, changes: list[tuple[float, bool]]) -> tuple[bool, float]:
    """Returns whether the gate was right, and its wall time."""
    slower = "" if number % 2 else list(WORK)[number // 2 % len(WORK)]
    helpers = (f"def helper_{index}():\n    return {index}\n" for index in range(number + 1))
    (folder / "mylib.py").write_text(library(slower, "\n".join(helpers)))
    out = folder / f"out-{number}"
    options = ["--benchmark-against=main", "--benchmark-fail-over=3", f"--benchmark-out={out}"]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
    )
    wall_s = time.perf_counter() - start

    rows = [line.split(" | ") for line in (out / "summary.md").read_text("utf-8").splitlines()]
    outcomes = {row[0].removeprefix("| test_"): row[1] for row in rows if "| test_" in row[0]}
    failing = {name: outcome for name, outcome in outcomes.items() if outcome != "within"}
    is_right = failing == ({slower: "slower"} if slower else {}) and done.returncode == bool(slower)
    table = benchlib.load(out).table().query("environment == 'current'")
    for row in table[~table.benchmark.str.endswith(f"test_{slower}")].itertuples():
        changes.append((1 / row.speedup - 1, row.speedup_low <= 1 <= row.speedup_high))
    shown = " ".join(f"{1 / row.speedup - 1:+.1%}/{row.rounds}" for row in table.itertuples())
    print(f"{slower or 'harmless'}: {failing or 'passed'}, {wall_s:.0f} s; {shown}", flush=True)
    return is_right, wall_s


if __name__ == "__main__":
    unchanged: list[tuple[float, bool]] = []
    with tempfile.TemporaryDirectory() as name:
        make_repository(Path(name))
        count = int(sys.argv[1]) if sys.argv[1:] else 40
        trials = [trial(Path(name), number, unchanged) for number in range(count)]
    for kind, own in (("6% slower", trials[::2]), ("harmless", trials[1::2])):
        right, walls = zip(*own, strict=True)
        times = f"median {median(walls):.0f} s, longest {max(walls):.0f} s"
        print(f"{kind}: right in {sum(right)} of {len(own)}; {times}")
    errors, covered = zip(*unchanged, strict=True)
    print(f"The mean change of the unchanged benchmarks is {fmean(errors):+.2%}.")
    print(f"Unchanged benchmarks scatter by {pstdev(errors):.2%}; {fmean(covered):.0%} cover 0.")
