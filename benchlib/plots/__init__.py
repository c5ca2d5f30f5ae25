"""Plots of a run. Each returns a matplotlib Figure, or None when the run has nothing for it."""

from benchlib.plots.bars import memory, phases
from benchlib.plots.limits import bandwidth, roofline
from benchlib.plots.lines import scaling
from benchlib.plots.ratios import heat_map, speedups
from benchlib.plots.raw import samples
from benchlib.plots.shares import shares
from benchlib.plots.sources import history, side_by_side
from benchlib.plots.spy import matrices
from benchlib.plots.truth import planted

__all__ = [
    "bandwidth",
    "heat_map",
    "history",
    "matrices",
    "memory",
    "phases",
    "planted",
    "roofline",
    "samples",
    "scaling",
    "shares",
    "side_by_side",
    "speedups",
]
