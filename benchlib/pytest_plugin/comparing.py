"""Measures a benchmark against its form in a revision."""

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

_ROUNDS_OF_A_MEETING = 12
# The luck of two processes does not reach this share of a time.
_BEYOND_LUCK = 0.05


class GateSettings(NamedTuple):
    margin: float
    timeout_s: float  # for each benchmark


def meet_once(
    revision: Guest,
    workload: Workload,
    gate: GateSettings,
    has_changed_test: bool,
    is_repeatable: Callable[[], bool],
) -> Measured:
    """Measures a benchmark at whose fixture both pytest processes are waiting.

    Other outputs are a mismatch only if nothing but the compared code can be the cause.
    """

    def take_turns(check: bool) -> tuple[Manifest, History]:
        request = _request(1, gate, check=check, rounds=_ROUNDS_OF_A_MEETING)
        request = replace(request, explains_over=gate.margin + _BEYOND_LUCK)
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
    elif "error" in statuses:  # if the work itself raises, it will do so again
        obstacle = "not comparable"
    if obstacle:
        manifest, history = take_turns(check=False)
        for pilot in history.pilots.values():
            pilot.check.reference = BASELINE
        history.pilots[CANDIDATE].check.obstacle = obstacle
    history.pilots[CANDIDATE].sources.has_changed_test = has_changed_test
    return Measured(history.records, manifest)


def is_close_call(measured: Measured, margin: float) -> bool:
    """Whether the processes' luck, or the machine's noise, could have changed the verdict."""
    history = measured.history()
    if {history.status(case) for case in (BASELINE, CANDIDATE)} != {"ok"}:
        return False
    ratio = estimate.speedup(*(costs(history.good_trials(case)) for case in (BASELINE, CANDIDATE)))
    assert ratio is not None
    is_slower = verdict(ratio.estimate(), margin + _BEYOND_LUCK) == "slower"
    return not (is_slower or is_no_slower(ratio.estimate(), margin))


def in_new_processes(
    first: Mapping[str, Measured], gate: GateSettings, start: PairStarter
) -> list[Measured]:
    """Measures these benchmarks again. Each keeps the pilots and the check of its first meeting."""
    names = list(first)
    pilots = [list(measured.history().pilots.values()) for measured in first.values()]
    unchecked = [
        replace(pilot, case=2 * number + pilot.case, check=OutputCheck())
        for number, pair in enumerate(pilots)
        for pilot in pair
    ]
    request = _request(len(names), gate, check=False)
    request = replace(request, explains_over=gate.margin, known_pilots=unchecked)
    if manifests := [each.manifest for each in first.values() if each.manifest]:
        request = request.on_device(max(each["settings"]["device"] for each in manifests))
    _, history = run(request, lambda request, scratch, _: NewPairs(names, start, request, scratch))

    results = []
    for cases, measured, pair in zip(request.groups, first.values(), pilots, strict=True):
        later = [*history.rounds(cases[0]), *history.rounds(cases[1])]
        if {history.status(case) for case in cases} != {"ok"}:
            results.append(measured)  # it stays a close call
            continue
        records: list[Record] = list({id(each): each for each in later}.values())
        records += [Profiles(profiles=list(each.values())) for each in history.profiles(cases[0])]
        own = [shifted(record, -cases[0]) for record in records]
        results.append(measured._replace(records=[*pair, *own]))
    return results


def outputs_agree(first: Guest, second: Guest) -> bool:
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
    placeholder = {"test": Given(Workload(int))}  # each party puts in its own workload
    cases = grid(number=range(benchmarks), side=[BASELINE, CANDIDATE])
    return check_request(
        placeholder, cases, compare="side", threads=torch.get_num_threads(), **settings
    )
