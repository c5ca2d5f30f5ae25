"""Forwards to `own_model.profiling`, for notebooks that users have copied."""

from benchlib.own_model.profiling import *  # noqa: F403
