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
# A case without a FLOP count is taken as compute-bound if it takes this many times its least time.
_UNEXPLAINED_FACTOR = 3
# If the overhead time is this many times the memory time, the case has only a few elements.
_FEW_ELEMENTS_FACTOR = 100
# Calling a complicated operator can cost this many times as much as calling the simplest one.
_EXPENSIVE_CALL_FACTOR = 20

# Data up to this many times the size of a GPU's cache may mostly stay in it, so no memory limit
# applies.
CACHED_FACTOR = 2


class RooflinePosition(NamedTuple):
    share: float  # the larger of the compute time and the memory time, divided by the real time
    bound: Bound


def best_ceilings(measured: Iterable[Ceilings]) -> dict[int, Ceilings]:
    """Merge measurements into the best values seen for each thread count."""
    by_threads: dict[int, Ceilings] = {}
    for new in measured:
        best = by_threads.setdefault(new.threads, Ceilings(threads=new.threads, call_s=new.call_s))
        best.call_s = min(best.call_s, new.call_s)
        best.gpu_cache_bytes = new.gpu_cache_bytes
        for dtype, rate in new.flops_per_s.items():
            if rate > best.flops_per_s.get(dtype, 0):
                best.flops_per_s[dtype] = rate
                best.kernels[dtype] = new.kernels[dtype]
        # The pairs are in ascending order, so the dict keeps the highest rate for each size.
        best.bytes_per_s = list(dict(sorted([*best.bytes_per_s, *new.bytes_per_s])).items())
    return by_threads


def peak_flops(ceilings: Ceilings, dtype: str, tf32: bool = False) -> float | None:
    """Return the highest FLOP rate that a kernel of this dtype could reach, if it was measured.

    A 16-bit kernel may widen its operands, so the ceiling of float32 applies to it too.
    """
    usable = [dtype]
    if dtype != "float64":
        usable.append("float32")
        if tf32:
            usable.append("tf32")
    return max((ceilings.flops_per_s[d] for d in usable if d in ceilings.flops_per_s), default=None)


def _limited_traffic(pilot: Pilot, ceilings: Ceilings) -> float | None:
    """Return the number of bytes to which the memory bandwidth limit applies."""
    traffic = pilot.work.bytes if pilot.work.traffic is None else pilot.work.traffic
    if (cache := ceilings.gpu_cache_bytes) is None or not traffic:
        return traffic
    # A GPU transfers smaller pieces than a CPU's cache lines, so count only the elements' own
    # bytes.
    traffic = min(traffic, pilot.work.bytes or traffic)
    return traffic - cache if traffic > CACHED_FACTOR * cache else None


def position(pilot: Pilot, seconds: float, ceilings: Ceilings) -> RooflinePosition | None:
    """Return a case's share of the limit and its bottleneck, or None if no ceiling applies."""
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
