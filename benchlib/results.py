"""What users get back: a `Run` from `measure` or `load`, and a `Comparison` from `compare`."""

import os
from dataclasses import dataclass
from typing import Any

from benchlib.files import expand_user
from benchlib.report import units
from benchlib.timing import store
from benchlib.timing.analysis.case_results import WIDE_INTERVAL_WARNING
from benchlib.timing.analysis.run_data import RunData


class Run(RunData):
    """The results of one measurement. In a notebook, it shows itself as a table and a plot."""

    def _repr_html_(self, heading: str = "") -> str:
        from benchlib.plots.overview import overview  # measuring must work without matplotlib

        return overview(self, heading)


def load(folder: str | os.PathLike[Any]) -> Run:
    """Opens the run that is stored in a folder. The run may be unfinished."""
    path = expand_user(folder)
    return Run(*store.read_run(path), path)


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
        for result in run._results:
            if result.status not in ("ok", "mismatch"):
                raise RuntimeError(
                    f"The {result.axes['variant']} gave no time ({result.status}): "
                    f"{result.reason}\n{result.traceback}".strip()
                )
        candidate = run._results[1]
        verdict = candidate.verdict or "inconclusive"
        return cls(candidate.speedup, candidate.speedup_low, candidate.speedup_high, verdict, run)

    def _repr_html_(self) -> str:
        return self.run._repr_html_(repr(self))

    def __repr__(self) -> str:
        baseline, candidate = self.run._results
        if self.speedup is None:
            return f"{self.verdict}: {' '.join([candidate.reason, *candidate.warnings]).strip()}"
        headline = units.speedup(self.speedup, self.low, self.high, self.verdict)
        if candidate.max_error is not None:
            headline += f", outputs agree (largest error {candidate.max_error:.1g})"
        warnings = dict.fromkeys([*baseline.warnings, *candidate.warnings])
        # Two times can vary together while their ratio, which has its own interval, stays sharp.
        warnings.pop(WIDE_INTERVAL_WARNING, None)
        return "\n".join([headline, *warnings])
