"""Chooses the turns that count, and adds their samples up to a cost for each case and round."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from benchlib.timing.spec.records import Trial

# With fewer undisturbed rounds than this, all turns give a narrower interval than those do.
_MIN_ROUNDS = 3

Trials = Mapping[int, Trial]  # one case's, by the number of their round


class Cost(NamedTuple):
    """What one case took in the turns of one round that count."""

    seconds: float  # the sum, over those turns, of the time of one call
    weight: float  # the number of those turns, or with inputs, of the inputs that they stand for
    place: int  # its position in the order of the round's set-ups
    fixed_memory: int | None = None  # as in its Trial


Costs = Mapping[int, Cost]  # one case's, by the number of their round


class TurnChoice(NamedTuple):
    """Which turns count for a group of variants. All of them get the same."""

    left_out: Mapping[int, set[int]] = {}  # by round
    counts_disturbed: bool = False  # True if the undisturbed turns would not do, so all count


def choose_turns(variants: Iterable[Trials]) -> TurnChoice:
    """Leaves out the turns in which other work has disturbed any of the variants."""
    variants = list(variants)
    rounds: dict[int, list[Trial]] = defaultdict(list)
    for trials in variants:
        for number, trial in trials.items():
            rounds[number].append(trial)
    if not any(trial.disturbed for trials in rounds.values() for trial in trials):
        return TurnChoice()

    timelines = {number: _timeline(trials) for number, trials in rounds.items()}
    window_s = _long_turn([max(turn.own_s for turn in turns) for turns in timelines.values()])
    left_out = {number: _near_disturbance(turns, window_s) for number, turns in timelines.items()}

    def has_enough_rounds(trials: Trials) -> bool:
        usable = sum(not left_out[n].issuperset(trial.turns) for n, trial in trials.items())
        return usable >= min(_MIN_ROUNDS, len(trials))

    if not all(map(has_enough_rounds, variants)):
        return TurnChoice(counts_disturbed=True)
    if any(_has_lost_its_slow_calls(trials, left_out) for trials in variants):
        return TurnChoice(counts_disturbed=True)
    return TurnChoice(left_out)


def _has_lost_its_slow_calls(trials: Trials, left_out: Mapping[int, set[int]]) -> bool:
    """Whether other work has hit all of a variant's long turns, so that the rest flatter it."""
    timelines = {number: _timeline([trial]) for number, trial in trials.items()}
    kept = [t.own_s for n, turns in timelines.items() for t in turns if t.number not in left_out[n]]
    longest = [max(turn.least_own_s for turn in turns) for turns in timelines.values()]
    return bool(kept) and max(kept) < _long_turn(longest) / 2


class _Turn(NamedTuple):
    number: int
    own_s: float  # the time of all its samples, less the longest wait of any thread
    least_own_s: float  # the same, if every thread has waited that long, one after the other
    is_disturbed: bool


def _timeline(trials: Sequence[Trial]) -> list[_Turn]:
    """The turns of one round, in their order."""
    own_s: dict[int, float] = defaultdict(float)
    least_s: dict[int, float] = defaultdict(float)
    for trial in trials:
        for turn, seconds in zip(trial.turns, trial.seconds, strict=True):
            wait = trial.disturbed.get(turn, 0)
            own_s[turn] += trial.loops * seconds * (1 - wait)
            least_s[turn] += trial.loops * seconds * max(0, 1 - wait * (trial.active_threads or 1))
    disturbed = {turn for trial in trials for turn in trial.disturbed}
    return [_Turn(turn, own_s[turn], least_s[turn], turn in disturbed) for turn in sorted(own_s)]


def _long_turn(longest_by_round: Sequence[float]) -> float:
    """The upper quartile, so that among five rounds or more, one stall does not count."""
    return sorted(longest_by_round)[len(longest_by_round) * 3 // 4]


def _near_disturbance(turns: Sequence[_Turn], window_s: float) -> set[int]:
    """The turns that are disturbed, or that begin less than `window_s` before a disturbance.

    Other work hits a long turn more often than a short one, so leaving out only the disturbed
    turns would drop a variant's slow calls and keep its quick ones. With a window that is as long
    as a long turn, every turn runs the same risk. A disturbance is taken to be in a turn's middle.
    """
    near, until_disturbance_s = set(), float("inf")
    for turn in reversed(turns):
        until_disturbance_s = (
            turn.own_s / 2 if turn.is_disturbed else until_disturbance_s + turn.own_s
        )
        if turn.is_disturbed or until_disturbance_s < window_s:
            near.add(turn.number)
    return near


def counted(trial: Trial, left_out: set[int] | None, values: Sequence[float]) -> Sequence[float]:
    """Of `values`, which has one for each of the trial's samples, those in the turns that count."""
    if not left_out:
        return values
    return list(itertools.compress(values, (turn not in left_out for turn in trial.turns)))


def costs(trials: Trials, choice: TurnChoice, phases: Sequence[str] = ()) -> Costs:
    """The cost of the whole call, or of those phases, in each round that has a turn that counts."""
    found = {}
    for number, trial in trials.items():
        left_out = choice.left_out.get(number)
        turns = len(set(trial.turns) - (left_out or set()))
        if turns and all(name in trial.phases for name in phases):
            parts = [trial.phases[name] for name in phases] or [trial.seconds]
            call_s = sum(fmean(counted(trial, left_out, part)) for part in parts)
            # A round of cheap inputs fits more passes into its time, and must not weigh more.
            weight = turns * (trial.inputs.count / (trial.turns[-1] + 1) if trial.inputs else 1)
            found[number] = Cost(call_s * weight, weight, trial.place or 0, trial.fixed_memory)
    return found
