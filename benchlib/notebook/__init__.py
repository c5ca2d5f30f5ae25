"""What the notebooks share: checked parameters, and the standard parts of a report."""

from benchlib.notebook.parameters import Parameters, by_name
from benchlib.notebook.phrases import limits, names, speedup, spread, throughput, verdicts
from benchlib.notebook.sections import findings, footer, results, table
from benchlib.notebook.types import Count, ImageSize, ModelName, Share, choice, shape_of
from benchlib.report.units import duration, number, rate, size

__all__ = [
    "Count",
    "ImageSize",
    "ModelName",
    "Parameters",
    "Share",
    "by_name",
    "choice",
    "duration",
    "findings",
    "footer",
    "limits",
    "names",
    "number",
    "rate",
    "results",
    "shape_of",
    "size",
    "speedup",
    "spread",
    "table",
    "throughput",
    "verdicts",
]
