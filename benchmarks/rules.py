"""What each rule of the method is worth: the same trials with it, and without it.

Run it as `python benchmarks/rules.py PART DIR`. The parts are:

    replay  the runs of `intervals.py` in DIR, without each rule of the estimate
    diff    the runs of `gate.py` in DIR, without each rule of `diff`
    live    new trials for each rule that acts while measuring: ten, or as many as follow DIR

A rule is taken out by replacing a name in its module. The live trials need an idle machine.
"""

import contextlib
import importlib
import itertools
import math
import shutil
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import checkouts
import gate
import intervals
import pandas as pd
from intervals import Planted

import benchlib
from benchlib.report.diff import table
from benchlib.timing.results.diff import diff
from benchlib.timing.stats.costs import TurnChoice


def only_disturbed(turns: list[Any], window_s: float) -> set[int]:
    return {turn.number for turn in turns if turn.is_disturbed}


# Each rule's module in `benchlib.timing`, the name to replace, and what replaces it.
OF_THE_ESTIMATE = {
    "leaving out disturbed turns": ("results.case_results", "choose_turns", lambda _: TurnChoice()),
    "the window before a disturbance": ("stats.costs", "_near_disturbance", only_disturbed),
    "three rounds, or all turns": ("stats.costs", "_MIN_ROUNDS", 1),
    "the order of set-ups": ("stats.estimate", "_MIN_ROUNDS_PER_ORDER", math.inf),
    "the allowance for that order": ("stats.estimate", "_UNCANCELLED_SHARE", 0),
}
OF_DIFF = {
    "the pace": (
        "results.diff",
        "measure_drift",
        lambda _: 0.0,
        "stats.drift",
        "_slope",
        lambda *_: (0, 0),
    ),
    "the allowance for drift": ("stats.drift", "median", lambda _: 0.0),
    "the spread between runs": ("stats.drift", "_SD_BETWEEN_RUNS", 1e-9),
}
# Each rule's file, the line that takes it out, and the condition that it is there for.
WHILE_MEASURING = {
    "whole cycles": (
        "sampling/cycles.py",
        "_candidates = lambda times: ()",
        (Planted("uneven", "every 50", 10), 1, "idle"),
    ),
    "the random start": (
        "sampling/trial.py",
        "_MAX_OFFSET_S = 0",
        (Planted("uneven", "every 50", 10), 2, "loaded"),
    ),
    "waiting for undisturbed turns": (
        "schedule/group.py",
        "Group._may_outwait_other_work = lambda self: False",
        (Planted("1 ms", "compute", 5), 2, "loaded"),
    ),
}


def replacing(replacements: tuple[Any, ...]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for module, name, value in zip(*[iter(replacements)] * 3, strict=True):
        module = importlib.import_module(f"benchlib.timing.{module}")
        stack.enter_context(mock.patch.object(module, name, value))
    return stack


def replay(root: Path) -> None:
    rows = []
    for folder, facts in intervals.recorded(root):
        if facts["version"] != "this":
            continue
        stored = benchlib.load(folder)
        for rule, replacements in ({"(nothing)": ()} | OF_THE_ESTIMATE).items():
            with replacing(replacements):
                result = benchlib.Run(stored.manifest, stored.history, None).results[1]
            answer = {"low": result.speedup_low, "high": result.speedup_high}
            rows.append(facts | answer | {"verdict": result.verdict, "without": rule})
    scores = intervals.score(pd.DataFrame(rows), ["row", "load", "without"])
    print(scores.drop(columns="wall_s").round(3).to_string())


def replay_diff(root: Path) -> None:
    runs = list(zip(gate.record(root, threads=1), gate.SLOWED, strict=True))
    for rule, replacements in ({"(nothing)": ()} | OF_DIFF).items():
        outcomes = []
        for (old, _), (new, slowed) in itertools.permutations(runs, 2):
            with replacing(replacements):
                rows = table(diff({"": old}, {"": new}))
            is_planted = (rows["kind"] == slowed["kind"]) & (rows["side"] == slowed["side"])
            is_slower = rows["verdict"] == "slower"
            outcomes.append(
                (is_planted[0], is_slower[is_planted].any(), is_slower[~is_planted].any())
            )
        first, found, alarms = map(sum, zip(*outcomes, strict=True))
        print(
            f"Without {rule}, of {len(outcomes)} pairs: named first in {first}, slower in {found}, "
            f"another case slower in {alarms}."
        )


def live(root: Path, count: int = 10) -> None:
    rows = []
    with intervals.ready_server(checkouts.THIS) as with_it:
        for rule, (file, line, condition) in WHILE_MEASURING.items():
            copy = root / rule / "checkout"
            for folder in ("benchlib", "params"):
                shutil.copytree(checkouts.THIS / folder, copy / folder, dirs_exist_ok=True)
            with (copy / "benchlib/timing" / file).open("a") as source:
                source.write(f"\n{line}\n")
            with intervals.ready_server(copy) as without_it:
                for trial in range(count):
                    for version, ask in (("with", with_it), ("without", without_it)):
                        folder = root / rule / f"{version}-{trial}"
                        intervals.try_once(ask, version, folder, *condition)
            rows += [facts | {"rule": rule} for _, facts in intervals.recorded(root / rule)]
    print(intervals.score(pd.DataFrame(rows), ["rule", "version"]).round(3).to_string())


if __name__ == "__main__":
    part = {"replay": replay, "diff": replay_diff, "live": live}[sys.argv[1]]
    part(Path(sys.argv[2]).resolve(), *map(int, sys.argv[3:]))
