"""Derives all of a run's warnings from its records and results. No other code creates them.

A rule is a generator function that yields notes. To add one, list it in its module's `RULES`.
"""

from collections.abc import Iterator, Mapping

from benchlib.results.manifest import Manifest, thread_count
from benchlib.results.notes import of_case, of_comparison, of_gpu
from benchlib.results.notes.subject import Subject
from benchlib.results.row import CaseResult, Note
from benchlib.results.store.history import History

_RULES = (*of_case.RULES, *of_gpu.RULES, *of_comparison.RULES)


def add_notes(group: Mapping[int, CaseResult], manifest: Manifest, history: History) -> None:
    """Fill in the notes of a group of variants, or of a single case."""
    for case, result in group.items():
        subject = Subject(case, group, manifest, history)
        if result.status == "ok":
            found = [note for rule in _RULES for note in rule(subject)]
            found += _of_manifest(manifest, thread_count(result.axes, manifest["settings"]))
            result.notes = list({note.text: note for note in found}.values())  # without repeats
        elif result.status == "mismatch":
            result.notes = [
                *of_comparison.one_sided_change(subject),
                *of_comparison.unequal_work(subject),
            ]
            for cause in of_comparison.train_mode(subject):
                result.reason = f"{result.reason.rstrip('.')}. {cause.text}"


def of_run(manifest: Manifest) -> list[Note]:
    """Return the notes that are known before any case has run."""
    threads = max(thread_count(axes, manifest["settings"]) for axes in manifest["cases"])
    return list(_of_manifest(manifest, threads))


def _of_manifest(manifest: Manifest, threads: int) -> Iterator[Note]:
    # Format 1 stores warnings about the calling process as text.
    yield from (Note(text, text) for text in manifest.get("warnings", ()))
    for name in manifest.get("edited_modules", ()):
        yield Note(
            f"edited {name}",
            f"The file of the module {name} has changed since it was imported, so its old code is "
            "timed. Restart the kernel, or reload the module.",
        )
    cores = manifest["environment"]["hardware"].get("usable_cores")
    if cores and threads > max(1, cores):
        yield Note(
            "too many threads",
            f"{threads} threads share the {cores:g} cores that this process may use, so they will "
            "wait for each other. Lower `threads`.",
        )
