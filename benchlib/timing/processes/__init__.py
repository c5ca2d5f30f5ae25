"""Where a round runs: a fork of the caller, the caller itself, or a new Python.

Start reading at `commands.Worker`, which is all that the schedule can ask of such a process.
"""
