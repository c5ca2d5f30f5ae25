"""Forwards to `own_model.tuning`, for notebooks that users have copied."""

from benchlib.own_model.tuning import *  # noqa: F403
