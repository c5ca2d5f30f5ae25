"""Carries the caller's code and data into the worker processes."""
