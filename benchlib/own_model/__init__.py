"""The user's own network: loading it, timing it, profiling it and trying changes on it."""

from benchlib.own_model.changes import CHANGES, UNCHANGED, candidates, changed, recipe
from benchlib.own_model.profile import profiled
from benchlib.own_model.steps import workload
from benchlib.own_model.subject import Subject

__all__ = [
    "CHANGES",
    "UNCHANGED",
    "Subject",
    "candidates",
    "changed",
    "profiled",
    "recipe",
    "workload",
]
