"""The caller's side of measuring: starts workers, schedules rounds and records the trials."""
