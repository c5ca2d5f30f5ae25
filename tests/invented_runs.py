"""Runs whose figures are known, made without measuring."""

from benchlib import Run
from benchlib.timing.spec.records import Ceilings, Pilot, Round, Trial
from benchlib.timing.store import History

MACHINE = Ceilings(
    threads=1,
    call_s=1e-6,
    flops_per_s={"float32": 1e11},
    kernels={"float32": "mm"},
    bytes_per_s=[(2**12, 4e10), (2**20, 1e10)],
)


def invented(cases, times, compare=None, phases=None, **pilots):
    """`times` has each case's time in each round; a case with none is a mismatch."""
    records = History()
    records.add(MACHINE)
    for case, rounds in enumerate(times):
        fields = {name: values[case] for name, values in pilots.items()}
        records.add(Pilot(case=case, reference=0, status="ok" if rounds else "mismatch", **fields))
        for number, time in enumerate(rounds):
            parts = {name: [share * time] for name, share in (phases or {}).items()}
            trial = Trial(case=case, loops=1, seconds=[time], turns=[0], phases=parts)
            records.add(Round(number=number, trials=[trial]))
    settings = {"compare": compare, "check": True, "threads": 1}
    cases = [{"benchmark": "b"} | case for case in cases]
    return Run({"cases": cases, "settings": settings, "warnings": []}, records, None)
