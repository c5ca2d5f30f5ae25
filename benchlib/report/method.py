"""A paragraph on how a run was measured, for a paper's section on methods."""

from collections.abc import Sequence

from benchlib import units
from benchlib.report import inputs
from benchlib.results.manifest import conditions
from benchlib.results.row import NOT_TOLD_APART, CaseResult
from benchlib.results.run_data import RunData
from benchlib.results.stats.estimate import FIXED_LUCK, SIDE_LUCK, keeps_luck

_FIXED_MEMORY = (
    " Where their data stayed at different, fixed addresses in all rounds, the interval allows for "
    f"the effect of memory placement (a standard deviation of {FIXED_LUCK:.0%})."
)


def method(run: RunData, *further: RunData) -> str:
    """Describe how the run was measured. `further` are the report's other runs on this machine."""
    if "imported_from" in run.manifest:
        return f"These times were imported from {run.manifest['imported_from']}."
    runs = [run, *further]
    parts = [
        _machine(run),
        _rounds(run, [result for each in runs for result in each.results]),
        inputs.sentence(run),
        max(map(_comparison, runs), key=len),  # a longer text includes the shorter ones
        _other_work(runs),
        _checks(runs),
        *dict.fromkeys(each.unfinished for each in runs),
    ]
    return " ".join(filter(None, parts))


def _range(values: list[int], noun: str) -> str:
    low, high = min(values), max(values)
    most = units.counted(high, noun)
    return f"{low:,} to {most}" if low < high else most


def hardware(run: RunData) -> str:
    """Return a short sentence on where the run was measured."""
    if "imported_from" in run.manifest:
        return ""
    facts = conditions(run.manifest)
    device = f"{facts['cpu']} with {_threads(run)}"
    if run.is_on_gpu and facts.get("gpu"):
        device = facts["gpu"]
    return f"Measured on {device}, under PyTorch {facts['torch']}."


def _threads(run: RunData) -> str:
    default = conditions(run.manifest)["threads"]
    counts = [str(case.get("threads", default)) for case in run.manifest["cases"]]
    return _range([int(float(count)) for count in counts], "thread")


def _machine(run: RunData) -> str:
    facts = conditions(run.manifest)
    host = (
        f"{facts['cpu']} ({units.counted(facts['logical_cores'], 'logical core')}, "
        f"{facts['memory_gib']} GiB of memory)"
    )
    if run.is_on_gpu and facts.get("gpu"):
        host = f"{facts['gpu']}, hosted by {host}"
    names = {"python": "Python", "torch": "PyTorch", "numpy": "NumPy", "cuda": "CUDA"}
    versions = [f"{title} {facts[name]}" for name, title in names.items() if facts.get(name)]
    text = (
        f"Times were measured with benchlib {facts['benchlib']} on {host}, using "
        f"{_threads(run)}, under {facts['system']} with {units.listed(versions)}."
    )
    for environment, system in list(run.manifest.get("environments", {}).items())[1:]:
        software = system["software"]
        changed = [name for name in names if software.get(name) not in (None, facts.get(name))]
        if versions := [f"{names[name]} {software[name]}" for name in changed]:
            text += f" The environment {environment} had {units.listed(versions)}."
    return text


def _rounds(run: RunData, results: Sequence[CaseResult]) -> str:
    if not (timed := [result for result in results if result.status == "ok"]):
        return "No case gave a time."
    facts, counts = conditions(run.manifest), [result.rounds for result in timed]
    text = f"After a warm-up, each case was timed in {_range(counts, 'round')}, {_processes(run)}"
    if any(keeps_luck(result.costs) for result in timed):
        text += (
            " Where one set-up served all the rounds, the intervals allow for the effect of memory "
            f"placement (a standard deviation of {SIDE_LUCK:.0%} in a speed-up)."
        )
    if facts.get("precision") or facts.get("margin") is not None:
        text += " Rounds were added until the results met a target, or a limit was reached."
    if facts["backward"]:
        text += " A call is a forward pass, and a backward pass from a random upstream gradient."
    if run.is_on_gpu:
        if facts["clock"] == "wall":
            text += " The wall clock was read while the device was idle."
        else:
            text += " Times are those of the device alone."
    if max(counts) == 1:
        return (
            f"{text} A time is the mean for a call in that round, and has no confidence interval."
        )
    return (
        f"{text} A time is the mean for a call. Its 95% confidence interval comes from the "
        "jackknife over the rounds, with Student's t distribution."
    )


def _processes(run: RunData) -> str:
    rounds = run.history.all_rounds
    last = rounds[-1]
    if last.place == "caller" or run.manifest["settings"].get("in_process"):
        text = "all in the calling process."
    elif any(stored.reused_process for stored in rounds):
        processes = "forks of the calling process" if last.place == "fork" else "new processes"
        text = f"in {processes} that served several rounds."
    else:
        process = "a new fork of the calling process" if last.place == "fork" else "a new process"
        text = f"each in {process}."
    if run.manifest["settings"].get("cold_allocator") and last.place != "caller":
        text += " The allocator was left as in a script that has just started."
    if last.why_no_fork:
        text += f" Forking was not possible, because {last.why_no_fork}."
    if last.why_no_fork and last.place == "new":
        text += " The new processes imported all modules from their files."
    return text


def _comparison(run: RunData) -> str:
    if not any(result.verdict and result.speedup for result in run.results):
        return ""
    text = (
        "The variants took turns within each round. A speed-up is the ratio of their total times "
        "in the same turns."
    )
    if any(result.has_fixed_luck for result in run.results):
        text += _FIXED_MEMORY
    return text


def _other_work(runs: Sequence[RunData]) -> str:
    text = ""
    rounds = [stored for run in runs for stored in run.history.all_rounds]
    trials = [trial for stored in rounds for trial in stored.trials]
    if any(trial.retaken for trial in trials):
        # Before format 3, a run dropped such turns.
        fate = "taken again" if runs[0].manifest["format"] >= 3 else "left out"
        text = f"Turns in which other work kept a thread waiting for a core were {fate}."
    if any(trial.disturbed.keys() - set(trial.retaken) for trial in trials):
        text += " Where other work went on for too long, the disturbed turns were kept."
    if lacking := runs[0].manifest["environment"]["software"].get("lacks"):
        text += f" On this system, benchlib lacks these defences against other work: {lacking}."
    return text.strip()


def _checks(runs: Sequence[RunData]) -> str:
    if not (compared := [run for run in runs if run.manifest["settings"]["compare"]]):
        return ""
    results = [r for run in compared if run.manifest["settings"]["check"] for r in run.results]
    if not results:
        return "The variants' outputs were not compared."
    has_gradients = any(result.gradients for result in results)
    checked = "output and gradients were" if has_gradients else "output was"
    text = f"Each variant's {checked} compared with the baseline's"
    agreed = [r.relative_error for r in runs[0].results if r.status == "ok"]
    if errors := [error for error in agreed if error is not None]:
        text += f", and the largest relative error of those that passed was {max(errors):.1g}"
    if too_loose := sum(note.kind == NOT_TOLD_APART for r in results for note in r.notes):
        cases = units.counted(too_loose, "case")
        text += f". In {cases}, the check could not tell it from a wrong one"
    if wrong := sum(result.status == "mismatch" for result in results):
        text += f". The check failed in {units.counted(wrong, 'case')}, for which no time is given"
    return f"{text}."
