"""Forwards to `own_model.costs`, for notebooks that users have copied."""

from benchlib.own_model.costs import *  # noqa: F403
