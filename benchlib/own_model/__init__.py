"""The study behind `notebooks/model.ipynb`: loading, timing, profiling and tuning a user's model.

The names below run in the workers, and so import no pandas. The modules `costs`, `profiling`,
`tuning` and `plots` run in the notebook.
"""

from benchlib.own_model.search import Search
from benchlib.own_model.steps import workload
from benchlib.own_model.subject import Subject
from benchlib.own_model.trace import profiled

__all__ = ["Search", "Subject", "profiled", "workload"]
