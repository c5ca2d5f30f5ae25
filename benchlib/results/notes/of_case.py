"""Notes on a case's own time and figures."""

from collections.abc import Iterator

from benchlib.results.notes.subject import Subject
from benchlib.results.roofline import SUSPICIOUS_SHARE
from benchlib.results.row import (
    BUSY_MACHINE,
    FIXED_MEMORY_REMEDY,
    NOT_TOLD_APART,
    Note,
)
from benchlib.results.stats import estimate, trends
from benchlib.results.stats.stopping import PRECISION_TIMEOUT_S

# An interval that extends further than this share to either side gets a warning.
_WIDE_INTERVAL = 0.22
# If reading the clock takes a larger share of a call, the user should know.
_MAX_CLOCK_SHARE = 0.05
_MAX_NAMED_PARTS = 3
_NO_MEMORY_FIGURE = {
    "no meter": (
        "There is no memory figure. Peak memory can be measured only on CUDA, or on a Linux "
        "system that reports a process's peak and whose allocator returns freed memory."
    ),
    "no process": (
        "There is no memory figure, because measuring it needs another process. Either "
        "BENCHLIB_FORK is 0, or the benchmark's objects can't be sent to that process. If so, "
        "create them in a set-up function."
    ),
    "child processes": "There is no memory figure, since child processes do some work.",
    "own arena": "There is no memory figure, since another library may hold GPU memory itself.",
}


def stored(subject: Subject) -> Iterator[Note]:
    """Yield the warnings that a run in format 1 has stored as text. Each is its own kind."""
    for record in (subject.pilot, *subject.trials.values()):
        yield from (Note(text, text) for text in record.stored_warnings)


def missing_figures(subject: Subject) -> Iterator[Note]:
    if obstacle := subject.pilot.memory.obstacle:
        yield Note(f"memory: {obstacle}", _NO_MEMORY_FIGURE[obstacle])
    for name, why in subject.pilot.work.uncountable.items():
        yield Note(f"no count of {name}", why)
    for name, error in subject.pilot.work.count_errors.items():
        yield Note(f"failed count of {name}", f"Counting {name} failed. {error}")


def other_work_than_meant(subject: Subject) -> Iterator[Note]:
    pilot = subject.pilot
    if pilot.compilation.reached_limit:
        yield Note(
            "recompile limit",
            "torch.compile reached its recompile limit, so some calls run eager code. "
            "Give each shape a case of its own.",
        )
    elif count := subject.result.recompilations:
        graphs = "graph" if count == 1 else "graphs"
        yield Note(
            "recompilations",
            f"New inputs made torch.compile compile {count:,} more {graphs}. "
            "The reported time does not include this compilation.",
        )
    if decay := next((trial.decay for trial in subject.trials.values() if trial.decay), None):
        yield Note(
            "decay",
            f"Repeated calls turned {decay.array} into {' and '.join(decay.values)}, which may "
            "compute at another speed. Restore the data with Workload(reset=...).",
        )


def weak_check(subject: Subject) -> Iterator[Note]:
    check = subject.pilot.check
    if check.unchecked:
        shown = ", ".join(check.unchecked[:_MAX_NAMED_PARTS])
        more = " and more" if len(check.unchecked) > _MAX_NAMED_PARTS else ""
        yield Note("unchecked parts", f"The check skips {shown}{more}, which it can't compare.")
    if not check.tells_apart:
        yield Note(
            NOT_TOLD_APART,
            "A wrong answer would also pass the check, because the outputs vary by less than the "
            "tolerance. Lower rtol or atol, or use inputs that change the outputs more.",
        )
    if check.loosened_for:
        yield Note(
            f"tolerance of {check.loosened_for}",
            f"The outputs were checked at the tolerance of {check.loosened_for}, because one side "
            "computes in that precision.",
        )
    if not check.is_informative:
        yield Note(
            "empty outputs",
            "The outputs hold only None, zeros, inf or NaN, so their agreement shows little. "
            "Return the computed result.",
        )


def clock_cost(subject: Subject) -> Iterator[Note]:
    clock_s = min(trial.clock_s or 0 for trial in subject.trials.values())
    if clock_s > _MAX_CLOCK_SHARE * (subject.result.mean_s or 0):
        yield Note(
            "clock cost",
            "Reading the clock around each phase or reset takes over 5% of this time. "
            "Time a larger piece of work, or a bare callable.",
        )


def unsettled(subject: Subject) -> Iterator[Note]:
    trend = subject.pilot.warmup.trend or trends.time_trend(subject.trials)
    if trend > 0:
        yield Note(
            "rising",
            "The calls kept getting slower while they were measured. If they change any state, "
            "reset it before each call.",
        )
    elif trend < 0:
        yield Note(
            "falling",
            "The calls kept getting faster during the timing, so the true time may be lower. "
            "To time them for longer, raise `seconds`.",
        )


def busy_machine(subject: Subject) -> Iterator[Note]:
    if any(trial.is_crowded for trial in subject.trials.values()):
        yield Note(
            BUSY_MACHINE,
            "Other work disturbed too many turns, so this time includes waiting for a core. "
            "Lower `threads`, or stop other programs.",
        )


def wide_interval(subject: Subject) -> Iterator[Note]:
    """Warn about an interval that is missing or very wide.

    Two noisy times can vary together and still give a precise speed-up. That gets no warning.
    """
    result = subject.result
    if result.time is None or result.low_s is None:
        yield Note("one round", "One round gives no interval. Raise rounds.")
        return
    if gain := result.gain:
        is_unclear = result.verdict == "inconclusive" and gain.half_width > _WIDE_INTERVAL
    else:  # a baseline gets no warning of its own, since its candidates' speed-ups are judged
        is_unclear = not any(other.gain for other in subject.group.values())
    if is_unclear and result.time.half_width > _WIDE_INTERVAL:
        yield Note(
            "wide interval",
            "The time varies widely between rounds. Raise `rounds`, or stop other programs.",
        )


def imprecise(subject: Subject) -> Iterator[Note]:
    result, precision = subject.result, subject.settings.get("precision")
    is_baseline = result.speedup is not None and result.baseline is None
    found = result.gain or result.time
    if not precision or is_baseline:
        return
    if not (found and found.low) or found.half_width <= precision:
        return
    yield Note(
        "imprecise",
        f"The interval is wider than the precision of {100 * precision:g}%: it reached "
        f"±{found.half_width:.2%} in {result.rounds:,} rounds. {_remedy(subject, precision)}",
    )


def _remedy(subject: Subject, precision: float) -> str:
    """Return advice on how to reach the precision."""
    result, baseline = subject.result, subject.baseline
    if result.has_fixed_luck:
        return FIXED_MEMORY_REMEDY
    if result.gain and baseline:
        ratio = estimate.speedup(baseline.result.costs, result.costs)
    else:
        ratio = estimate.time(result.costs)
    if ratio and ratio.least_half_width > precision:
        if estimate.keeps_luck(result.costs):
            return "More rounds can't narrow it, because they all have the same memory layout."
        return (
            "More rounds can't narrow it, because it allows for the time spent waiting for a core. "
            "Lower `threads`, or stop other programs."
        )
    if subject.settings.get("margin") is not None:
        return "Raise margin_timeout, or raise `rounds` if you have set it."
    if subject.settings.get("rounds"):
        return "Raise rounds."
    return (
        f"Adding rounds stops after {PRECISION_TIMEOUT_S:g} s. Set `rounds` to measure for longer."
    )


def beyond_limit(subject: Subject) -> Iterator[Note]:
    result = subject.result
    if (result.limit_share or 0) > SUSPICIOUS_SHARE:
        cause = (
            "The kernel may move less data than is declared, or keep part of it in cache"
            if result.bound == "memory"
            else "A Winograd or FFT convolution does fewer operations than are counted"
        )
        yield Note(
            f"beyond the limit of {result.bound}",
            f"This rate is over 10% above the measured limit. {cause}. It is also possible that "
            "the machine was busy when the limit was measured.",
        )


RULES = (
    stored,
    missing_figures,
    other_work_than_meant,
    weak_check,
    clock_cost,
    unsettled,
    busy_machine,
    wide_interval,
    imprecise,
    beyond_limit,
)
