"""Plots of a run. Each returns a matplotlib Figure, or None when the run has nothing for it."""

from benchlib.plots.bars import memory, phases
from benchlib.plots.lines import scaling
from benchlib.plots.raw import samples

__all__ = ["memory", "phases", "samples", "scaling"]
