"""Says on how many inputs, and on which part of the user's data, a run was timed."""

from benchlib.results.records import REPLAYED_ITEMS, DataUse
from benchlib.results.run_data import RunData


def sentence(run: RunData) -> str:
    """Describe the inputs that were timed. Return an empty string if the run has no `inputs`."""
    timed = {case: result.inputs for case, result in enumerate(run.results) if result.inputs}
    if not timed:
        return ""
    low, high = min(timed.values()), max(timed.values())
    count = f"{low:,} to {high:,}" if low < high else f"{high:,}"
    pilot = run.history.pilots[min(timed)]
    if pilot.inputs and (data := pilot.inputs.data):
        has_state = pilot.check.reference == pilot.case and not pilot.check.repeats
        text = _of_data(data, low, count)
        if has_state and high > REPLAYED_ITEMS:
            text += f" Since the calls have state, only {REPLAYED_ITEMS} of them were checked."
        return text
    if high == 1:
        return "Timed on one input, since `inputs` gives the same values each time."
    trials = (trial for case in timed for trial in run.history.good_trials(case).values())
    if not any(trial.inputs and trial.inputs.is_pooled for trial in trials):
        return f"Timed on {count} inputs, a new one for each call."
    return f"Timed on {count} inputs, each of which was used for several calls."


def _of_data(data: DataUse, fewest: int, count: str) -> str:
    """Say which part of the user's data was timed. `fewest` is the lowest count of any case."""
    if fewest == data.total:
        return "Timed on the one input." if fewest == 1 else f"Timed on all {count} inputs."
    if data.total == data.read:
        return f"Timed on a random {count} of the {data.read:,} inputs."
    total = "" if data.total is None else f", of {data.total:,} in all"
    return f"Timed on a random {count} of the first {data.read:,} inputs{total}."
