"""Plots of a run. Each function returns a `Plot`, or None if the run has nothing to show.

The arguments `by`, `colour`, `marker`, `rows` and `columns` take the name of an axis or a list of
names. `where` selects cases by their values, as in `where={"batch": [1, 32]}`.
"""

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
    "matrices",
    "memory",
    "phases",
    "roofline",
    "samples",
    "scaling",
    "speedups",
    "waterfall",
]
