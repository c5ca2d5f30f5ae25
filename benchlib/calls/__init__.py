"""Calls a workload: its inputs, the stopwatch, and the finishing of work that it has put off."""
