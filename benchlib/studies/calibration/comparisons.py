"""Runs comparisons with a known slowdown, stores their answers, and scores them."""

import contextlib
import itertools
import json
import math
import random
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchlib.errors import InputError, how_to_resume, interrupt_in_one_line
from benchlib.files import write_atomically
from benchlib.machine import lock
from benchlib.progress import Progress
from benchlib.results.manifest import conditions as run_conditions
from benchlib.spec.cases import MAX_CASES, grid
from benchlib.studies.calibration.load import bursty_load
from benchlib.studies.calibration.workloads import UNITS, planted

if TYPE_CHECKING:
    import pandas as pd

    from benchlib.run import Run

LOADS = ("idle", "loaded")
_ANSWERS_FILE = "calibration.json"


@dataclass(frozen=True)
class PlantedComparison:
    """A comparison in which the candidate does `percent` more work than the baseline."""

    load: str
    workload: str
    percent: int
    repeat: int


@dataclass(frozen=True)
class Answer:
    """A tool's result for one comparison.

    `ratio` is the candidate's time over the baseline's. `low` and `high` are the ends of its
    confidence interval, if the tool gives one.
    """

    ratio: float
    verdict: str
    low: float | None = None
    high: float | None = None


def schedule(
    loads: list[str], workloads: list[str], percents: list[int], repeats: int
) -> list[PlantedComparison]:
    """Return every combination, shuffled so that a slow period does not bias any one of them."""
    count = len(loads) * len(workloads) * len(percents) * repeats
    if count > MAX_CASES:
        raise InputError(f"These parameters give {count:,} trials; the limit is {MAX_CASES:,}.")
    conditions = list(itertools.product(loads, workloads, percents))
    rng = random.Random(0)
    return [
        PlantedComparison(*condition, repeat)
        for repeat in range(repeats)
        for condition in rng.sample(conditions, len(conditions))
    ]


def ask_benchlib(trial: PlantedComparison, **settings: Any) -> Answer:
    """Run one comparison with benchlib, passing `settings` to `measure`."""
    from benchlib import api  # imported late, since the workers load this module too

    def side(candidate: bool) -> Callable[[], Any]:
        return planted(trial.workload, trial.percent if candidate else 0)

    cases = grid(candidate=[False, True])
    run = api.measure(side, cases, compare="candidate", progress=False, **settings)
    for result in run.results:
        if result.status != "ok":
            raise RuntimeError(f"{trial} gave no time. {result.reason}")
    assert result.speedup is not None and result.verdict is not None
    low, high = (1 / end if end else None for end in (result.speedup_high, result.speedup_low))
    return Answer(1 / result.speedup, result.verdict, low, high)


def conditions(run: "Run") -> dict[str, Any]:
    """Return a run's settings, software and machine, which resumed trials must share."""
    return {k: v for k, v in run_conditions(run.manifest).items() if k != "timeout"}


def conduct(
    trials: list[PlantedComparison],
    ask: Callable[[PlantedComparison], Answer],
    folder: Path | None,
    conditions: Mapping[str, Any],
    resume: bool = False,
) -> "pd.DataFrame":
    """Run each comparison with `ask`, store each answer at once, and return them as a table.

    Resuming requires the same `conditions`.
    """
    import pandas as pd

    if folder is None:
        raise InputError("resume needs out, the folder of the run to continue.")
    rows = _read_answers(folder / _ANSWERS_FILE, conditions, resume)
    done = {
        PlantedComparison(*map(row.get, PlantedComparison.__annotations__)): row for row in rows
    }
    missing = [comparison for comparison in trials if comparison not in done]
    with interrupt_in_one_line(lambda: how_to_resume(folder)), Progress() as progress:
        progress.begin("Trials", len(missing))
        for comparison in missing:
            load = bursty_load() if comparison.load == "loaded" else contextlib.nullcontext()
            with lock.holding(lock.MACHINE, lock.TIMING), load:
                start = time.perf_counter()
                answer = asdict(ask(comparison)) | {"wall_s": time.perf_counter() - start}
            done[comparison] = asdict(comparison) | answer
            content = {"conditions": conditions, "trials": list(done.values())}
            write_atomically(folder / _ANSWERS_FILE, json.dumps(content))
            progress.advance()
    return pd.DataFrame([done[comparison] for comparison in trials]).astype(
        {"low": float, "high": float}
    )


def _read_answers(path: Path, conditions: Mapping[str, Any], resume: bool) -> list[Any]:
    if not path.exists():
        return []
    if not resume:
        raise InputError(f"{path.parent} already holds a run. Resume it, or choose another folder.")
    try:
        content = json.loads(path.read_bytes())
        old, rows = content["conditions"], content["trials"]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged, or was not written by benchlib: {error!r}") from None
    if changes := [name for name in old | conditions if old.get(name) != conditions.get(name)]:
        raise InputError(f"Can't resume {path.parent}. What changed: {', '.join(changes)}.")
    return list(rows)


def rates(answers: "pd.DataFrame", by: Iterable[str]) -> "pd.DataFrame":
    """Score the answers, with a row for each value of the `by` columns.

    `coverage` is the share of intervals that hold the true ratio. `false_alarms` is the share of
    comparisons of identical code that were called faster or slower, and `detection` the share of
    planted slowdowns that were called slower. A rate with no comparison behind it is missing.
    """
    truth, is_planted = 1 + answers["percent"] / UNITS, answers["percent"] > 0
    covered = (answers["low"] <= truth) & (truth <= answers["high"])
    scored = answers.assign(
        covered=covered.where(answers["low"].notna(), math.nan).astype(float),
        alarm=answers["verdict"].isin(["faster", "slower"]).astype(float).mask(is_planted),
        found=(answers["verdict"] == "slower").astype(float).where(is_planted),
        error=(answers["ratio"] / truth - 1).abs(),
    )
    return scored.groupby(list(by), as_index=False).agg(
        trials=("ratio", "size"),
        coverage=("covered", "mean"),
        false_alarms=("alarm", "mean"),
        detection=("found", "mean"),
        error_median=("error", "median"),
        error_p90=("error", lambda errors: errors.quantile(0.9)),
        wall_s=("wall_s", "median"),
        longest_s=("wall_s", "max"),
    )
