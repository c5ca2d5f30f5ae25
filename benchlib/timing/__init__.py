"""The instrument. It knows no particular workload and no notebook.

Data flows through its parts in this order: spec, worker, runner, store, analysis.
"""
