"""Converts records from older formats to the current format as they are read."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from benchlib.results.records import Round

Fields = dict[str, Any]

# In format 1, a pilot's fields are not nested. For each nested part, this lists its fields, or maps
# their current names to their names in format 1.
_PILOT_PARTS = {
    "warmup": {"call_s": "call_s", "calls": "warmup_calls", "trend": "drift"},
    "process": ("active_threads",),
    "work": ("flops", "bytes", "items", "item_name", "traffic", "operators", "dtype"),
    "compilation": {"seconds": "compile_s", "graphs": "graphs", "graph_breaks": "graph_breaks"},
    "memory": ("peak_bytes", "held_bytes", "workspace_bytes"),
    "gpu": {"use": "gpu_use", "held_sampling": "held_sampling", "uses_tf32": "uses_tf32"},
    "check": ("reference", "max_error", "relative_error", "repeats"),
    "signs": (
        *("changed_inputs", "changed_variables", "returns_old_result", "records_gradients"),
        *("new_values_s", "repeated_values_s"),
    ),
    "sources": {"digest": "source_digest"},
}
# Format 1 records the waiting of a whole trial. At this share or above, its samples count as
# disturbed.
_DISTURBING_WAIT = 0.1
# If a case has fewer rounds with an undisturbed turn than this, all its turns count.
_MIN_ROUNDS = 3


def from_format_1(record: Fields) -> Fields:
    if record["kind"] == "pilot":
        return _outcome(record) | _pilot_parts(record)
    if record["kind"] == "round":
        return record | {"trials": [_outcome(t) | _disturbed(t) for t in record["trials"]]}
    return record


def leave_out_disturbed_turns(rounds: Sequence[Round]) -> None:
    """Mark each turn that was disturbed for any variant as not counted.

    This is for formats 1 and 2, which did not repeat disturbed turns.
    """
    disturbed = [{turn for trial in stored.trials for turn in trial.disturbed} for stored in rounds]
    total_rounds: Counter[int] = Counter()  # by case
    usable_rounds: Counter[int] = Counter()  # those that have an undisturbed turn
    for stored, turns in zip(rounds, disturbed, strict=True):
        for trial in stored.trials:
            if trial.status == "ok":
                total_rounds[trial.case] += 1
                if not turns.issuperset(trial.turns):
                    usable_rounds[trial.case] += 1
    needs_all_turns = {
        case
        for case, total in total_rounds.items()
        if usable_rounds[case] < min(_MIN_ROUNDS, total)
    }
    for stored, turns in zip(rounds, disturbed, strict=True):
        if not any(trial.case in needs_all_turns for trial in stored.trials):
            for trial in stored.trials:
                trial.retaken = sorted(turns)


def _outcome(fields: Fields) -> Fields:
    return {**fields, "stored_warnings": dict(fields).get("warnings", [])}


def _pilot_parts(pilot: Fields) -> Fields:
    parts = {}
    for part, names in _PILOT_PARTS.items():
        old_names = names if isinstance(names, dict) else {name: name for name in names}
        parts[part] = {new: pilot[old] for new, old in old_names.items() if old in pilot}
    return parts


def _disturbed(trial: Fields) -> Fields:
    """Return a trial's `disturbed` field, estimated from its total share of waiting.

    Some trials in format 1 also list their undisturbed turns, as `calm_turns`.
    """
    waiting, calm = trial.get("waiting") or 0, trial.get("calm_turns")
    if calm is None and waiting < _DISTURBING_WAIT:
        return {}
    turns = trial.get("turns", [])
    hit = [turn for turn in turns if turn not in (calm or ())]
    share = min(1, max(waiting * len(turns) / max(1, len(hit)), _DISTURBING_WAIT))
    return {"disturbed": dict.fromkeys(hit, share)}
