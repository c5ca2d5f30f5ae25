"""The times by which a round sizes each variant's warm-up and turns.

A call that follows a pause or another variant can be a tenth slower than the next one. If only one
of two equal variants got an untimed call more, or a longer turn, every round would favour it, and
the interval would not show that. So these times rest on no single process, and are exactly equal
for variants that cost about the same.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from benchlib.timing.sampling.warmup import USUAL_WARMUP_CALLS, lower_quartile
from benchlib.timing.spec.records import Trial, Warmup
from benchlib.timing.stats.costs import counted

# A variant within this factor of the baseline is treated as if it had the baseline's time.
_ALIKE_FACTOR = 2
# One round may have a single sample, and that a stall.
_RECENT_ROUNDS = 3


def expected_warmups(
    pilots: Mapping[int, Warmup], trials: Mapping[int, Sequence[Trial]]
) -> dict[int, Warmup]:
    """What each case's next round should go by. The first case is the baseline."""
    warmups = {case: _with_recent_times(warmup, trials[case]) for case, warmup in pilots.items()}
    baseline = next(iter(warmups.values()))
    alike = [case for case, warmup in warmups.items() if _are_alike(warmup, baseline)]
    # The first few calls are often a little slower, which a pilot notices only by chance.
    calls = min(USUAL_WARMUP_CALLS, max((warmups[case].calls for case in alike), default=0))
    for case in alike:
        own = warmups[case]
        warmups[case] = replace(
            own,
            call_s=baseline.call_s,
            mean_s=baseline.mean_s,
            cycle_s=baseline.cycle_s if own.cycle_calls == baseline.cycle_calls else own.cycle_s,
            calls=max(calls, own.calls),
        )
    return warmups


def _are_alike(one: Warmup, other: Warmup) -> bool:
    """Work that runs ahead takes no turns, and is warmed up until it reaches its own time."""
    pairs = ((one.call_s, other.call_s), (one.mean_s, other.mean_s))
    is_near = all(max(pair) <= _ALIKE_FACTOR * min(pair) for pair in pairs)
    return is_near and not (one.runs_ahead or other.runs_ahead)


def _with_recent_times(warmup: Warmup, trials: Sequence[Trial]) -> Warmup:
    """A pilot runs alone, and may meet other work that the next one is spared. Rounds are fair."""
    recent = itertools.islice(filter(None, map(_undisturbed_s, reversed(trials))), _RECENT_ROUNDS)
    if warmup.runs_ahead or not (times := list(itertools.chain(*recent))):
        return warmup
    return replace(warmup, call_s=lower_quartile(times), mean_s=fmean(times))


def _undisturbed_s(trial: Trial) -> Sequence[float]:
    if trial.both_clocks:  # its `seconds` may be those of the GPU's clock
        return trial.both_clocks.wall_s
    return counted(trial, set(trial.disturbed), trial.seconds)
