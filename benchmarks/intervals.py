"""Do the intervals hold? `python benchmarks/intervals.py DIR [REPEATS [OTHER]]`, when idle.

It measures planted changes with default settings, on 1 and 2 threads, idle and loaded, and keeps
the runs in DIR, where `rules.py` can replay them. Runs that are already there are used again.
Ten repeats take half an hour. OTHER is another checkout, which takes every third trial too.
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
    *(Planted("uneven", f"every {period}", 10) for period in (5, 10, 50)),
    Planted("at random", "at random", 100),
    *[Planted("30 ms", "long", 10)] * 3,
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


def record(root: Path, repeats: int, other: Path | None) -> None:
    conditions = list(enumerate(itertools.product(PLANTED, (1, 2), ("idle", "loaded"))))
    with contextlib.ExitStack() as stack:
        sides = {"this": checkouts.THIS} | ({"other": other} if other else {})
        asks = {
            name: stack.enter_context(checkouts.server(__file__, sides[name])) for name in sides
        }
        for ask, threads in itertools.product(asks.values(), (1, 2)):
            ask("measure", "model", 0, threads, None)  # starts the templates
        for repeat in range(repeats):
            for index, (change, threads, load) in random.sample(conditions, len(conditions)):
                for version in asks if (repeat + index // 4) % 3 == 0 else ["this"]:
                    if (folder := root / f"{version}-{repeat}-{index}").exists():
                        continue
                    with bursty_load() if load == "loaded" else contextlib.nullcontext():
                        wall_s, answer = asks[version]("measure", *change[1:], threads, str(folder))
                    facts = {"version": version, "threads": threads, "load": load, "wall_s": wall_s}
                    facts |= dict(zip(("speedup", "low", "high", "verdict"), answer, strict=True))
                    (folder / "planted.json").write_text(json.dumps(change._asdict() | facts))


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
        folder, count, *rest = *sys.argv[1:], *["10"] * (len(sys.argv) == 2)
        main(Path(folder).resolve(), int(count), Path(rest[0]).resolve() if rest else None)
