"""A run's records, and the tables that are made from them."""

import copy
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchlib.errors import InputError
from benchlib.timing.analysis.case_results import CaseResult, case_results
from benchlib.timing.analysis.roofline import best_ceilings
from benchlib.timing.spec.manifest import Manifest
from benchlib.timing.spec.records import Ceilings
from benchlib.timing.store import History

if TYPE_CHECKING:
    import pandas as pd

# The fields of a CaseResult, in the order of the table's columns.
_STATUS_COLUMNS = ("status", "reason", "warnings")
_TIME_COLUMNS = ("median_s", "low_s", "high_s", "mean_s", "std_s")
_COMPARISON_COLUMNS = (
    *("speedup", "speedup_low", "speedup_high", "verdict", "max_error", "relative_error"),
)
_COST_COLUMNS = ("flops", "peak_bytes")
_OPTIONAL_COLUMNS = (  # left out if no case fills them
    *("limit_share", "bound", "flops_per_s", "bytes", "traffic", "bytes_per_s", "items"),
    *("items_per_s", "held_bytes", "compile_s", "graphs", "graph_breaks", "break_even_calls"),
)
_LAST_COLUMNS = ("rounds", "first_call_s", "page_faults")
_NOT_FLOATS = ("verdict", "bound", "rounds")


class RunData:
    """A `benchlib.Run` without its display in notebooks. Reading it never measures.

    Members that begin with an underscore are for benchlib's own reports and plots, not for users.
    """

    def __init__(self, manifest: Manifest, history: History, folder: Path | None) -> None:
        self.folder = folder
        self._manifest = manifest
        self._history = history

    @property
    def manifest(self) -> Manifest:
        """The settings, environment and cases, as in `manifest.json`."""
        return copy.deepcopy(self._manifest)

    @cached_property
    def axes(self) -> list[str]:
        """The names of the axes, without `benchmark`."""
        names = dict.fromkeys(name for case in self._manifest["cases"] for name in case)
        return [name for name in names if name != "benchmark"]

    @cached_property
    def ceilings(self) -> dict[int, Ceilings]:
        """The machine's limits by thread count. It is empty unless they were measured."""
        return best_ceilings(self._history.ceilings)

    @cached_property
    def _results(self) -> list[CaseResult]:
        return case_results(self._manifest, self._history)

    @cached_property
    def _phase_columns(self) -> list[str]:
        cases = range(len(self._manifest["cases"]))
        trials = (trial for case in cases for trial in self._history.good_trials(case).values())
        return list(dict.fromkeys(f"{name}_s" for trial in trials for name in trial.phases))

    def table(self, baseline: Any = None) -> "pd.DataFrame":
        """One row for each case. Times are seconds per call. What is unknown is missing, never 0.

        `baseline` gives the speed-ups over another value of the compared axis than its first.
        """
        axis, results = self._manifest["settings"]["compare"], self._results
        if baseline is not None:
            if axis is None or not any(case[axis] == baseline for case in self._manifest["cases"]):
                raise InputError(f"{baseline!r} is no value of a compared axis.")
            results = case_results(self._manifest, self._history, baseline)
        rows = [result.as_row() for result in results]
        filled = {name for row in rows for name in row}
        figures = [
            *_TIME_COLUMNS,
            *self._phase_columns,
            *(() if axis is None else _COMPARISON_COLUMNS),
            *_COST_COLUMNS,
            *(name for name in _OPTIONAL_COLUMNS if name in filled),
            *_LAST_COLUMNS,
        ]
        details = [name for pilot in self._history.pilots.values() for name in pilot.details]
        notes = ["traceback"] if axis is None else ["apart", "traceback"]
        table = self._frame(rows, [*_STATUS_COLUMNS, *figures, *details, *notes])
        return table.astype({name: float for name in figures if name not in _NOT_FLOATS})

    def samples(self) -> "pd.DataFrame":
        """Every raw sample: `time_s` is the mean of `loops` calls, in one turn of one round."""
        rows: list[dict[str, Any]] = []
        for case, axes in enumerate(self._manifest["cases"]):
            for number, trial in self._history.good_trials(case).items():
                common = {**axes, "round": number, "loops": trial.loops}
                rows += (
                    common
                    | {"turn": trial.turns[i], "time_s": seconds}
                    | {f"{name}_s": times[i] for name, times in trial.phases.items()}
                    for i, seconds in enumerate(trial.seconds)
                )
        return self._frame(rows, ["round", "turn", "loops", "time_s", *self._phase_columns])

    def _frame(self, rows: list[dict[str, Any]], columns: list[str]) -> "pd.DataFrame":
        """A table of the axes and then those columns."""
        import pandas as pd  # measuring must work without it

        table = pd.DataFrame(rows, columns=list(dict.fromkeys(["benchmark", *self.axes, *columns])))
        # pandas turns an integer axis into floats if some cases lack it.
        for name in self.axes:
            values = [row.get(name) for row in rows] if table[name].dtype == float else []
            if values and all(type(value) in (int, type(None)) for value in values):
                table[name] = table[name].astype("Int64")
        return table

    def __repr__(self) -> str:
        counts = Counter(result.status for result in self._results)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        return f"<Run: {tally}{f', in {self.folder}' if self.folder else ''}>"
