"""What the notebooks share: checked parameters, and the standard parts of a report."""

from typing import Any

from benchlib.notebook.lineup import line_up
from benchlib.notebook.parameters import Parameters, by_name
from benchlib.notebook.phrases import (
    environment_differences,
    limits,
    names,
    speedup,
    spread,
    throughput,
    verdicts,
)
from benchlib.notebook.sections import findings, footer, opening, results, table
from benchlib.notebook.types import (
    Count,
    Duration,
    Environments,
    ImageSize,
    ModelName,
    Percent,
    Share,
    Size,
    choice,
    shape_of,
)
from benchlib.report.units import duration, number, rate, size
from benchlib.shipped import shipped
from benchlib.spec.settings import Precision

__all__ = [
    "Count",
    "Duration",
    "Environments",
    "ImageSize",
    "ModelName",
    "Parameters",
    "Percent",
    "Precision",
    "Share",
    "Size",
    "benchmark_of",
    "by_name",
    "choice",
    "duration",
    "environment_differences",
    "findings",
    "footer",
    "limits",
    "line_up",
    "names",
    "number",
    "opening",
    "rate",
    "results",
    "shape_of",
    "shipped",
    "size",
    "speedup",
    "spread",
    "table",
    "throughput",
    "verdicts",
]


def __getattr__(name: str) -> Any:
    # It reads notebooks, and importing nbformat takes seconds.
    if name == "benchmark_of":
        from benchlib.notebook.rehearsal import benchmark_of

        return benchmark_of
    raise AttributeError(f"module 'benchlib.notebook' has no attribute {name!r}")
