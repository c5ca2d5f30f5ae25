"""The caller's side of measuring: it starts workers, schedules rounds and records the trials.

Start reading at `measurement.run_measurement`, and go on to `schedule.Schedule`.
"""
