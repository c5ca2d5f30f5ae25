"""A paragraph on how a run was measured, for a paper's section on methods."""

from benchlib.report import units
from benchlib.timing.analysis.pairing import is_crowded
from benchlib.timing.analysis.run_data import RunData
from benchlib.timing.spec.manifest import conditions


def method(run: RunData) -> str:
    if "imported_from" in run._manifest:
        return f"These times were imported from {run._manifest['imported_from']}."
    parts = [_machine(run), _rounds(run), _comparison(run), _checks(run), run._unfinished]
    return " ".join(filter(None, parts))


def _range(values: list[int], noun: str) -> str:
    low, high = min(values), max(values)
    return f"{low:,} to " * (low < high) + units.counted(high, noun)


def _machine(run: RunData) -> str:
    facts, cases = conditions(run._manifest), run._manifest["cases"]
    threads = [int(float(str(case.get("threads", facts["threads"])))) for case in cases]
    host = (
        f"{facts['cpu']} ({units.counted(facts['logical_cores'], 'logical core')}, "
        f"{facts['memory_gib']} GiB of memory)"
    )
    if run._is_on_gpu and facts.get("gpu"):
        host = f"{facts['gpu']}, hosted by {host}"
    names = {"python": "Python", "torch": "PyTorch", "numpy": "NumPy", "cuda": "CUDA"}
    versions = [f"{title} {facts[name]}" for name, title in names.items() if facts.get(name)]
    text = (
        f"Times were measured with benchlib {facts['benchlib']} on {host}, using "
        f"{_range(threads, 'thread')}, under {facts['system']} with {units.listed(versions)}."
    )
    for name, system in list(run._manifest.get("environments", {}).items())[1:]:
        if (version := system["software"].get("torch")) != facts["torch"]:
            text += f" The environment {name} had PyTorch {version}."
    return text


def _rounds(run: RunData) -> str:
    if not (timed := [result for result in run._results if result.status == "ok"]):
        return "No case gave a time."
    facts, counts = conditions(run._manifest), [result.rounds for result in timed]
    place = "each with a new set-up in a new process"
    if facts.get("in_process"):
        place = "each with a new set-up, all in one process"
    elif any(stored.reused_process for stored in run._history.all_rounds):
        place = "each with a new set-up, in processes that served several rounds"
    text = f"After a warm-up, each case was timed in {_range(counts, 'round')}, {place}."
    if facts.get("precision") or facts.get("margin") is not None:
        text += " Rounds were added until the results met a target, or a limit was reached."
    if run._is_on_gpu:
        wall = "The wall clock was read while the device was idle."
        text += f" {wall if facts['clock'] == 'wall' else 'Times are those of the device alone.'}"
    if max(counts) == 1:
        return f"{text} A time is that round's median, and has no confidence interval."
    return (
        f"{text} A time is the geometric mean of the rounds' medians. Its 95% confidence interval "
        "comes from Student's t distribution over the rounds."
    )


def _comparison(run: RunData) -> str:
    if not any(result.verdict and result.speedup for result in run._results):
        return ""
    text = (
        "The variants took turns within each round. A speed-up is the geometric mean, over the "
        "rounds, of the median ratio within a turn."
    )
    if any(is_crowded(trial) for stored in run._history.all_rounds for trial in stored.trials):
        text += " Where threads had to wait for a core, the turns that this delayed were left out."
    return text


def _checks(run: RunData) -> str:
    settings = run._manifest["settings"]
    if not settings["compare"]:
        return ""
    if not settings["check"]:
        return "The variants' outputs were not compared."
    text = "Each variant's output was compared with the baseline's"
    agreed = [r.relative_error for r in run._results if r.status == "ok"]
    if errors := [error for error in agreed if error is not None]:
        text += f", and the largest relative error of those that passed was {max(errors):.1g}"
    if wrong := sum(result.status == "mismatch" for result in run._results):
        text += f". The check failed in {units.counted(wrong, 'case')}, for which no time is given"
    return f"{text}."
