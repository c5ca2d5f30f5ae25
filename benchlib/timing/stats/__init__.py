"""From samples to verdicts. Nothing here measures.

Read `costs.py` (which turns count), `estimate.py` (the ratio and its interval) and `verdicts.py`.
"""
