"""From a run's records to rows, notes and gates. Start reading at `case_results.py`."""
