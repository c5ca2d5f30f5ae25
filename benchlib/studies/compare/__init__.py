"""The study behind `notebooks/compare.ipynb`: stored runs, and published ones, side by side."""

from benchlib.studies.compare.report import compare_runs

__all__ = ["compare_runs"]
