"""A run's records and their store, and the rows, notes and gates that are computed from them.

Start reading at `records.py`, and continue with `case_results.py`. This package measures nothing.
"""
