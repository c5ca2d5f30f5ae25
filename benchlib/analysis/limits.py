"""Sets a time against the machine's limits: the roofline model, with a floor for call overhead."""

import math
from collections.abc import Iterable
from typing import Any

from benchlib.spec.records import Ceilings, Pilot

ABOVE = 1.1
_UNEXPLAINED, _DEAR_CALL, _FEW = 3, 20, 100


def best_ceilings(measured: Iterable[Ceilings]) -> dict[int, Ceilings]:
    """For each thread count, the best figure that any of the measurements saw."""
    best: dict[int, Ceilings] = {}
    for found in measured:
        kept = best.setdefault(found.threads, Ceilings(threads=found.threads, call_s=found.call_s))
        kept.call_s = min(kept.call_s, found.call_s)
        for dtype, rate in found.flops_per_s.items():
            if rate > kept.flops_per_s.get(dtype, 0):
                kept.flops_per_s[dtype], kept.kernels[dtype] = rate, found.kernels[dtype]
        # In ascending order, so that a size's highest rate is the one that stays.
        pairs = sorted(tuple(pair) for pair in (*kept.bytes_per_s, *found.bytes_per_s))
        kept.bytes_per_s = list({int(size): rate for size, rate in pairs}.items())
    return best


def bandwidth(ceilings: Ceilings, working_set: float) -> float:
    """Less data can always move as fast as more; only the cost of a call hides that."""
    sizes = [size for size, _ in ceilings.bytes_per_s]
    start = max((size for size in sizes if size <= working_set), default=sizes[0])
    return max(rate for size, rate in ceilings.bytes_per_s if size >= start)


def peak_flops(ceilings: Ceilings, dtype: str) -> float | None:
    """A 16-bit kernel may widen its operands, so float32's limit is open to it."""
    usable = [dtype] if dtype == "float64" else [dtype, "float32"]
    return max((ceilings.flops_per_s[d] for d in usable if d in ceilings.flops_per_s), default=None)


def against_limits(pilot: Pilot, seconds: float, ceilings: Ceilings) -> dict[str, Any]:
    """`limit_share` is the least time that arithmetic or memory allows, over the time taken."""
    floors = {}
    if pilot.flops and (peak := peak_flops(ceilings, pilot.dtype)):
        floors["compute"] = pilot.flops / peak
    if traffic := pilot.bytes if pilot.traffic is None else pilot.traffic:
        floors["memory"] = traffic / bandwidth(ceilings, traffic)
    if not floors:
        return {}
    share = max(floors.values()) / seconds
    floors["overhead"] = (pilot.operators or 1) * ceilings.call_s
    bound = max(floors, key=lambda name: floors[name])
    # A few elements take no time to compute, however dear the function.
    if floors.get("memory", math.inf) * _FEW < floors["overhead"] > seconds / _DEAR_CALL:
        return {"limit_share": share, "bound": "overhead"}
    # With no FLOP count (sin has none), arithmetic is what remains when nothing else explains it.
    if pilot.flops is None and seconds > _UNEXPLAINED * floors[bound]:
        bound = "compute"
    return {"limit_share": share, "bound": bound}


def excess_warning(bound: str) -> str:
    cause = (
        "a kernel can move less than is declared, or keep part of it in cache"
        if bound == "memory"
        else "a Winograd or FFT convolution does fewer operations than are counted"
    )
    return f"This is over 10% above the measured limit: {cause}; or the limit met a busy machine."
