"""A run's records, and the tables that are made from them."""

import dataclasses
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchlib.errors import InputError, suggestion
from benchlib.results.case_results import case_results
from benchlib.results.explanation import Explanation, explain
from benchlib.results.gpu import GpuFigures
from benchlib.results.inputs import by_input
from benchlib.results.manifest import Manifest
from benchlib.results.records import Ceilings, Trial
from benchlib.results.roofline import best_ceilings
from benchlib.results.row import CaseResult
from benchlib.results.store import History
from benchlib.spec.cases import group_variants, label

if TYPE_CHECKING:
    import pandas as pd

# The table's columns, in their order.
_STATUS_COLUMNS = ("status", "reason", "warnings")
_TIME_COLUMNS = ("mean_s", "low_s", "high_s", "median_s", "std_s")
_COMPARISON_COLUMNS = (
    "speedup",
    "speedup_low",
    "speedup_high",
    "verdict",
    "max_error",
    "relative_error",
)
_PHASE_INTERVAL = ("low_s", "high_s")
_PHASE_COMPARISON = ("speedup", "speedup_low", "speedup_high", "verdict")
_COST_COLUMNS = ("flops", "peak_bytes")
_OPTIONAL_COLUMNS = (  # left out if no case fills them
    *("limit_share", "bound", "flops_per_s", "bytes", "traffic", "bytes_per_s", "items"),
    *("items_per_s", "held_bytes", "compile_s", "graphs", "graph_breaks", "break_even_calls"),
)
_LAST_COLUMNS = ("rounds", "first_call_s", "page_faults")
# A user's column of the same name replaces any of these.
_YIELDING_COLUMNS = ("calls", "inputs", "recompilations", "item_name", "gradients", "saved_bytes")
_NOT_FLOATS = ("verdict", "bound", "rounds", "device", "bound_by", "fresh_rounds", "item_name")


class RunData:
    """The data and tables of a `benchlib.Run`, without its display. No method measures anything."""

    def __init__(self, manifest: Manifest, history: History, folder: Path | None) -> None:
        self.folder = folder
        self.manifest = manifest
        """The settings, environment and cases, as in `manifest.json`."""
        self.history = history

    @cached_property
    def axes(self) -> list[str]:
        """The names of the axes, without `benchmark`."""
        names = dict.fromkeys(name for case in self.manifest["cases"] for name in case)
        return [name for name in names if name != "benchmark"]

    @cached_property
    def ceilings(self) -> dict[int, Ceilings]:
        """The machine's limits by thread count. It is empty unless the run has `ceilings=True`."""
        return best_ceilings(self.history.ceilings)

    @cached_property
    def results(self) -> list[CaseResult]:
        return case_results(self.manifest, self.history)

    @cached_property
    def explanations(self) -> list[Explanation]:
        """An explanation for each variant that has a speed-up, if the run has `explain=True`."""
        settings = self.manifest["settings"]
        if not settings.get("explain"):
            return []
        is_finished = self.manifest.get("finished_rounds") is not None
        found = []
        for baseline, *others in group_variants(self.manifest["cases"], settings["compare"]):
            for case in others:
                profiles = self.history.profiles(case)
                # A finished run has no profiles for a case that it chose not to profile.
                if self.results[case].speedup is None or (is_finished and not profiles):
                    continue
                pairs = [(each[baseline], each[case]) for each in profiles if baseline in each]
                found.append(explain(case, baseline, pairs, self.results))
        return found

    @cached_property
    def phases(self) -> list[str]:
        cases = range(len(self.manifest["cases"]))
        trials = (trial for case in cases for trial in self.history.good_trials(case).values())
        return list(dict.fromkeys(name for trial in trials for name in trial.phases))

    @property
    def phase_columns(self) -> list[str]:
        return [f"{name}_s" for name in self.phases]

    @cached_property
    def users_columns(self) -> set[str]:
        """The columns whose names the user has chosen: axes, phases and details."""
        details = (name for pilot in self.history.pilots.values() for name in pilot.details)
        return {*self.axes, *self.phase_columns, *details}

    @cached_property
    def unfinished(self) -> str:
        """A sentence that says that the run was stopped early, or else an empty string."""
        return f"This run is partial: {self.how_it_stopped}." if self.how_it_stopped else ""

    @property
    def how_it_stopped(self) -> str:
        settings = self.manifest["settings"]
        count = len(self.results)
        if pending := sum(result.status == "pending" for result in self.results):
            return f"it stopped with {count - pending:,} of {count:,} cases done"
        if "finished_rounds" in self.manifest:
            planned = self.manifest["finished_rounds"]
            is_partial = planned is None or len(self.history.all_rounds) < planned
        else:  # an older run can be recognised as partial only if its number of rounds was fixed
            fixed = 0 if settings.get("precision") else (settings.get("rounds") or 0)
            is_partial = any(r.status == "ok" and r.rounds < fixed for r in self.results)
        return "it stopped before its last round" if is_partial else ""

    @property
    def is_on_gpu(self) -> bool:
        return self.manifest["settings"].get("device", "cpu") != "cpu"

    def table(self, baseline: Any = None) -> "pd.DataFrame":
        """Return a DataFrame with one row for each case.

        Times are in seconds per call. An unknown value is missing, and never 0. Speed-ups are
        relative to the first value of the compared axis, unless `baseline` names another value.
        """
        if baseline is None:
            return self._table.copy()
        baseline = label(baseline)  # the user may pass an object, such as torch.float64
        axis = self.manifest["settings"]["compare"]
        if axis is None or not any(case[axis] == baseline for case in self.manifest["cases"]):
            values = [str(case[axis]) for case in self.manifest["cases"]] if axis else []
            hint = suggestion(str(baseline), values) if values else ""
            raise InputError(f"{baseline!r} is not a value of the compared axis. {hint}".strip())
        return self._table_of(case_results(self.manifest, self.history, baseline))

    @cached_property
    def _table(self) -> "pd.DataFrame":
        return self._table_of(self.results)

    def _table_of(self, results: list[CaseResult]) -> "pd.DataFrame":
        axis = self.manifest["settings"]["compare"]
        rows = [result.as_row() | self._further_columns(result) for result in results]
        filled = {name for row in rows for name in row}
        if self.manifest["settings"].get("memory"):  # this column must exist if it was requested
            filled.add("held_bytes")
        on_gpu = [field.name for field in dataclasses.fields(GpuFigures)]
        fields = _PHASE_INTERVAL if axis is None else _PHASE_INTERVAL + _PHASE_COMPARISON
        of_phases = [f"{phase}_{name}" for phase in self.phases for name in fields]
        of_phases = [name for name in of_phases if name not in self.users_columns]
        figures = [
            *_TIME_COLUMNS,
            *self.phase_columns,
            *(name for name in on_gpu if name in filled - self.users_columns),
            *(() if axis is None else _COMPARISON_COLUMNS),
            *_COST_COLUMNS,
            *(name for name in _OPTIONAL_COLUMNS if name in filled),
            *_LAST_COLUMNS,
            *of_phases,
            *(name for name in _YIELDING_COLUMNS if name in filled - self.users_columns),
        ]
        details = [name for pilot in self.history.pilots.values() for name in pilot.details]
        last = ["traceback"] if axis is None else ["apart", "traceback"]
        table = self._frame(rows, [*_STATUS_COLUMNS, *figures, *details, *last])
        not_floats = {*_NOT_FLOATS, *(f"{phase}_verdict" for phase in self.phases)}
        return table.astype({name: float for name in figures if name not in not_floats})

    def samples(self) -> "pd.DataFrame":
        """Return a DataFrame with one row for each raw sample.

        `time_s` is the mean time of `loops` calls, in one turn of one round. `disturbed` is true if
        other work kept the turn waiting for a core, and `counted` is false if the turn was
        repeated. On CUDA, further columns give the GPU's state and, for a few turns, the wall,
        device and host times.
        """
        rows: list[dict[str, Any]] = []
        for case, axes in enumerate(self.manifest["cases"]):
            for number, trial in self.history.good_trials(case).items():
                common = {**axes, "round": number, "loops": trial.loops}
                common |= self._unclaimed(trial.gpu)
                clocks = self._clocks_by_turn(trial)
                for i, seconds in enumerate(trial.seconds):
                    turn = trial.turns[i]
                    row: dict[str, Any] = {
                        "disturbed": turn in trial.disturbed,
                        "counted": turn not in trial.retaken,
                        **common,
                        "turn": turn,
                        "time_s": seconds,
                    }
                    row |= {f"{name}_s": times[i] for name, times in trial.phases.items()}
                    row |= clocks.get(turn, {})
                    rows.append(row)
        columns = ["round", "turn", "loops", "time_s", *self.phase_columns, "disturbed", "counted"]
        return self._frame(rows, [*columns, *dict.fromkeys(name for row in rows for name in row)])

    def by_input(self) -> "pd.DataFrame":
        """Return a DataFrame that compares each candidate with its baseline on each input.

        The input on which a candidate does worst comes first. An item of your data is named by its
        position and sizes, and drawn inputs are grouped by their sizes. The rows have no confidence
        intervals. `loses` is true only if the candidate was clearly slower in every timing.
        """
        column = "input_" if "input" in self.axes else "input"
        rows: list[dict[str, Any]] = []
        for case, result in enumerate(self.results):
            if not result.gain or result.baseline is None:
                continue
            old = self.history.pilots[result.baseline], self.history.good_trials(result.baseline)
            new = self.history.pilots[case], self.history.good_trials(case)
            for found in by_input(old, new):
                row = found._asdict()
                row[column] = row.pop("name")
                row["speedup"] = found.baseline_s / found.candidate_s
                rows.append(result.axes | row)
        return self._frame(
            rows, [column, "baseline_s", "candidate_s", "speedup", "timings", "loses"]
        )

    def _further_columns(self, result: CaseResult) -> dict[str, Any]:
        """Return the known values of the columns that a user's column would replace."""
        further = {name: getattr(result, name) for name in _YIELDING_COLUMNS}
        for name, phase in result.phases.items():
            further |= {f"{name}_{field}": value for field, value in vars(phase).items()}
        known = {k: v for k, v in further.items() if v is not None and k not in self.users_columns}
        return known | self._unclaimed(result.gpu)

    def _clocks_by_turn(self, trial: Trial) -> dict[int, dict[str, float]]:
        if trial.both_clocks is None:
            return {}
        lists = self._unclaimed(trial.both_clocks)
        return {
            turn: {name: values[i] for name, values in lists.items() if name != "turns"}
            for i, turn in enumerate(trial.both_clocks.turns)
        }

    def _unclaimed(self, record: object | None) -> dict[str, Any]:
        """Return a record's known fields, except those that share a name with a user's column."""
        fields = vars(record).items() if record else ()
        return {k: v for k, v in fields if v is not None and k not in self.users_columns}

    def _frame(self, rows: list[dict[str, Any]], columns: list[str]) -> "pd.DataFrame":
        """Return a DataFrame that has the axes first, followed by `columns`."""
        import pandas as pd  # measuring must work without it

        table = pd.DataFrame(rows, columns=list(dict.fromkeys(["benchmark", *self.axes, *columns])))
        # pandas turns an integer axis into floats if some cases lack it.
        for name in self.axes:
            types = (type(row.get(name)) for row in rows)
            if table[name].dtype == float and set(types) <= {int, type(None)}:
                table[name] = table[name].astype("Int64")
        return table

    def __repr__(self) -> str:
        counts = Counter(result.status for result in self.results)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        where = f", in {self.folder}" if self.folder else ""
        return f"<Run: {tally}{where}>"
