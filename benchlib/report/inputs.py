"""Says on how many inputs, and on which part of the user's data, a run was timed."""

from benchlib.timing.results.run_data import RunData


def sentence(run: RunData) -> str:
    """It is empty if the run has no `inputs`."""
    timed = {case: result.inputs for case, result in enumerate(run.results) if result.inputs}
    if not timed:
        return ""
    low, high = min(timed.values()), max(timed.values())
    count = f"{low:,} to " * (low < high) + f"{high:,}"
    use = run.history.pilots[min(timed)].inputs
    if use and (data := use.data):
        if low == data.total:
            return "Timed on the one input." if low == 1 else f"Timed on all {count} inputs."
        source = f"the {data.total:,}" if data.total == data.read else f"the first {data.read:,}"
        total = f", of {data.total:,} in all" if data.total not in (None, data.read) else ""
        return f"Timed on a random {count} of {source} inputs{total}."
    if high == 1:
        return "Timed on one input, since `inputs` gives the same values each time."
    trials = [trial for case in timed for trial in run.history.good_trials(case).values()]
    if all(t.inputs and t.inputs.count == t.loops * len(t.seconds) for t in trials):
        return f"Timed on {count} inputs, a new one for each call."
    pools = [trial.inputs.count for trial in trials if trial.inputs]
    size = f"{'up to ' * (min(pools) < max(pools))}{max(pools):,}"
    where = (
        "Where drawing" if len({result.inputs for result in run.results}) > 1 else "Since drawing"
    )
    return (
        f"Timed on {count} inputs. {where} is slow, each round has repeated a new pool of {size}."
    )
