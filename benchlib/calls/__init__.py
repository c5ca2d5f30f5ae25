"""Calls a workload: provides its inputs, times it, and finishes any work that it defers."""
