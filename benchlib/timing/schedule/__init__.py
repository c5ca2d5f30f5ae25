"""Decides what is measured when: pilots, rounds, and when to stop. It runs in the caller.

Start reading at `measurement.run_measurement`, and go on to `passes.Schedule`.
"""
