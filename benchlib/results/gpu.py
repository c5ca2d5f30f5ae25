"""Computes a row's GPU columns: device and host time, the bottleneck, and the clock frequency."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from benchlib.results.manifest import StoredSettings
from benchlib.results.records import Pilot, Round, Trial
from benchlib.results.stats import estimate
from benchlib.results.stats.costs import Costs, Trials, costs


@dataclass(kw_only=True)
class GpuFigures:
    """The extra columns of a run on CUDA. A user's column of the same name takes precedence."""

    device: Literal["cuda", "cpu"]  # "cpu" if the call launches nothing on the GPU
    wall_s: float | None = None  # set only if `mean_s` is the device time
    device_s: float | None = None
    host_s: float | None = None
    bound_by: Literal["device", "host"] | None = None
    workspace_bytes: int | None = None
    sm_mhz: float | None = None
    fresh_rounds: int = 0


def is_on_device(settings: StoredSettings) -> bool:
    """Return whether the run compares device time instead of wall time."""
    return settings.get("clock") == "device"


def figures(pilot: Pilot, trials: Trials, rounds: Sequence[Round], on_device: bool) -> GpuFigures:
    result = GpuFigures(
        device="cpu" if pilot.gpu.use == "none" else "cuda",
        workspace_bytes=pilot.memory.workspace_bytes,
        sm_mhz=typical_sm_mhz(list(trials.values())),
        fresh_rounds=sum(not stored.reused_process for stored in rounds),
    )
    if host := clock_costs(trials, "host"):
        device = costs(trials) if on_device else clock_costs(trials, "device")
        result.device_s, result.host_s = estimate.time(device).value, estimate.time(host).value
        if on_device:
            result.wall_s = estimate.time(clock_costs(trials, "wall")).value
        result.bound_by = "host" if result.host_s > result.device_s else "device"
    return result


def clock_costs(trials: Trials, clock: str) -> Costs:
    """Return the costs on the "wall", "device" or "host" clock.

    Only the few turns that have read all three clocks are used.
    """
    on_clock = {}
    for number, trial in trials.items():
        if both := trial.both_clocks:
            seconds = getattr(both, f"{clock}_s")
            on_clock[number] = replace(trial, turns=both.turns, seconds=seconds, retaken=[])
    return costs(on_clock)


def typical_sm_mhz(trials: Sequence[Trial]) -> float | None:
    readings = [trial.gpu.sm_mhz for trial in trials if trial.gpu and trial.gpu.sm_mhz]
    return median(readings) if readings else None
