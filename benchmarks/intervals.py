"""Do the intervals hold? `python benchmarks/intervals.py FILE [REPEATS [OTHER [ROW]]]`, when idle.

It measures planted changes with default settings: in forks and in the caller, on 1 and 2 threads,
idle and loaded. Each answer is appended to FILE, and with 0 repeats it only prints their summary.
OTHER is another checkout, which takes the idle trials and half of the loaded ones too, by turns
with this one. ROW keeps only the trials whose summary row begins with it, such as "1 ms, idle".
A repeat of all rows takes about six minutes.
"""

import contextlib
import itertools
import json
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import checkouts
import pandas as pd
import torch

import benchlib
from benchlib.studies.calibration.load import bursty_load
from benchlib.studies.calibration.workloads import WORKLOADS, planted


class Planted(NamedTuple):
    row: str  # of the summary
    workload: str
    percent: int  # how much more the candidate costs in all


PLANTED = [
    *(Planted("1 ms", workload, percent) for workload in WORKLOADS for percent in (0, 5)),
    *(Planted("uneven", f"every {period}", 10) for period in (5, 10, 50)),
    Planted("30 ms", "long", 10),
]


def workload(name: str, percent: int) -> Callable[[], Any]:
    if name in WORKLOADS:
        return planted(name, percent)
    if name == "long":
        a, units = torch.randn(320, 320), torch.get_num_threads() * 40 * (100 + percent) // 100
        return lambda: [(a @ a)[0, 0].item() for _ in range(units)][-1]
    period = int(name.split()[1])
    usual, slow = planted("compute", 0), planted("compute", percent * period)
    calls = itertools.count(1)
    return lambda: (slow if next(calls) % period == 0 else usual)()


def measure(name: str, percent: int, threads: int, place: str) -> list[Any]:
    def side(candidate: bool) -> Callable[[], Any]:
        return workload(name, percent * candidate)

    # The uneven calls draw from two sets of inputs, so their outputs are not compared.
    options = {"check": name in (*WORKLOADS, "long"), "in_process": place == "caller"}
    cases = benchlib.grid(candidate=[False, True])
    run = benchlib.measure(
        side, cases, compare="candidate", threads=threads, progress=False, **options
    )
    return run.table().iloc[1][["speedup", "speedup_low", "speedup_high", "verdict"]].tolist()


def try_once(ask: checkouts.Ask, version: str, file: Path, *condition: Any) -> None:
    change, threads, place, load = condition
    with bursty_load() if load == "loaded" else contextlib.nullcontext():
        wall_s, answer = ask("measure", change.workload, change.percent, threads, place)
    facts = {"version": version, "threads": threads, "place": place, "load": load, "wall_s": wall_s}
    facts |= dict(zip(("speedup", "low", "high", "verdict"), answer, strict=True))
    with file.open("a") as answers:
        print(json.dumps(change._asdict() | facts), file=answers)


@contextlib.contextmanager
def ready_server(checkout: Path) -> Iterator[checkouts.Ask]:
    with checkouts.server(__file__, checkout) as ask:
        ask("measure", "model", 0, 1, "fork")  # its first measurement imports much
        yield ask


def record(file: Path, repeats: int, other: Path | None, row: str) -> None:
    everything = itertools.product(PLANTED, (1, 2), ("fork", "caller"), ("idle", "loaded"))
    conditions = [each for each in everything if f"{each[0].row}, {each[3]}".startswith(row)]
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(ready_server(checkouts.THIS))
        theirs = stack.enter_context(ready_server(other)) if other else None
        for repeat in range(repeats):
            for condition in random.sample(conditions, len(conditions)):
                try_once(ours, "this", file, *condition)
                if theirs and (condition[3] == "idle" or repeat % 2 == 0):
                    try_once(theirs, "other", file, *condition)


def score(answers: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    truth = 1 / (1 + answers["percent"] / 100)
    scored = answers.assign(
        covers=(answers["low"] <= truth) & (truth <= answers["high"]),
        found=(answers["verdict"] == "slower").astype(float).where(answers["percent"] > 0),
        error=(answers["speedup"] / truth - 1).abs(),
        width=(answers["high"] / answers["low"]) ** 0.5 - 1,
    )
    return scored.groupby(by).agg(
        trials=("covers", "size"),
        covers=("covers", "mean"),
        found=("found", "mean"),
        error_p90=("error", lambda errors: errors.quantile(0.9)),
        half_width=("width", "median"),
        wall_s=("wall_s", "median"),
    )


def main(file: str, repeats: str = "1", other: str = "", row: str = "") -> None:
    if int(repeats):
        record(Path(file), int(repeats), Path(other).resolve() if other else None, row)
    answers = pd.read_json(file, lines=True)
    for by in (
        ["row", "load", "version"],
        ["row", "load", "place", "version"],
        ["row", "load", "threads", "version"],
        ["workload", "place", "version"],
    ):
        print(score(answers, by).round(4).to_string(), end="\n\n")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        checkouts.serve(measure)
    else:
        main(*sys.argv[1:])
