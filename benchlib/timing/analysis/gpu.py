"""What a row says of a GPU: both clocks, which of them bounds the call, and the GPU's state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Literal

from benchlib.timing.analysis import stats
from benchlib.timing.spec.records import WHY_NO_DEVICE_TIME, GpuState, Pilot, Round, Trial

# A clock that is this far below its best, or that moves this much, changes a time noticeably.
_CLOCK_SHARE = 0.95
# If this share of the test kernels had to wait, others had the GPU. The host stalls less often.
_DELAYED_SHARE = 0.1
# Less is enough if the driver also lists other processes.
_DELAYED_SHARE_WITH_OTHERS = 0.02


@dataclass(kw_only=True)
class GpuFigures:
    """The further columns of a run on CUDA. A user's own column of the same name wins."""

    device: Literal["cuda", "cpu"]  # "cpu" if the call launches nothing on the GPU
    wall_s: float | None = None  # only if it is not `median_s`
    device_s: float | None = None
    host_s: float | None = None
    bound_by: Literal["device", "host"] | None = None
    workspace_bytes: int | None = None
    sm_mhz: float | None = None
    fresh_rounds: int = 0


def figures(
    pilot: Pilot, trials: Sequence[Trial], rounds: Sequence[Round], on_device: bool
) -> GpuFigures:
    result = GpuFigures(
        device="cpu" if pilot.gpu_use == "none" else "cuda",
        workspace_bytes=pilot.workspace_bytes,
        sm_mhz=typical_sm_mhz(trials),
        fresh_rounds=sum(not stored.reused_process for stored in rounds),
    )
    if both := [trial.both_clocks for trial in trials if trial.both_clocks]:
        device = [trial.seconds for trial in trials] if on_device else [b.device_s for b in both]
        result.device_s, result.host_s = _time(device), _time([b.host_s for b in both])
        result.wall_s = _time([b.wall_s for b in both]) if on_device else None
        result.bound_by = "host" if result.host_s > result.device_s else "device"
    return result


def _time(rounds: Sequence[Sequence[float]]) -> float:
    return stats.mean_over_rounds([median(samples) for samples in rounds]).value


def typical_sm_mhz(trials: Sequence[Trial]) -> float | None:
    readings = [trial.gpu.sm_mhz for trial in trials if trial.gpu and trial.gpu.sm_mhz]
    return median(readings) if readings else None


def warnings(
    pilot: Pilot, trials: Sequence[Trial], found: GpuFigures, on_device: bool
) -> list[str]:
    if pilot.gpu_use == "none":
        return ["The call launches nothing on the GPU, so this is a time on the CPU."]
    messages = []
    if found.device_s is None:
        use = pilot.gpu_use if pilot.gpu_use == "other stream" else "waits"
        messages.append(f"{WHY_NO_DEVICE_TIME[use]} So it has only a wall time.")
    if states := [trial.gpu for trial in trials if trial.gpu]:
        messages += _neighbours(states)
        if on_device or found.bound_by != "host":  # or else the GPU's speed is not what is read
            messages += _slow_clock(states)
    return messages


def _neighbours(states: Sequence[GpuState]) -> list[str]:
    """A process that only holds a context, such as an idle notebook, changes no time."""
    others = max(state.other_processes or 0 for state in states)
    delayed = fmean(state.delayed_share for state in states)
    if delayed < (_DELAYED_SHARE_WITH_OTHERS if others else _DELAYED_SHARE):
        return []
    who = f"{others:,} other process{'es' * (others > 1)}" if others else "other work"
    return [
        f"The GPU is shared with {who}, and {delayed:.0%} of the test kernels had to wait for it. "
        "The times include such waits. Use a GPU that is free."
    ]


def _slow_clock(states: Sequence[GpuState]) -> list[str]:
    if not (readings := [state.sm_mhz for state in states if state.sm_mhz]):
        return []
    best = max(state.max_sm_mhz or max(readings) for state in states)
    throttled = [
        state
        for state in states
        if state.throttle_reasons and (state.sm_mhz or best) < _CLOCK_SHARE * best
    ]
    if throttled:
        reasons = sorted({reason for state in throttled for reason in state.throttle_reasons})
        return [
            f"The GPU was throttled ({', '.join(reasons)}) in {len(throttled)} of {len(states)} "
            f"rounds, to as little as {min(readings):,.0f} of {best:,.0f} MHz. For times that "
            "repeat, lock it to a clock that it can hold."
        ]
    if min(readings) < _CLOCK_SHARE * max(readings):
        return [
            f"The GPU's clock moved from {min(readings):,.0f} to {max(readings):,.0f} MHz between "
            "rounds. For times that repeat, lock it."
        ]
    return []


def other_clock(
    baseline: Mapping[int, Trial], candidate: Mapping[int, Trial], on_device: bool
) -> list[str]:
    """For a comparison in which launching bounds a side: what the other clock shows."""
    old, new = (_on_other_clock(trials, on_device) for trials in (baseline, candidate))
    paired = {n: new[n] for n in old.keys() & new.keys() if set(old[n].turns) & set(new[n].turns)}
    if (ratio := stats.speedup(old, paired, allow_for_load=False)) is None:
        return []
    other = "wall" if on_device else "device"
    interval = f" [{ratio.low:.3f}, {ratio.high:.3f}]" if ratio.low and ratio.high else ""
    return [
        "Launching a call takes longer than its work on the GPU. "
        f"clock='{other}' shows a speed-up of {ratio.value:.3f}x{interval}."
    ]


def _on_other_clock(trials: Mapping[int, Trial], on_device: bool) -> dict[int, Trial]:
    return {
        number: replace(
            trial, turns=both.turns, seconds=both.wall_s if on_device else both.device_s
        )
        for number, trial in trials.items()
        if (both := trial.both_clocks)
    }
