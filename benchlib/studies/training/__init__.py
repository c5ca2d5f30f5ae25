"""The study behind `notebooks/training_loop.ipynb`: a step, its loader, and a whole epoch.

The names exported here are used in the measuring processes. The modules `epochs` and `batch_size`
run in the notebook, and need pandas.
"""

from benchlib.studies.training.loaders import Loaders
from benchlib.studies.training.loop import Loop
from benchlib.studies.training.step import Step

__all__ = ["Loaders", "Loop", "Step"]
