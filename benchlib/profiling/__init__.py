"""Measures where a call spends its time, by operator, module and line, and the machine's limits."""
