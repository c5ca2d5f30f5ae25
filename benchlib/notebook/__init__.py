"""What every notebook uses: checked parameters, and the standard parts of a report."""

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
    "by_name",
    "choice",
    "duration",
    "environment_differences",
    "fastest",
    "findings",
    "footer",
    "limits",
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
