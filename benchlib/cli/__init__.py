"""The `benchlib` command, with its sweeps of configs and its comparison of files."""

from benchlib.cli.commands import main

__all__ = ["main"]
