"""Where a round runs: a fork of a template, a new interpreter, or the caller.

Start reading at `commands.Worker`, which is all that the schedule can ask of such a process.
"""
