"""What every notebook uses: checked parameters, and the standard parts of a report."""

from benchlib.files import subrun_settings
from benchlib.machine.libraries import require
from benchlib.notebook.needs import read_lines
from benchlib.notebook.parameters import read_parameters
from benchlib.notebook.types import (
    Amount,
    Count,
    Duration,
    Environments,
    ImageSize,
    ModelName,
    Percent,
    Percentile,
    Share,
    Size,
    choice,
    shape_of,
)
from benchlib.notebook.values import by_name
from benchlib.report.columns import with_companions as columns
from benchlib.report.fastest import fastest, fastest_in_each
from benchlib.report.phrases import (
    against,
    environment_differences,
    highest,
    limits,
    names,
    speedup,
    spread,
    throughput,
    verdicts,
    with_interval,
)
from benchlib.report.sections import findings, footer, machine_and_command, opening, results, table
from benchlib.shipped import shipped
from benchlib.spec.settings import Precision
from benchlib.units import duration, listed, number, rate, share, size

__all__ = [
    "Amount",
    "Count",
    "Duration",
    "Environments",
    "ImageSize",
    "ModelName",
    "Percent",
    "Percentile",
    "Precision",
    "Share",
    "Size",
    "against",
    "by_name",
    "choice",
    "columns",
    "duration",
    "environment_differences",
    "fastest",
    "fastest_in_each",
    "findings",
    "footer",
    "highest",
    "limits",
    "listed",
    "machine_and_command",
    "names",
    "number",
    "opening",
    "rate",
    "read_lines",
    "read_parameters",
    "require",
    "results",
    "shape_of",
    "share",
    "shipped",
    "size",
    "speedup",
    "spread",
    "subrun_settings",
    "table",
    "throughput",
    "verdicts",
    "with_interval",
]
