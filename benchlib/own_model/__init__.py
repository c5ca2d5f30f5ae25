"""The study behind `notebooks/model.ipynb`: loading, timing, profiling and tuning a user's model.

The names below run while measuring, and so import no pandas. The modules `costs`, `profiling`,
`tuning`, `serving` and `plots` run in the notebook.
"""

from benchlib.models.factories import as_input_error
from benchlib.own_model.change_set import ChangeSet
from benchlib.own_model.search import Search
from benchlib.own_model.steps import workload
from benchlib.own_model.subject import Subject
from benchlib.own_model.trace import profiled

__all__ = [
    "ChangeSet",
    "Search",
    "Subject",
    "as_input_error",
    "profiled",
    "workload",
]
