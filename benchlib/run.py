"""What users get back: a `Run` from `measure` or `load`, and a `Comparison` from `compare`."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from benchlib.errors import InputError, NoTime
from benchlib.files import expand_user
from benchlib.report import inputs, passes, units
from benchlib.results import store
from benchlib.results.row import CaseResult
from benchlib.results.run_data import RunData
from benchlib.spec.settings import read_margin

if TYPE_CHECKING:
    import pandas as pd


class Run(RunData):
    """The results of one measurement. In a notebook, it shows itself as a table and a plot."""

    def explanation(self) -> "pd.DataFrame":
        """Returns a row for each variant and operator, with the biggest change of time first.

        It needs `explain=True`. Without variants, the rows give each case's time by operator and
        line. `.attrs["sentences"]` sums the rows up in words.
        """
        from benchlib.report import breakdown, explanation  # measuring must work without pandas

        settings = self.manifest["settings"]
        if not settings.get("explain"):
            raise InputError("This run has no profile. Measure it again with explain=True.")
        return explanation.table(self) if settings["compare"] else breakdown.table(self)

    def assert_no_slower(self, margin: str | float | None = None) -> None:
        """Raises AssertionError unless every variant is shown to be at most this much slower.

        `margin` is such as "3%", and by default the one that the run was measured with. A mismatch,
        a new failure and a case that the rounds can't decide all fail too. This measures nothing.
        """
        from benchlib.report.margin import Gate

        __tracebackhide__ = True  # pytest then points to the caller
        settings = self.manifest["settings"]
        if not settings["compare"]:
            raise InputError("This run has no variants. Measure it with compare or environments.")
        if (margin := settings.get("margin") if margin is None else margin) is None:
            raise InputError("Give a margin, such as assert_no_slower('3%').")
        if not (gate := Gate.of(self, read_margin(margin))).has_passed:
            raise AssertionError("\n".join([gate.headline(), *gate.objections()]))

    def method(self) -> str:
        """A paragraph for a paper: the hardware, the versions, the rounds and the checks."""
        from benchlib.report.method import method

        return method(self)

    def __str__(self) -> str:
        from benchlib.report import explanation, fastest, summary, tables

        lines = [
            summary.TOO_BUSY if summary.was_too_busy([self]) else "",
            *fastest.fastest(self),
            *summary.failing_variants(self),
            *explanation.sentences(self),
            passes.checked_gradients(self),
            self.unfinished,
            inputs.sentence(self),
        ]
        shown = tables.readable(self).drop(columns=["reason", "warnings"], errors="ignore")
        notes = [*(text for text, _ in summary.problems(self)), *summary.warnings(self)]
        parts = [*filter(None, lines), tables.as_text(shown), *notes]
        return "\n".join(parts)

    def _repr_html_(self, heading: str = "") -> str:
        from benchlib.plots.overview import overview  # measuring must work without matplotlib

        return overview(self, heading)


def load(folder: str | os.PathLike[Any]) -> Run:
    """Opens the run that is stored in a folder. The run may be unfinished."""
    path = expand_user(folder)
    return Run(*store.read_run(path), path)


def no_time(result: CaseResult) -> NoTime:
    name = result.axes["variant"]
    who = f"The {name}" if name in ("baseline", "candidate") else f"`{name}`"
    return NoTime(f"{who} gave no time ({result.status}): {result.reason}", result.traceback)


@dataclass(frozen=True, repr=False)
class Comparison:
    """`speedup` is the baseline's time over the candidate's; `low` and `high` bound it at 95%.

    A figure that is unknown is None. `run` holds the times and samples.
    """

    speedup: float | None
    low: float | None
    high: float | None
    verdict: str
    run: Run

    @classmethod
    def of(cls, run: Run) -> "Comparison":
        """Reads a run of two variants. Raises RuntimeError if either one failed."""
        for result in run.results:
            if result.status not in ("ok", "mismatch"):
                raise no_time(result)
        candidate = run.results[1]
        verdict = candidate.verdict or "inconclusive"
        return cls(candidate.speedup, candidate.speedup_low, candidate.speedup_high, verdict, run)

    def explanation(self) -> "pd.DataFrame":
        """See `Run.explanation`."""
        return self.run.explanation()

    def by_input(self) -> "pd.DataFrame":
        """See `Run.by_input`."""
        return self.run.by_input()

    def assert_no_slower(self, margin: str | float | None = None) -> None:
        """See `Run.assert_no_slower`."""
        __tracebackhide__ = True
        self.run.assert_no_slower(margin)

    def _repr_html_(self) -> str:
        return self.run._repr_html_(self._summary().partition("\n")[0])

    def __repr__(self) -> str:
        if not self.run.explanations:
            return self._summary()
        from benchlib.report import explanation

        return "\n".join([self._summary(), explanation.sentence(self.run.explanations[0])])

    def _summary(self) -> str:
        baseline, candidate = self.run.results
        if self.speedup is None:
            reason = f"{candidate.reason.rstrip('.')}." * bool(candidate.reason)
            return f"{self.verdict}: {' '.join([reason, *candidate.warnings]).strip()}"
        headline = units.speedup(self.speedup, self.low, self.high, self.verdict)
        if not (check := self.run.history.pilots[1].check).tells_apart:
            headline += ", outputs not told apart from a wrong answer"
        elif candidate.max_error is not None and check.is_informative:
            headline += f", {passes.what_agrees([check.gradients])}"
            headline += f" (largest absolute difference {candidate.max_error:.1g})"
        if changes := passes.phase_changes(candidate):
            headline += f"\n{changes[0].upper()}{changes[1:]}."
        calls = f"The times come from {baseline.calls:,} and {candidate.calls:,} calls."
        extent = f"{calls} {inputs.sentence(self.run)}".strip()
        warnings = dict.fromkeys([*baseline.warnings, *candidate.warnings])
        return "\n".join(filter(None, [headline, *warnings, extent]))
