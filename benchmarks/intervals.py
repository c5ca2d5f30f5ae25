"""Do the intervals hold? `python benchmarks/intervals.py DIR [REPEATS [OTHER]]`, when idle.

It measures planted changes with default settings, on 1 and 2 threads, idle and loaded, and keeps
the runs in DIR, where `rules.py` can replay them. Runs that are already there are used again.
The default of five repeats takes half an hour. OTHER is another checkout, for its wait and its
sharpness: it takes half of the trials with even calls too.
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
from benchlib.calibration.load import bursty_load
from benchlib.calibration.workloads import WORKLOADS, planted


class Planted(NamedTuple):
    row: str  # of the summary
    workload: str
    percent: int  # how much more the candidate costs in all


PLANTED = [
    *(Planted("1 ms", workload, percent) for workload in WORKLOADS for percent in (0, 5)),
    *(Planted("uneven", f"every {period}", 10) for period in (5, 10, 50) * 2),
    Planted("at random", "at random", 100),
    *[Planted("30 ms", "long", 10)] * 5,
]


def workload(name: str, percent: int) -> Callable[[], Any]:
    if name in WORKLOADS:
        return planted(name, percent)
    if name == "long":
        a, units = torch.randn(320, 320), torch.get_num_threads() * 40 * (100 + percent) // 100
        return lambda: [(a @ a)[0, 0].item() for _ in range(units)][-1]
    period = 20 if name == "at random" else int(name.split()[1])
    usual, slow = planted("compute", 0), planted("compute", percent * period)
    calls, rng = itertools.count(1), random.SystemRandom()
    if name == "at random":
        return lambda: (slow if rng.randrange(period) == 0 else usual)()
    return lambda: (slow if next(calls) % period == 0 else usual)()


def measure(name: str, percent: int, threads: int, out: str | None) -> list[Any]:
    def side(candidate: bool) -> Callable[[], Any]:
        return workload(name, percent * candidate)

    # The uneven calls draw from two sets of inputs, so their outputs are not compared.
    options = {"check": name in (*WORKLOADS, "long"), "progress": False, "out": out}
    cases = benchlib.grid(candidate=[False, True])
    run = benchlib.measure(side, cases, compare="candidate", threads=threads, **options)
    return run.table().iloc[1][["speedup", "speedup_low", "speedup_high", "verdict"]].tolist()


def try_once(ask: checkouts.Ask, version: str, folder: Path, *condition: Any) -> None:
    change, threads, load = condition
    if folder.exists():
        return
    with bursty_load() if load == "loaded" else contextlib.nullcontext():
        wall_s, answer = ask("measure", change.workload, change.percent, threads, str(folder))
    facts = {"version": version, "threads": threads, "load": load, "wall_s": wall_s}
    facts |= dict(zip(("speedup", "low", "high", "verdict"), answer, strict=True))
    (folder / "planted.json").write_text(json.dumps(change._asdict() | facts))


@contextlib.contextmanager
def ready_server(checkout: Path) -> Iterator[checkouts.Ask]:
    with checkouts.server(__file__, checkout) as ask:
        for threads in (1, 2):
            ask("measure", "model", 0, threads, None)  # starts the templates
        yield ask


def record(root: Path, repeats: int, other: Path | None) -> None:
    conditions = list(enumerate(itertools.product(PLANTED, (1, 2), ("idle", "loaded"))))
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(ready_server(checkouts.THIS))
        theirs = stack.enter_context(ready_server(other)) if other else None
        for repeat in range(repeats):
            for index, condition in random.sample(conditions, len(conditions)):
                try_once(ours, "this", root / f"this-{repeat}-{index}", *condition)
                row, load = condition[0].row, condition[2]
                is_compared = row == "1 ms" or (row, load) == ("30 ms", "loaded")
                if theirs and is_compared and (repeat + index // 4) % 2:
                    try_once(theirs, "other", root / f"other-{repeat}-{index}", *condition)


def recorded(root: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for file in sorted(root.glob("*/planted.json")):
        yield file.parent, json.loads(file.read_text())


def score(answers: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    truth = 1 / (1 + answers["percent"] / 100)
    scored = answers.assign(
        covers=(answers["low"] <= truth) & (truth <= answers["high"]),
        found=(answers["verdict"] == "slower").astype(float).where(answers["percent"] > 0),
        width=(answers["high"] / answers["low"]) ** 0.5 - 1,
    )
    return scored.groupby(by).agg(
        trials=("covers", "size"),
        covers=("covers", "mean"),
        found=("found", "mean"),
        half_width=("width", "median"),
        wall_s=("wall_s", "median"),
    )


def main(root: Path, repeats: int, other: Path | None) -> None:
    if repeats:
        record(root, repeats, other)
    answers = pd.DataFrame(facts for _, facts in recorded(root))
    for by in (
        ["row", "load", "version"],
        ["row", "load", "threads", "version"],
        ["workload", "version"],
    ):
        print(score(answers, by).round(3).to_string(), end="\n\n")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        checkouts.serve(measure)
    else:
        folder, count, *rest = *sys.argv[1:], *["5"] * (len(sys.argv) == 2)
        main(Path(folder).resolve(), int(count), Path(rest[0]).resolve() if rest else None)
