"""Checks what is timed: outputs, changed inputs, caches and decaying data."""
