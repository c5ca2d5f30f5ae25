"""This version beside another: `python benchmarks/versions.py OTHER PART [N]`, when idle.

OTHER is the folder of the other version's checkout. The two take turns. The parts are:

    xnor      N calls of the 4096² product, from float32 inputs (200)
    sweep     N small cases (1,000)
    planted   N trials of a planted 2%, and a tenth as many of 1% (420, which take over an hour)
    report    the other version's quick configs
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd

from benchlib import calibration
from benchlib.calibration.load import bursty_load

THIS = Path(__file__).resolve().parents[1]
# What each version is asked, to find a change of 2%, and of 1%.
SETTINGS = {
    "other": {2: {"seconds": 1}, 1: {"seconds": 4}},
    "this": {2: {"precision": "1.3%", "rounds": 30}, 1: {"precision": "0.7%", "rounds": 60}},
}

SERVER = """
import json, sys, time, torch, benchlib
from benchlib import calibration

def xnor(operands=[]):
    from benchlib import binary
    operands[:] = operands or torch.randn(2, 4096, 4096)
    binary.matmul(*operands)
    return binary.kernel()

def work(kind, side):
    a = torch.randn(side, side)
    return {"matmul": lambda: a @ a, "add": lambda: a + a, "sum": a.sum, "exp": a.exp}[kind]

def sweep(sides):
    cases = benchlib.grid(kind=["matmul", "add", "sum", "exp"], side=sides)
    run = benchlib.measure(work, cases, progress=False)
    samples = run.samples()
    return int(run.table().rounds.sum()), (samples.time_s * samples.loops).sum()

def planted(trial, settings):
    return vars(calibration.ask_benchlib(calibration.Trial(**trial), **settings))

for line in sys.stdin:
    name, *arguments = json.loads(line)
    start = time.perf_counter()
    result = globals()[name](*arguments)
    print(json.dumps([time.perf_counter() - start, result]), flush=True)
"""

Ask = Callable[..., tuple[float, Any]]  # runs a function of SERVER; gives its seconds and result


def in_checkout(checkout: Path) -> dict[str, Any]:
    """The working folder is another, since workers leave that out of their search path."""
    variables = os.environ | {"PYTHONPATH": str(checkout)}
    return {"cwd": checkout / "params", "env": variables, "text": True}


@contextlib.contextmanager
def server(checkout: Path) -> Iterator[Ask]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(command, **pipes, **in_checkout(checkout)) as process:

        def ask(*request: Any) -> tuple[float, Any]:
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def xnor(versions: dict[str, Ask], calls: int = 200) -> None:
    times: dict[str, list[float]] = {name: [] for name in versions}
    for _ in range(calls // 4):
        for name, ask in versions.items():
            time.sleep(0.05)  # the other version's threads stop spinning
            kernel = ask("xnor")[1]
            times[name] += [ask("xnor")[0] for _ in range(4)]
    gain = median(old / new for old, new in zip(*times.values(), strict=True))
    old, new = (1e3 * median(seconds) for seconds in times.values())
    print(f"{kernel}: {old:.1f} ms, then {new:.1f} ms; the median pair gains {gain:.2f}×")


def sweep(versions: dict[str, Ask], cases: int = 1000) -> None:
    rows = []
    for ask in versions.values():
        ask("sweep", [1])
    for first in range(1, 26):
        for name, ask in versions.items():
            wall_s, (rounds, timed_s) = ask("sweep", list(range(first, cases // 4 + 1, 25)))
            rows.append({"version": name, "wall_s": wall_s, "rounds": rounds, "timed_s": timed_s})
    totals = pd.DataFrame(rows).groupby("version").sum()
    totals.loc["ratio"] = totals.loc["this"] / totals.loc["other"]
    print(totals.round(2))


def planted(versions: dict[str, Ask], count: int = 420) -> None:
    kinds = [*calibration.LOADS], [*calibration.WORKLOADS]
    trials = calibration.schedule(*kinds, [2], count // 6)
    trials += calibration.schedule(*kinds, [1], count // 60)
    for ask in versions.values():
        ask("planted", vars(trials[0]), {"rounds": 1})
    rows = []
    for trial in trials:
        # The other version's time is all that is needed of it, which varies less than a rate.
        for name in versions if trial.repeat % 3 == 0 else ["this"]:
            settings = SETTINGS[name][trial.percent]
            with bursty_load() if trial.load == "loaded" else contextlib.nullcontext():
                wall_s, answer = versions[name]("planted", vars(trial), settings)
            if trial.percent == 1:  # a verdict needs an estimate of over 1%
                answer["verdict"] = "slower" if answer["low"] > 1 else ""
            rows.append(vars(trial) | answer | {"version": name, "wall_s": wall_s})
    for by in (["percent", "load", "version"], ["percent", "load", "workload", "version"]):
        rates = calibration.rates(pd.DataFrame(rows), by).drop(columns="false_alarms")
        print(rates.round(3).to_string(index=False))


def report(other: Path) -> None:
    configs = sorted(f"{path.parent.name}/quick.yaml" for path in other.glob("params/*/quick.yaml"))
    seconds = []
    for checkout in (other, THIS):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(checkout / "notebooks", Path(folder, "notebooks"))
            params = shutil.copytree(other / "params", Path(folder, "params"))
            if checkout == THIS:  # the first version has no such cases
                with (params / "calibration/quick.yaml").open("a") as config:
                    config.write("tricks: false\n")
            start = time.perf_counter()
            command = [sys.executable, "-m", "benchlib", "run", *configs]
            options = in_checkout(checkout) | {"cwd": params}
            subprocess.run(command, check=True, capture_output=True, **options)
            seconds.append(time.perf_counter() - start)
    print(f"{seconds[0]:.0f} s, then {seconds[1]:.0f} s: {seconds[1] / seconds[0]:.2f} of that")


if __name__ == "__main__":
    other, part = Path(sys.argv[1]).resolve(), sys.argv[2]
    if part == "report":
        report(other)
    else:
        with server(other) as theirs, server(THIS) as ours:
            function = {"xnor": xnor, "sweep": sweep, "planted": planted}[part]
            function({"other": theirs, "this": ours}, *map(int, sys.argv[3:]))
