"""The result types: `Run` from `measure` or `load`, and `Comparison` from `compare`."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from benchlib import units
from benchlib.errors import InputError, NoTime
from benchlib.files import expand_user
from benchlib.report import inputs, passes
from benchlib.results import store
from benchlib.results.row import CaseResult
from benchlib.results.run_data import RunData
from benchlib.spec.settings import read_margin

if TYPE_CHECKING:
    import pandas as pd


class Run(RunData):
    """The results of one measurement, as returned by `measure` and `load`.

    Print it for a summary, or call `table()` for a DataFrame. A notebook shows it as a table and a
    plot.
    """

    def explanation(self) -> "pd.DataFrame":
        """Return a table of the time by operator. The run must have `explain=True`.

        With variants, there is a row for each variant and operator, with the biggest change first.
        Without variants, the rows give each case's time by operator and source line.
        `.attrs["sentences"]` summarises the table in words.
        """
        from benchlib.report import breakdown, explanation  # measuring must work without pandas

        settings = self.manifest["settings"]
        if not settings.get("explain"):
            raise InputError("This run has no profile. Measure it again with explain=True.")
        return explanation.table(self) if settings["compare"] else breakdown.table(self)

    def assert_no_slower(self, margin: str | float | None = None) -> None:
        """Raise AssertionError unless every variant is shown to be at most `margin` slower.

        `margin` is a share such as "3%". By default, it is the margin that the run was measured
        with. A mismatch, a new failure and a case that is too noisy to decide also fail the
        assertion. This method does not measure anything.
        """
        from benchlib.report.margin import Gate

        __tracebackhide__ = True  # pytest then points to the caller
        settings = self.manifest["settings"]
        if not settings["compare"]:
            raise InputError("This run has no variants. Measure it with compare or environments.")
        if margin is None:
            margin = settings.get("margin")
        if margin is None:
            raise InputError("Give a margin, such as assert_no_slower('3%').")
        gate = Gate.of(self, read_margin(margin))
        if not gate.has_passed:
            raise AssertionError("\n".join([gate.headline(), *gate.objections()]))

    def method(self) -> str:
        """Return a paragraph for a paper on the hardware, versions, rounds and checks."""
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
    """Load the `Run` that is stored in a folder. The run may be unfinished."""
    path = expand_user(folder)
    return Run(*store.read_run(path), path)


def no_time_error(result: CaseResult) -> NoTime:
    name = result.axes["variant"]
    who = f"The {name}" if name in ("baseline", "candidate") else f"`{name}`"
    return NoTime(f"{who} gave no time ({result.status}): {result.reason}", result.traceback)


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare` for one candidate. A number that is unknown is None.

    Attributes:
        speedup: The baseline's time divided by the candidate's. Above 1, the candidate is faster.
        low: The lower end of the speed-up's 95% confidence interval.
        high: The upper end of that interval.
        verdict: "faster", "slower", "same", "inconclusive", or "mismatch" if the outputs differ.
        run: The underlying `Run`, which holds the times and samples.
    """

    speedup: float | None
    low: float | None
    high: float | None
    verdict: str
    run: Run

    @classmethod
    def of(cls, run: Run) -> "Comparison":
        """Make a Comparison from a run of two variants. Raise RuntimeError if either failed."""
        for result in run.results:
            if result.status not in ("ok", "mismatch"):
                raise no_time_error(result)
        candidate = run.results[1]
        verdict = candidate.verdict or "inconclusive"
        return cls(candidate.speedup, candidate.speedup_low, candidate.speedup_high, verdict, run)

    def explanation(self) -> "pd.DataFrame":
        """Return a table of the change in time by operator. See `Run.explanation`."""
        return self.run.explanation()

    def by_input(self) -> "pd.DataFrame":
        """Return a table of both times on each input. See `Run.by_input`."""
        return self.run.by_input()

    def assert_no_slower(self, margin: str | float | None = None) -> None:
        """Assert that the candidate is at most `margin` slower. See `Run.assert_no_slower`."""
        __tracebackhide__ = True
        self.run.assert_no_slower(margin)

    def _repr_html_(self) -> str:
        return self.run._repr_html_(self._headline())

    def __repr__(self) -> str:
        if not self.run.explanations:
            return self._summary()
        from benchlib.report import explanation

        return "\n".join([self._summary(), explanation.sentence(self.run.explanations[0])])

    def _headline(self) -> str:
        candidate = self.run.results[1]
        if self.speedup is None:
            reason = f"{candidate.reason.rstrip('.')}." if candidate.reason else ""
            return f"{self.verdict}: {' '.join([reason, *candidate.warnings]).strip()}"
        headline = units.speedup(self.speedup, self.low, self.high, self.verdict)
        check = self.run.history.pilots[1].check
        if not check.tells_apart:
            headline += ", but a wrong output would have passed the check too"
        elif candidate.max_error is not None and check.is_informative:
            headline += f", {passes.what_agrees([check.gradients])}"
            headline += f" (largest absolute difference {candidate.max_error:.1g})"
        elif check.reference is not None and check.is_informative and not check.unchecked:
            headline += ", outputs pass the check"  # a user's own check gives no `max_error`
        return headline

    def _summary(self) -> str:
        if self.speedup is None:
            return self._headline()
        baseline, candidate = self.run.results
        lines = [self._headline()]
        if changes := passes.phase_changes(candidate):
            lines.append(f"{changes[0].upper()}{changes[1:]}.")
        lines += dict.fromkeys([*baseline.warnings, *candidate.warnings])
        calls = (
            f"The baseline was timed in {baseline.calls:,} calls, and the candidate in "
            f"{candidate.calls:,}."
        )
        lines.append(f"{calls} {inputs.sentence(self.run)}".strip())
        return "\n".join(lines)
