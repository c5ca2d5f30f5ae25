"""The instrument. It knows no particular workload and no notebook.

docs/architecture.md lists its folders. Start reading at `schedule/measurement.py`, and for the
statistics at `stats/costs.py`.
"""
