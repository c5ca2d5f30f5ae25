"""From samples to verdicts. Nothing here measures.

Read `costs.py` (what each round took), `estimate.py` (ratios and intervals) and `verdicts.py`.
"""
