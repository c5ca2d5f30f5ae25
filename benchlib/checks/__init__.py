"""Checks on the timed work: its outputs, changed inputs, caches and decaying data."""
