"""Runs and times the cases of a measurement, and writes the records.

This package does not depend on any particular workload or notebook. Start reading at
`measurement.py`. docs/architecture.md follows one comparison through the files.
"""
