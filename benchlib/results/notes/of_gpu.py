"""Notes on a time that was taken on a CUDA GPU."""

from collections.abc import Iterator
from statistics import fmean

from benchlib import units
from benchlib.results import gpu
from benchlib.results.notes.subject import Subject
from benchlib.results.records import WHY_NO_DEVICE_TIME, GpuState
from benchlib.results.row import Note
from benchlib.results.stats import estimate

# A clock frequency that falls below this share of its highest reading changes a time noticeably.
_CLOCK_SHARE = 0.95
# The limit for throttling is lower, because some cards never hold NVML's maximum frequency, even
# when they are cool.
_THROTTLED_SHARE = 0.8
# If this share of the test kernels had to wait, other work was using the GPU. Stalls on the host
# cause fewer delays than that.
_DELAYED_SHARE = 0.1
# A smaller share is enough evidence if the driver also lists other processes.
_DELAYED_SHARE_WITH_OTHERS = 0.02


def no_device_time(subject: Subject) -> Iterator[Note]:
    use, figures = subject.pilot.gpu.use, subject.result.gpu
    if use == "none":
        yield Note(
            "on the CPU", "The call launches nothing on the GPU, so this is a time on the CPU."
        )
    elif figures and figures.device_s is None:
        why = WHY_NO_DEVICE_TIME[use if use == "other stream" else "waits"]
        yield Note(f"no device time: {use}", f"{why} Only a wall time is reported.")


def _states(subject: Subject) -> list[GpuState]:
    if subject.pilot.gpu.use in (None, "none"):
        return []
    return [trial.gpu for trial in subject.trials.values() if trial.gpu]


def shared_gpu(subject: Subject) -> Iterator[Note]:
    """Warn if other work was using the GPU.

    A process that only holds a context, such as an idle notebook, does not affect the times.
    """
    if not (states := _states(subject)):
        return
    others = max(state.other_processes or 0 for state in states)
    delayed = fmean(state.delayed_share for state in states)
    if delayed >= (_DELAYED_SHARE_WITH_OTHERS if others else _DELAYED_SHARE):
        if others:
            who = "1 other process" if others == 1 else f"{others:,} other processes"
        else:
            who = "other work"
        yield Note(
            "shared GPU",
            f"The GPU is shared with {who}, and {delayed:.0%} of the test kernels had to wait for "
            "it. The times include such waits. Use a GPU that is free.",
        )


def slow_clock(subject: Subject) -> Iterator[Note]:
    states, figures = _states(subject), subject.result.gpu
    readings = [state.sm_mhz for state in states if state.sm_mhz]
    if not (figures and readings):
        return
    if figures.bound_by == "host" and not gpu.is_on_device(subject.settings):
        return  # the measured time does not depend on the GPU's speed
    best = max(state.max_sm_mhz or max(readings) for state in states)
    throttled = [
        s for s in states if s.throttle_reasons and (s.sm_mhz or best) < _THROTTLED_SHARE * best
    ]
    if throttled:
        reasons = sorted({reason for state in throttled for reason in state.throttle_reasons})
        yield Note(
            "throttled",
            f"The GPU was throttled ({', '.join(reasons)}) in {len(throttled)} of {len(states)} "
            f"rounds, to as little as {min(readings):,.0f} of {best:,.0f} MHz. For repeatable "
            "times, lock its clock to a frequency that it can hold.",
        )
    elif min(readings) < _CLOCK_SHARE * max(readings):
        yield Note(
            "moving clock",
            f"The GPU's clock moved from {min(readings):,.0f} to {max(readings):,.0f} MHz between "
            "rounds. For repeatable times, lock its clock.",
        )


def other_clock(subject: Subject) -> Iterator[Note]:
    """Report the speed-up on the other clock, if a side is limited by launching kernels."""
    baseline = subject.baseline
    if not (subject.result.gain and baseline):
        return
    sides = (baseline, subject)
    on_device = gpu.is_on_device(subject.settings)
    if not any(side.result.gpu and side.result.gpu.bound_by == "host" for side in sides):
        return
    other = "wall" if on_device else "device"
    both = (gpu.clock_costs(side.trials, other) for side in sides)
    if ratio := estimate.speedup(*both):
        found = ratio.estimate()
        yield Note(
            "bound by launching",
            "Launching a call takes longer than its work on the GPU. "
            f"clock='{other}' shows a speed-up of "
            f"{units.ratio(found.value, found.low, found.high)}.",
        )


RULES = (no_device_time, shared_gpu, slow_clock, other_clock)
