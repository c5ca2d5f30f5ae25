"""Conducts planted comparisons, keeps their answers, and scores them."""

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

import benchlib
from benchlib import store
from benchlib.calibration.load import bursty_load
from benchlib.calibration.workloads import UNITS, planted
from benchlib.runner import lock
from benchlib.runner.progress import progress_bar
from benchlib.spec.cases import MAX_CASES
from benchlib.spec.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

LOADS = ("idle", "loaded")
ANSWERS = "calibration.json"


@dataclass(frozen=True)
class Trial:
    load: str
    workload: str
    percent: int
    repeat: int


@dataclass(frozen=True)
class Answer:
    """Ratios are the candidate's time over the baseline's. A tool may give no interval."""

    ratio: float
    verdict: str
    low: float | None = None
    high: float | None = None


def schedule(
    loads: list[str], workloads: list[str], percents: list[int], repeats: int
) -> list[Trial]:
    """In mixed order, so that a bad spell of the machine falls on no one condition."""
    if (count := len(loads) * len(workloads) * len(percents) * repeats) > MAX_CASES:
        raise InputError(f"That makes {count:,} trials; the limit is {MAX_CASES:,}.")
    conditions, rng = list(itertools.product(loads, workloads, percents)), random.Random(0)
    return [
        Trial(*condition, repeat)
        for repeat in range(repeats)
        for condition in rng.sample(conditions, len(conditions))
    ]


def ask_benchlib(trial: Trial, **settings: Any) -> Answer:
    """Takes `measure`'s settings."""

    def side(candidate: bool) -> Callable[[], Any]:
        return planted(trial.workload, trial.percent * candidate)

    cases = benchlib.grid(candidate=[False, True])
    run = benchlib.measure(side, cases, compare="candidate", progress=False, **settings)
    for row in run._rows:
        if row["status"] != "ok":
            raise RuntimeError(f"{trial} gave no time. {row['reason']}")
    low, high = (row[end] and 1 / row[end] for end in ("speedup_high", "speedup_low"))
    return Answer(1 / row["speedup"], row["verdict"], low, high)


def conditions(run: "benchlib.Run") -> dict[str, Any]:
    """The settings, software and machine of a run, which resumed trials must share."""
    return {k: v for k, v in store.conditions(run._manifest).items() if k != "timeout"}


def conduct(
    trials: list[Trial],
    ask: Callable[[Trial], Answer],
    folder: Path | None,
    conditions: Mapping[str, Any],
    resume: bool = False,
) -> "pd.DataFrame":
    """A row for each trial. Each is stored as it ends; resuming needs the same `conditions`."""
    import pandas as pd

    if folder is None:
        raise InputError("resume needs out, the folder of the run to continue.")
    rows = _stored(folder / ANSWERS, conditions, resume)
    done = {Trial(*map(row.get, Trial.__annotations__)): row for row in rows}
    missing = [trial for trial in trials if trial not in done]
    with progress_bar("Trials  ", len(missing), True) as bar:
        for trial in missing:
            load = bursty_load() if trial.load == "loaded" else contextlib.nullcontext()
            with lock.holding(lock.OUTER, lock.INNER), load:
                start = time.perf_counter()
                answer = asdict(ask(trial)) | {"wall_s": time.perf_counter() - start}
            done[trial] = asdict(trial) | answer
            content = {"conditions": conditions, "trials": list(done.values())}
            store.write_whole(folder / ANSWERS, json.dumps(content))
            bar.update(1)
    return pd.DataFrame([done[trial] for trial in trials]).astype({"low": float, "high": float})


def _stored(path: Path, conditions: Mapping[str, Any], resume: bool) -> list[Any]:
    if not path.exists():
        return []
    if not resume:
        raise InputError(f"{path.parent} already holds a run. Resume it, or choose another folder.")
    try:
        content = json.loads(path.read_bytes())
        old, rows = content["conditions"], content["trials"]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged or not benchlib's: {error!r}") from None
    if changes := [name for name in old | conditions if old.get(name) != conditions.get(name)]:
        raise InputError(f"Can't resume {path.parent}. What changed: {', '.join(changes)}.")
    return list(rows)


def rates(answers: "pd.DataFrame", by: Iterable[str]) -> "pd.DataFrame":
    """A row for each value of those columns. A rate with no trial to rest on is missing."""
    truth, planted_one = 1 + answers["percent"] / UNITS, answers["percent"] > 0
    covered = (answers["low"] <= truth) & (truth <= answers["high"])
    scored = answers.assign(
        covered=covered.where(answers["low"].notna(), math.nan).astype(float),
        alarm=answers["verdict"].isin(["faster", "slower"]).astype(float).mask(planted_one),
        found=(answers["verdict"] == "slower").astype(float).where(planted_one),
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
