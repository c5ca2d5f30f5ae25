"""What every notebook uses: checked parameters, and the standard parts of a report."""

import pkgutil
from typing import Any

from benchlib.notebook.parameters import Parameters, read_parameters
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
from benchlib.notebook.values import by_name
from benchlib.report.fastest import fastest
from benchlib.report.phrases import (
    against,
    environment_differences,
    limits,
    names,
    speedup,
    spread,
    throughput,
    verdicts,
)
from benchlib.report.sections import findings, footer, opening, results, table
from benchlib.report.units import duration, number, rate, size
from benchlib.shipped import shipped
from benchlib.timing.spec.settings import Precision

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
    "against",
    "benchmark_of",
    "by_name",
    "choice",
    "duration",
    "environment_differences",
    "fastest",
    "findings",
    "footer",
    "limits",
    "line_up",
    "names",
    "number",
    "opening",
    "rate",
    "read_parameters",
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

# Notebooks that users have copied look for these names here. So do those of the modules `costs`,
# `crossover`, `profiling` and `tuning`, which only forward.
_FORWARDED = {
    "benchmark_of": "benchlib.sweep.dry_run:benchmark_of",
    "line_up": "benchlib.side_by_side:compare_runs",
}


def __getattr__(name: str) -> Any:
    if name in _FORWARDED:
        return pkgutil.resolve_name(_FORWARDED[name])
    raise AttributeError(f"module 'benchlib.notebook' has no attribute {name!r}")
