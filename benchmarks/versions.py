"""This checkout beside another: `python benchmarks/versions.py OTHER PART [N]`, when idle.

OTHER is the folder of the other checkout. The two take turns. The parts are:

    xnor       N calls of the 4096² product, from float32 inputs (200)
    sweep      N small cases (1,000)
    precision  N trials of a planted 2%, with precision="1.3%" (120)
    compare    N comparisons of two 1 ms functions, in forks and in the caller (40)
    resnets    N comparisons of two resnet18s at batch 1, in forks and in the caller (16)
    models     N runs of alexnet, vgg11 and resnet18 at batch 1, with eight rounds (2)
    convnets   each one's params/convnets/quick.yaml
    report     each one's quick configs

`intervals.py` takes another checkout too.
"""

import contextlib
import copy
import functools
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd
import torch
from checkouts import THIS, Ask, in_checkout, serve, server

import benchlib
from benchlib.studies import calibration
from benchlib.studies.calibration.load import bursty_load


@functools.cache
def operands() -> torch.Tensor:
    return torch.randn(2, 4096, 4096)


def multiply() -> str:
    from benchlib import binary

    binary.matmul(*operands())
    return binary.kernel()


def measure_small_cases(sides: list[int]) -> tuple[int, float]:
    def work(kind: str, side: int) -> Any:
        a = torch.randn(side, side)
        return {"matmul": lambda: a @ a, "add": lambda: a + a, "sum": a.sum, "exp": a.exp}[kind]

    cases = benchlib.grid(kind=["matmul", "add", "sum", "exp"], side=sides)
    run = benchlib.measure(work, cases, progress=False)
    samples = run.samples()
    return int(run.table().rounds.sum()), (samples.time_s * samples.loops).sum()


def find_planted(fields: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    trial = calibration.comparisons.PlantedComparison(**fields)
    return vars(calibration.ask_benchlib(trial, **settings))


def compare_products(threads: int, in_process: bool) -> tuple[float, bool]:
    side = 380 if threads == 1 else 480
    work = [lambda x: (x @ x).relu().sum() for _ in range(2)]
    options = {"threads": threads, "in_process": in_process, "progress": False}
    found = benchlib.compare(*work, lambda: torch.randn(side, side), **options)
    return (found.high / found.low) ** 0.5 - 1, found.low <= 1 <= found.high


@functools.cache
def two_resnets() -> list[torch.nn.Module]:
    from benchlib import models

    model = models.build("resnet18").eval().requires_grad_(False)
    return [model, copy.deepcopy(model)]


def compare_resnets(threads: int, in_process: bool) -> tuple[float, bool]:
    options = {"threads": threads, "in_process": in_process, "progress": False}
    found = benchlib.compare(*two_resnets(), lambda: torch.randn(1, 3, 224, 224), **options)
    return (found.high / found.low) ** 0.5 - 1, found.low <= 1 <= found.high


def measure_models() -> None:
    from benchlib import models

    def setup(name: str) -> benchlib.Workload:
        return models.inference(models.build(name), models.images(1)[0])

    cases = benchlib.grid(name=["alexnet", "vgg11", "resnet18"])
    benchlib.measure(setup, cases, rounds=8, progress=False)


def take_turns(versions: dict[str, Ask], question: str, count: int) -> None:
    for ask in versions.values():
        ask(question, 1, False)  # its first measurement imports much
    rows = []
    ways = itertools.cycle(itertools.product((1, 2), ("fork", "caller")))
    for threads, place in itertools.islice(ways, count):
        for name, ask in versions.items():
            wall_s, (width, covers) = ask(question, threads, place == "caller")
            rows.append((place, name, wall_s, width, covers))
    table = pd.DataFrame(rows, columns=["place", "version", "wall_s", "half_width", "covers"])
    summary = {"wall_s": "median", "half_width": "median", "covers": "mean"}
    print(table.groupby(["place", "version"]).agg(summary).round(4))


def compare(versions: dict[str, Ask], count: int = 40) -> None:
    take_turns(versions, "compare_products", count)


def resnets(versions: dict[str, Ask], count: int = 16) -> None:
    take_turns(versions, "compare_resnets", count)


def models(versions: dict[str, Ask], count: int = 2) -> None:
    for _ in range(count):
        old, new = (ask("measure_models")[0] for ask in versions.values())
        print(f"{old:.1f} s, then {new:.1f} s: {new / old:.2f} of that")


def xnor(versions: dict[str, Ask], calls: int = 200) -> None:
    times: dict[str, list[float]] = {name: [] for name in versions}
    for _ in range(calls // 4):
        for name, ask in versions.items():
            time.sleep(0.05)  # the other version's threads stop spinning
            kernel = ask("multiply")[1]
            times[name] += [ask("multiply")[0] for _ in range(4)]
    gain = median(old / new for old, new in zip(*times.values(), strict=True))
    old, new = (1e3 * median(seconds) for seconds in times.values())
    print(f"{kernel}: {old:.1f} ms, then {new:.1f} ms; the median pair gains {gain:.2f}×")


def sweep(versions: dict[str, Ask], cases: int = 1000) -> None:
    rows = []
    for ask in versions.values():
        ask("measure_small_cases", [1])
    for first in range(1, min(25, cases // 4) + 1):
        sides = list(range(first, cases // 4 + 1, 25))
        for name, ask in versions.items():
            wall_s, (rounds, timed_s) = ask("measure_small_cases", sides)
            rows.append({"version": name, "wall_s": wall_s, "rounds": rounds, "timed_s": timed_s})
    totals = pd.DataFrame(rows).groupby("version").sum()
    totals.loc["ratio"] = totals.loc["this"] / totals.loc["other"]
    print(totals.round(2))


def precision(versions: dict[str, Ask], count: int = 120) -> None:
    trials = calibration.schedule([*calibration.LOADS], [*calibration.WORKLOADS], [2], count // 6)
    for ask in versions.values():
        ask("find_planted", vars(trials[0]), {"rounds": 1})
    rows, settings = [], {"precision": "1.3%", "rounds": 30}
    for trial in trials:
        for name, ask in versions.items():
            with bursty_load() if trial.load == "loaded" else contextlib.nullcontext():
                wall_s, answer = ask("find_planted", vars(trial), settings)
            rows.append(vars(trial) | answer | {"version": name, "wall_s": wall_s})
    rates = calibration.rates(pd.DataFrame(rows), ["load", "version"]).drop(columns="false_alarms")
    print(rates.round(3).to_string(index=False))


def report(other: Path, pattern: str) -> None:
    seconds = []
    for checkout in (other, THIS):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(checkout / "notebooks", Path(folder, "notebooks"))
            params = shutil.copytree(checkout / "params", Path(folder, "params"))
            start = time.perf_counter()
            command = [
                sys.executable,
                "-m",
                "benchlib",
                "run",
                *sorted(params.glob(f"{pattern}/quick.yaml")),
            ]
            options = in_checkout(checkout) | {"cwd": params}
            subprocess.run(command, check=True, capture_output=True, **options)
            seconds.append(time.perf_counter() - start)
            for file in Path(folder).rglob("convnets/quick/manifest.json"):
                table = benchlib.load(file.parent).table()
                width = ((table.high_s / table.low_s) ** 0.5 - 1).median()
                print(f"convnets: {table.rounds.min()} rounds or more; the median is ±{width:.1%}")
    print(f"{seconds[0]:.0f} s, then {seconds[1]:.0f} s: {seconds[1] / seconds[0]:.2f} of that")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        comparisons = (compare_products, compare_resnets)
        serve(multiply, measure_small_cases, find_planted, measure_models, *comparisons)
    elif sys.argv[2] in ("report", "convnets"):
        report(Path(sys.argv[1]).resolve(), "*" if sys.argv[2] == "report" else "convnets")
    else:
        with (
            server(__file__, Path(sys.argv[1]).resolve()) as theirs,
            server(__file__, THIS) as ours,
        ):
            parts = (xnor, sweep, precision, compare, resnets, models)
            part = {each.__name__: each for each in parts}[sys.argv[2]]
            part({"other": theirs, "this": ours}, *map(int, sys.argv[3:]))
