"""The instrument. It knows no particular workload and no notebook, and it only writes records.

Start reading at `measurement.py`. docs/architecture.md follows one comparison through the files.
"""
