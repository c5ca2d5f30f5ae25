"""The study behind `notebooks/calibration.ipynb`: comparisons whose true answer is known."""

from benchlib.studies.calibration.comparisons import (
    LOADS,
    Answer,
    PlantedComparison,
    ask_benchlib,
    conditions,
    conduct,
    rates,
    schedule,
)
from benchlib.studies.calibration.tricks import try_tricks
from benchlib.studies.calibration.workloads import UNITS, WORKLOADS, planted

__all__ = [
    "LOADS",
    "UNITS",
    "WORKLOADS",
    "Answer",
    "PlantedComparison",
    "ask_benchlib",
    "conditions",
    "conduct",
    "planted",
    "rates",
    "schedule",
    "try_tricks",
]
