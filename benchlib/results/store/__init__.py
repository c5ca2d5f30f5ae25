"""A run on disk: `manifest.json`, and `trials.jsonl` with one record on each line."""

from benchlib.results.store.folder import (
    FORMAT,
    MANIFEST,
    TRIALS,
    Journal,
    check_vacant,
    mark_finished,
    new_manifest,
    open_run,
    paused_gc,
    read_manifest,
    read_run,
    write_manifest,
)
from benchlib.results.store.history import History

__all__ = [
    "FORMAT",
    "MANIFEST",
    "TRIALS",
    "History",
    "Journal",
    "check_vacant",
    "mark_finished",
    "new_manifest",
    "open_run",
    "paused_gc",
    "read_manifest",
    "read_run",
    "write_manifest",
]
