"""Compares a time with the least time that the machine's ceilings allow.

This is the roofline model, with a third limit for the cost of calling operators:

    compute time  = FLOPs / peak FLOP rate
    memory time   = traffic / bandwidth for that much data
    overhead time = operators × the time of an operator on one element
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from benchlib.results.records import Ceilings, Pilot

Bound = Literal["compute", "memory", "overhead"]

# The ceilings are measured too, so a case may exceed them slightly without anything being wrong.
SUSPICIOUS_SHARE = 1.1
# A case with no FLOP count that takes this many times its least time must be busy computing.
_UNEXPLAINED_FACTOR = 3
# If the overhead time is this many times the memory time, the case has only a few elements.
_FEW_ELEMENTS_FACTOR = 100
# Calling a complicated operator can cost this many times as much as calling the simplest one.
_EXPENSIVE_CALL_FACTOR = 20

# Data of up to this many times a GPU's cache may lie mostly in it, and so has no memory limit.
CACHED_FACTOR = 2


class RooflinePosition(NamedTuple):
    share: float  # the larger of the compute time and the memory time, over the time taken
    bound: Bound


def best_ceilings(measured: Iterable[Ceilings]) -> dict[int, Ceilings]:
    """For each thread count, the best figure that any of the measurements saw."""
    by_threads: dict[int, Ceilings] = {}
    for new in measured:
        best = by_threads.setdefault(new.threads, Ceilings(threads=new.threads, call_s=new.call_s))
        best.call_s, best.gpu_cache_bytes = min(best.call_s, new.call_s), new.gpu_cache_bytes
        for dtype, rate in new.flops_per_s.items():
            if rate > best.flops_per_s.get(dtype, 0):
                best.flops_per_s[dtype], best.kernels[dtype] = rate, new.kernels[dtype]
        # The pairs are in ascending order, so the dict keeps the highest rate for each size.
        best.bytes_per_s = list(dict(sorted([*best.bytes_per_s, *new.bytes_per_s])).items())
    return by_threads


def peak_flops(ceilings: Ceilings, dtype: str, tf32: bool = False) -> float | None:
    """A 16-bit kernel may widen its operands, so it may also reach the ceiling of float32."""
    usable = [dtype] if dtype == "float64" else [dtype, "float32", *["tf32"] * tf32]
    return max((ceilings.flops_per_s[d] for d in usable if d in ceilings.flops_per_s), default=None)


def _limited_traffic(pilot: Pilot, ceilings: Ceilings) -> float | None:
    """The bytes that must pass the memory's limit."""
    traffic = pilot.work.bytes if pilot.work.traffic is None else pilot.work.traffic
    if (cache := ceilings.gpu_cache_bytes) is None or not traffic:
        return traffic
    # A GPU moves smaller pieces than a CPU's cache lines, so only the elements surely move.
    traffic = min(traffic, pilot.work.bytes or traffic)
    return traffic - cache if traffic > CACHED_FACTOR * cache else None


def position(pilot: Pilot, seconds: float, ceilings: Ceilings) -> RooflinePosition | None:
    """Where a case stands against the ceilings, or None if none of them applies to it."""
    if pilot.gpu.use == "none":
        return None
    least_s: dict[Bound, float] = {}
    if pilot.work.flops and (peak := peak_flops(ceilings, pilot.work.dtype, pilot.gpu.uses_tf32)):
        least_s["compute"] = pilot.work.flops / peak
    if traffic := _limited_traffic(pilot, ceilings):
        least_s["memory"] = traffic / ceilings.bandwidth(traffic)
    if not least_s:
        return None
    share = max(least_s.values()) / seconds
    least_s["overhead"] = overhead_s = (pilot.work.operators or 1) * ceilings.call_s

    has_few_elements = least_s.get("memory", math.inf) * _FEW_ELEMENTS_FACTOR < overhead_s
    if has_few_elements and seconds < overhead_s * _EXPENSIVE_CALL_FACTOR:
        return RooflinePosition(share, "overhead")
    bound = max(least_s, key=lambda name: least_s[name])
    if pilot.work.flops is None and seconds > _UNEXPLAINED_FACTOR * least_s[bound]:
        return RooflinePosition(share, "compute")
    return RooflinePosition(share, bound)
