"""The study behind `notebooks/model.ipynb`: loading, timing, profiling and tuning a user's model.

The names exported here are used in the measuring processes, so their modules must not import
pandas. The modules `costs`, `profiling`, `tuning`, `serving` and `plots` run in the notebook.
"""

from benchlib.models.factories import as_input_error
from benchlib.studies.model.change_set import ChangeSet
from benchlib.studies.model.search import Search
from benchlib.studies.model.steps import workload
from benchlib.studies.model.subject import Subject
from benchlib.studies.model.trace import profiled

__all__ = [
    "ChangeSet",
    "Search",
    "Subject",
    "as_input_error",
    "profiled",
    "workload",
]
