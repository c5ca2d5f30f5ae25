"""Decides whether a new measurement may add its trials to a stored run."""

from benchlib.timing.spec.cases import Case
from benchlib.timing.spec.manifest import Manifest, conditions, describe_changes


def obstacles_to_resuming(old: Manifest, new: Manifest) -> list[str]:
    """A phrase for each difference that forbids resuming."""
    if old["format"] != new["format"]:
        return [f"the format of stored runs ({old['format']} → {new['format']})"]
    # Raising a timeout is the usual cure for a case that hung, or that was left unjudged.
    ignored = ("timeout", "margin_timeout")
    changes = describe_changes(conditions(old), conditions(new), ignored)
    if old["cases"] != new["cases"]:
        return [*changes, f"the cases ({_describe_case_change(old['cases'], new['cases'])})"]
    before, after = old["fingerprints"], new["fingerprints"]
    return changes + [name for name in before | after if before.get(name) != after.get(name)]


def _describe_case_change(old: list[Case], new: list[Case]) -> str:
    for axis in dict.fromkeys(axis for case in (*old, *new) for axis in case):
        before, after = (list(dict.fromkeys(c.get(axis) for c in cases)) for cases in (old, new))
        if before != after:
            return f"{axis}: {before} → {after}"
    return f"{len(old)} → {len(new)}, or their order"
