"""Plots of a run. Each returns a matplotlib Figure, or None if the run has nothing to show."""

import pkgutil
from typing import Any

from benchlib.plots.bars import memory, phases
from benchlib.plots.ceilings import bandwidth, roofline
from benchlib.plots.figure import Plot
from benchlib.plots.heat_maps import heat_map
from benchlib.plots.lines import scaling
from benchlib.plots.nonzeros import matrices
from benchlib.plots.ratios import speedups
from benchlib.plots.raw import samples
from benchlib.plots.waterfalls import waterfall

__all__ = [
    "Plot",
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
    "waterfall",
]

# Each of these belongs to one study. Notebooks that users have copied look for them here.
_FORWARDED = {
    "history": "benchlib.side_by_side.plots:history",
    "planted": "benchlib.calibration.plots:planted",
    "shares": "benchlib.own_model.plots:shares",
    "side_by_side": "benchlib.side_by_side.plots:by_source",
}


def __getattr__(name: str) -> Any:
    if name in _FORWARDED:
        return pkgutil.resolve_name(_FORWARDED[name])
    raise AttributeError(f"module 'benchlib.plots' has no attribute {name!r}")
