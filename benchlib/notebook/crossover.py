"""Forwards to `sparse.crossover`, for notebooks that users have copied."""

from benchlib.sparse.crossover import *  # noqa: F403
