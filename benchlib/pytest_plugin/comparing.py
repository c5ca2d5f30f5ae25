"""Measures a benchmark in the working tree against the same benchmark in a revision."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch

from benchlib.pytest_plugin.measuring import BASELINE, CANDIDATE, Measured, run, shifted
from benchlib.pytest_plugin.new_pairs import NewPairs, PairStarter
from benchlib.results.manifest import Manifest
from benchlib.results.records import OutputCheck, Profiles, Record
from benchlib.results.stats import estimate
from benchlib.results.stats.costs import costs
from benchlib.results.stats.verdicts import is_no_slower, verdict
from benchlib.results.store import History
from benchlib.spec.cases import grid
from benchlib.spec.workload import Given, Workload
from benchlib.timing.meeting import Guest, Party, meet
from benchlib.timing.request import Request, check_request

_FIRST_ROUNDS = 12  # in the first pair of processes
# Two processes that run the same code differ in speed by less than this fraction.
_MAX_PROCESS_NOISE = 0.05


class GateSettings(NamedTuple):
    margin: float
    timeout_s: float  # for each benchmark


def in_running_processes(
    revision: Guest,
    workload: Workload,
    gate: GateSettings,
    has_changed_test: bool,
    is_repeatable: Callable[[], bool],
) -> Measured:
    """Measure a benchmark while both pytest processes wait in its fixture.

    Different outputs count as a mismatch only if nothing but the compared code can be the cause.
    Otherwise the benchmark is measured again without checking its outputs.
    """

    def take_turns(check: bool) -> tuple[Manifest, History]:
        request = _request(1, gate, check=check, rounds=_FIRST_ROUNDS)
        request = replace(request, explains_over=gate.margin + _MAX_PROCESS_NOISE)
        with contextlib.closing(Party(workload)) as own:
            return run(request, lambda request, scratch, _: meet([revision, own], request, scratch))

    manifest, history = take_turns(check=True)
    statuses = {history.status(case) for case in (BASELINE, CANDIDATE)}
    obstacle: Literal["not repeatable", "not comparable", "changed test"] | None = None
    if "mismatch" in statuses and has_changed_test:
        obstacle = "changed test"
    elif history.pilots[CANDIDATE].check.is_undecided:
        obstacle = "not repeatable"
    elif "mismatch" in statuses:
        obstacle = None if is_repeatable() else "not repeatable"
    elif "error" in statuses:  # an error in the benchmark itself will recur without the check
        obstacle = "not comparable"
    if obstacle:
        manifest, history = take_turns(check=False)
        for pilot in history.pilots.values():
            pilot.check.reference = BASELINE
        history.pilots[CANDIDATE].check.obstacle = obstacle
    history.pilots[CANDIDATE].sources.has_changed_test = has_changed_test
    return Measured(history.records, manifest)


def is_close_call(measured: Measured, margin: float) -> bool:
    """Return whether noise between processes, or on the machine, could have changed the verdict."""
    history = measured.history()
    if {history.status(case) for case in (BASELINE, CANDIDATE)} != {"ok"}:
        return False
    ratio = estimate.speedup(*(costs(history.good_trials(case)) for case in (BASELINE, CANDIDATE)))
    assert ratio is not None
    is_slower = verdict(ratio.estimate(), margin + _MAX_PROCESS_NOISE) == "slower"
    return not (is_slower or is_no_slower(ratio.estimate(), margin))


def in_new_processes(
    first: Mapping[str, Measured], gate: GateSettings, start: PairStarter
) -> list[Measured]:
    """Measure these benchmarks again, with new processes for every round.

    Each benchmark keeps the pilots and the output check of its first measurement.
    """
    names = list(first)
    pilots = [list(measured.history().pilots.values()) for measured in first.values()]
    unchecked = [  # the new request has two consecutive cases for each benchmark
        replace(pilot, case=2 * number + pilot.case, check=OutputCheck())
        for number, pair in enumerate(pilots)
        for pilot in pair
    ]
    request = _request(len(names), gate, check=False)
    request = replace(request, explains_over=gate.margin, known_pilots=unchecked)
    if manifests := [each.manifest for each in first.values() if each.manifest]:
        devices = [manifest["settings"]["device"] for manifest in manifests]
        request = request.on_device(max(devices))  # any GPU's name sorts after "cpu"
    _, history = run(request, lambda request, scratch, _: NewPairs(names, start, request, scratch))

    results = []
    for cases, measured, pair in zip(request.groups, first.values(), pilots, strict=True):
        if {history.status(case) for case in cases} != {"ok"}:
            results.append(measured)  # it stays a close call
            continue
        # Both cases share their rounds, so drop the duplicates.
        rounds = {id(each): each for case in cases for each in history.rounds(case)}
        records: list[Record] = list(rounds.values())
        records += [Profiles(profiles=list(each.values())) for each in history.profiles(cases[0])]
        own = [shifted(record, -cases[0]) for record in records]
        results.append(measured._replace(records=[*pair, *own]))
    return results


def outputs_agree(first: Guest, second: Guest) -> bool:
    """Return whether two processes that wait in the same benchmark give the same outputs."""
    request = _request(1, None, rounds=1, seconds=0.05)
    _, history = run(request, lambda request, scratch, _: meet([first, second], request, scratch))
    return history.status(CANDIDATE) == "ok" and not history.pilots[CANDIDATE].check.is_undecided


def _request(benchmarks: int, gate: GateSettings | None, **settings: Any) -> Request:
    if gate:
        settings |= {
            "margin": f"{100 * gate.margin}%",
            "margin_timeout": gate.timeout_s,
            "explain": True,
        }
    placeholder = {"test": Given(Workload(int))}  # each process substitutes its own workload
    cases = grid(number=range(benchmarks), side=[BASELINE, CANDIDATE])
    return check_request(
        placeholder, cases, compare="side", threads=torch.get_num_threads(), **settings
    )
