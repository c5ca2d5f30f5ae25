"""The luck that a long-lived side keeps: `python benchmarks/side_luck.py [TRIALS]`, when idle.

Each trial compares equal work, so the true speed-up is 1. "Kept" has one set-up for all the rounds,
and "renewed" has a new one in each. The excess scatter of the first is `estimate.SIDE_LUCK`.
"""

import itertools
import math
import sys
from collections import defaultdict
from statistics import fmean
from unittest import mock

import benchlib
from benchlib.results.row import CaseResult
from benchlib.studies.calibration.workloads import WORKLOADS, planted
from benchlib.timing import planner


def compare(workload: str, threads: int, in_process: bool, renews: bool) -> CaseResult:
    options = {"threads": threads, "in_process": in_process, "progress": False}
    with mock.patch.object(planner, "_should_renew", return_value=renews):
        run = benchlib.measure(
            lambda side: planted(workload, 0), benchlib.grid(side=[0, 1]), compare="side", **options
        )
    return run.results[1]


def main(trials: int) -> None:
    found = defaultdict(list)
    conditions = itertools.cycle(itertools.product(WORKLOADS, (1, 2), (False, True)))
    for condition in itertools.islice(conditions, trials):
        found["kept"].append(compare(*condition, renews=False))
        found["renewed"].append(compare(*condition, renews=True))
    for way, results in found.items():
        covered = sum(result.speedup_low <= 1 <= result.speedup_high for result in results)
        scatter = math.sqrt(fmean(math.log(result.speedup) ** 2 for result in results))
        print(f"{way}: {covered} of {trials} intervals hold 1; they scatter by {scatter:.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 48)
