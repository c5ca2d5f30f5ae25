"""Runs whose figures are known, made without measuring."""

import copy
import dataclasses
import itertools
import random

from benchlib import Run
from benchlib.results.records import Ceilings, Pilot, Round, Trial
from benchlib.results.store import History
from benchlib.results.store.migration import leave_out_disturbed_turns

SYSTEM = {"hardware": {"cpu": "a CPU"}, "software": {"torch": "2.4"}, "flags": {}, "variables": {}}
MACHINE = Ceilings(
    threads=1,
    call_s=1e-6,
    flops_per_s={"float32": 1e11},
    kernels={"float32": "mm"},
    bytes_per_s=[(2**12, 4e10), (2**20, 1e10)],
)


def pilot_of(case=0, **fields):
    """A pilot that has passed its check. Each field goes to the part that has it."""
    pilot = Pilot(case=case)
    holders = [pilot, *filter(dataclasses.is_dataclass, vars(pilot).values())]
    for name, value in ({"reference": 0} | fields).items():
        setattr(next(holder for holder in holders if hasattr(holder, name)), name, value)
    return pilot


def run_of(cases, records, **settings):
    history = History()
    for record in records:
        history.add(record)
    manifest = {
        "cases": [{"benchmark": "b"} | case for case in cases],
        "settings": {"compare": None, "check": True, "threads": 1} | settings,
        "environment": copy.deepcopy(SYSTEM),
        "warnings": [],
    }
    return Run(manifest, history, None)


def invented(cases, times, compare=None, phases=None, **pilots):
    """`times` has each case's time in each round; a case with none is a mismatch."""
    records = [MACHINE]
    for case, rounds in enumerate(times):
        fields = {name: values[case] for name, values in pilots.items()}
        records.append(pilot_of(case, status="ok" if rounds else "mismatch", **fields))
        for number, time in enumerate(rounds):
            parts = {name: [share * time] for name, share in (phases or {}).items()}
            trial = Trial(case=case, loops=1, seconds=[time], turns=[0], phases=parts)
            records.append(Round(number=number, trials=[trial]))
    return run_of(cases, records, compare=compare)


def trial_of(times_ms, case=0, **fields):
    """One sample in each turn. A pair is a call's own time, and what it lost to other work."""
    pairs = [time if isinstance(time, tuple) else (time, 0) for time in times_ms]
    return Trial(
        case=case,
        loops=1,
        seconds=[(own + lost) / 1000 for own, lost in pairs],
        turns=list(range(len(pairs))),
        disturbed={i: lost / (own + lost) for i, (own, lost) in enumerate(pairs) if lost},
        **fields,
    )


def by_turns(old, new, rounds=8, turns=40, faults=(0, 0), pilots=({}, {}), **settings):
    """A comparison whose samples come from two iterables, as for `trial_of`, with 1% of noise."""
    rng = random.Random(0)
    records = [pilot_of(case, items=1, **pilots[case]) for case in (0, 1)]
    for number in range(rounds):
        trials = [
            trial_of(itertools.islice(times, turns), case, page_faults=faults[case])
            for case, times in enumerate((old, new))
        ]
        for trial in trials:
            trial.seconds = [seconds * rng.gauss(1, 0.01) for seconds in trial.seconds]
        records.append(Round(number=number, trials=trials))
    leave_out_disturbed_turns(records[2:])
    return run_of([{"v": 0}, {"v": 1}], records, compare="v", **settings)


def with_slow_calls(period, usual=1, slow=30):
    return itertools.cycle([slow] + [usual] * (period - 1))
