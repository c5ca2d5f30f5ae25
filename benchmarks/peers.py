"""benchlib and its peers on the same planted slowdowns: `python benchmarks/peers.py DIR [REPEATS]`.

Needs the `peers` extra and an idle machine. A repeat takes a minute.
Answers in DIR are used again.
"""

import contextlib
import io
import json
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import pyperf
import pytest
import torch
from torch.utils.benchmark import Timer

from benchlib.studies import calibration
from benchlib.studies.calibration import LOADS, WORKLOADS, Answer, PlantedComparison, planted

WALL_S = 1.8  # no less than benchlib takes with its defaults
HALFWAY = 1.025  # for tools that give no verdict: between no change and the planted 5%

PYTEST_FILE = """
import os, pytest
from benchlib.studies.calibration import planted

@pytest.mark.parametrize("candidate", [0, 1])
def test_call(benchmark, candidate):
    workload, percent = os.environ["PLANTED"].split()
    benchmark(planted(workload, candidate * int(percent)))
"""
PYPERF_FILE = """
import os, pyperf
runner = pyperf.Runner()
call = int
if runner.parse_args().worker:  # the manager is spared the import of torch
    from benchlib.studies.calibration import planted
    workload, percent = os.environ["PLANTED"].split()
    call = planted(workload, int(percent))
runner.bench_func("call", call)
"""


def judged(ratio: float) -> Answer:
    return Answer(ratio, "slower" if ratio > HALFWAY else "faster" if ratio < 1 / HALFWAY else "")


def ask_timer(trial: PlantedComparison) -> Answer:
    def median(percent: int) -> float:
        names = {"call": planted(trial.workload, percent)}
        timer = Timer("call()", globals=names, num_threads=torch.get_num_threads())
        return timer.blocked_autorange(min_run_time=WALL_S / 2).median

    before = median(0)
    return judged(median(trial.percent) / before)


def ask_pytest(scratch: Path, statistic: str, trial: PlantedComparison) -> Answer:
    """In this process, which spares it the imports. One run serves both statistics."""
    results = scratch / f"{'-'.join(map(str, vars(trial).values()))}.json"
    if not results.exists():
        os.environ["PLANTED"] = f"{trial.workload} {trial.percent}"
        options = [f"--benchmark-max-time={WALL_S / 2}", f"--benchmark-json={results}"]
        options += ["--benchmark-warmup=on", "--benchmark-warmup-iterations=10"]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            pytest.main([str(scratch / "test_call.py"), "-q", "-p", "no:cacheprovider", *options])
    before, after = (b["stats"][statistic] for b in json.loads(results.read_text())["benchmarks"])
    return judged(after / before)


def ask_pyperf(scratch: Path, trial: PlantedComparison) -> Answer:
    """Its least: one worker a side, since each must import torch. Its default is twenty."""
    files = [scratch / "before.json", scratch / "after.json"]
    for percent, file in zip((0, trial.percent), files, strict=True):
        file.unlink(missing_ok=True)
        options = ["-p1", "-n4", "-w1", "-l64", "--inherit-environ=PLANTED,PYTHONPATH", "-o", file]
        subprocess.run(
            [sys.executable, scratch / "bench.py", *options], check=True, capture_output=True,
            env=os.environ | {"PLANTED": f"{trial.workload} {percent}"},
        )  # fmt: skip
    said = subprocess.check_output(
        [sys.executable, "-m", "pyperf", "compare_to", *files], text=True
    )
    before, after = (pyperf.Benchmark.load(str(file)).mean() for file in files)
    return Answer(after / before, next((w for w in ("slower", "faster") if w in said), ""))


def main(root: Path, repeats: int, scratch: Path) -> None:
    (scratch / "test_call.py").write_text(PYTEST_FILE)
    (scratch / "bench.py").write_text(PYPERF_FILE)
    # Each tool, with its planted percentages and the share of the repeats that it gets.
    tools = {
        "benchlib": (calibration.ask_benchlib, [0, 5], 1),
        "Timer": (ask_timer, [0, 5], 0.5),
        "pytest-benchmark, median": (partial(ask_pytest, scratch, "median"), [0, 5], 0.5),
        "pytest-benchmark, min": (partial(ask_pytest, scratch, "min"), [0, 5], 0.5),
        "pyperf": (partial(ask_pyperf, scratch), [0, 5], 0.1),
    }
    calibration.ask_benchlib(
        PlantedComparison("idle", "model", 0, 0), rounds=1
    )  # starts the template
    answers = {}
    for done in range(2, repeats + 1, 2):  # in turns, so that all meet the same machine
        for tool, (ask, percents, share) in tools.items():
            trials = calibration.schedule(
                [*LOADS],
                [*WORKLOADS],
                percents,
                math.ceil(done * share),
            )
            found = calibration.conduct(trials, ask, root / tool, {}, resume=True)
            answers[tool] = found.assign(tool=tool)
    answers["pytest-benchmark, min"]["wall_s"] = answers["pytest-benchmark, median"]["wall_s"]
    every = pd.concat(answers.values())
    for rows, by in ((every, "tool"), (every[every.tool.str.startswith("benchlib")], "workload")):
        keys = list(dict.fromkeys(["load", "tool", by]))
        print(calibration.rates(rows, keys).round(4).to_string(index=False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 34, Path(folder))
