"""A run's records and their store, and the rows, notes and gates that are computed from them.

Start reading at `records.py`, and go on to `case_results.py`. Nothing here measures.
"""
