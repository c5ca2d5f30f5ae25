"""The statistics that turn samples into verdicts. This package measures nothing.

Read `costs.py` (what each round took), `estimate.py` (ratios and intervals) and `verdicts.py`.
"""
