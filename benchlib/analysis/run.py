"""A run's results, as tables."""

import copy
import os
from collections import Counter
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchlib import store
from benchlib.analysis.limits import best_ceilings
from benchlib.analysis.rows import Row, rows
from benchlib.spec.errors import InputError
from benchlib.spec.paths import expanded
from benchlib.spec.records import Ceilings

if TYPE_CHECKING:
    import pandas as pd

_TEXT = ("status", "reason", "warnings")
_TIMES = ("median_s", "low_s", "high_s", "mean_s", "std_s")
_COMPARISON = ("speedup", "speedup_low", "speedup_high", "verdict", "max_error", "relative_error")
_WHERE_KNOWN = (
    *("limit_share", "bound", "flops_per_s", "bytes", "traffic", "bytes_per_s", "items"),
    *("items_per_s", "held_bytes", "compile_s", "graphs", "graph_breaks", "break_even_calls"),
)
_TAIL = ("rounds", "first_call_s", "page_faults")


class Run:
    """What `measure` or `load` returns. Reading it never measures."""

    def __init__(
        self, manifest: store.Manifest, history: store.History, folder: Path | None
    ) -> None:
        self.folder = folder
        self._manifest = manifest
        self._history = history

    @property
    def manifest(self) -> store.Manifest:
        """The settings, environment and cases, as in `manifest.json`."""
        return copy.deepcopy(self._manifest)

    @cached_property
    def axes(self) -> list[str]:
        """The names of the axes, without `benchmark`."""
        names = dict.fromkeys(name for case in self._manifest["cases"] for name in case)
        return [name for name in names if name != "benchmark"]

    @cached_property
    def ceilings(self) -> dict[int, Ceilings]:
        """The machine's limits by thread count; empty unless they were measured."""
        return best_ceilings(self._history.ceilings)

    @cached_property
    def _rows(self) -> list[Row]:
        return rows(self._manifest, self._history)

    @cached_property
    def _phases(self) -> list[str]:
        trials = (self._history.good_trials(case) for case in range(len(self._rows)))
        names = (name for found in trials for trial in found.values() for name in trial.phases)
        return [f"{name}_s" for name in dict.fromkeys(names)]

    def table(self, baseline: Any = None) -> "pd.DataFrame":
        """One row a case. Times are seconds per call; what is unknown is missing, never 0.

        `baseline` gives the speed-ups over another value of the compared axis than its first.
        """
        import pandas as pd

        axis = self._manifest["settings"]["compare"]
        compared, found = axis is not None, self._rows
        if baseline is not None:
            if not any(compared and case[axis] == baseline for case in self._manifest["cases"]):
                raise InputError(f"{baseline!r} is no value of a compared axis.")
            found = rows(self._manifest, self._history, baseline)
        known = {name for row in found for name, value in row.items() if value is not None}
        details = (name for pilot in self._history.pilots.values() for name in pilot.details)
        numbers = [*_TIMES, *self._phases, *(_COMPARISON if compared else ())]
        numbers += [
            "flops",
            "peak_bytes",
            *(name for name in _WHERE_KNOWN if name in known),
            *_TAIL,
        ]
        columns = ["benchmark", *self.axes, *_TEXT, *numbers, *details]
        columns += ["apart", "traceback"] if compared else ["traceback"]
        table = pd.DataFrame(found, columns=list(dict.fromkeys(columns)))
        floats = [name for name in numbers if name not in ("verdict", "bound", "rounds")]
        return self._with_exact_axes(table.astype(dict.fromkeys(floats, float)), found)

    def samples(self) -> "pd.DataFrame":
        """Every raw sample: `time_s` is the mean of `loops` calls, in one turn of one round."""
        import pandas as pd

        found: list[Row] = []
        for case, axes in enumerate(self._manifest["cases"]):
            for number, trial in self._history.good_trials(case).items():
                common = {**axes, "round": number, "loops": trial.loops}
                found += (
                    common
                    | {"turn": trial.turns[i], "time_s": seconds}
                    | {f"{name}_s": times[i] for name, times in trial.phases.items()}
                    for i, seconds in enumerate(trial.seconds)
                )
        columns = ["benchmark", *self.axes, "round", "turn", "loops", "time_s", *self._phases]
        return self._with_exact_axes(pd.DataFrame(found, columns=columns), found)

    def _with_exact_axes(self, table: "pd.DataFrame", source: list[Row]) -> "pd.DataFrame":
        """pandas would turn an integer axis that some cases lack into floats."""
        for name in self.axes:
            values = [row.get(name) for row in source] if table[name].dtype == float else []
            if values and all(type(value) in (int, type(None)) for value in values):
                table[name] = table[name].astype("Int64")
        return table

    def _repr_html_(self, heading: str = "") -> str:
        # Looked up only when a notebook asks, so that statistics need no plotting.
        return str(import_module("benchlib.notebook.display").as_html(self, heading))

    def __repr__(self) -> str:
        counts = Counter(row["status"] for row in self._rows)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        return f"<Run: {tally}{f', in {self.folder}' if self.folder else ''}>"


def load(folder: str | os.PathLike[Any]) -> Run:
    """The run stored in that folder, also a partial one."""
    path = expanded(folder)
    return Run(*store.read(path), path)
