"""The `benchlib` command-line tool."""

from benchlib.cli.commands import main

__all__ = ["main"]
