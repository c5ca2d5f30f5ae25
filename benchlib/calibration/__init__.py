"""Comparisons whose true answer is known, to see how often a timer gives it."""

from benchlib.calibration.trials import (
    LOADS,
    Answer,
    Trial,
    ask_benchlib,
    conditions,
    conduct,
    rates,
    schedule,
)
from benchlib.calibration.workloads import UNITS, WORKLOADS, planted

__all__ = [
    "LOADS",
    "UNITS",
    "WORKLOADS",
    "Answer",
    "Trial",
    "ask_benchlib",
    "conditions",
    "conduct",
    "planted",
    "rates",
    "schedule",
]
