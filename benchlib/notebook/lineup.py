"""The parts of a report on several stored runs."""

import os
from html import escape
from pathlib import Path
from statistics import geometric_mean

import pandas as pd

from benchlib.analysis import lineup
from benchlib.analysis.diff import Diff, Runs, diff
from benchlib.notebook import sections
from benchlib.notebook.parameters import Parameters, new_folder
from benchlib.notebook.sections import Section
from benchlib.report import changes, summary, tables, units
from benchlib.spec.errors import InputError

_TIMES = ["forward_s", "backward_s", "total_s", "low_s", "high_s"]
_DIFFED = 12  # of the latest runs; earlier ones appear in the plots and the table


class Lineup:
    """`times` has a row for each source of each case that two sources timed."""

    def __init__(self, sources: dict[str, Runs], percent: float) -> None:
        self._sources = sources
        rows = lineup.times(sources)
        self._own = [name for name, runs in sources.items() if not lineup.is_imported(runs)]
        if not rows:
            hint = " The published ones are those of params/convnets/cnn_benchmarks.yaml."
            raise InputError(
                "No case has a time in two of these runs." + hint * (len(self._own) < len(sources))
            )
        axes = pd.DataFrame([row["axes"] for row in rows], dtype=object)
        naming = [name for name in axes if axes[name].nunique(dropna=False) > 1]
        self.times = pd.DataFrame(rows, columns=["source", "created", *_TIMES])
        self.times = self.times.astype(dict.fromkeys(_TIMES, float))
        self.times.insert(0, "case", summary.case_names(axes, naming or list(axes)))
        self._diffs: dict[str, Diff] = {}
        self._notes: list[tuple[str, str]] = []
        for name in self._own[1:][-_DIFFED:]:
            try:
                self._diffs[name] = diff(sources[self._own[0]], sources[name], percent)
            except InputError as error:
                self._notes.append((f"{self._own[0]} and {name}: {error}", ""))

    def findings(self) -> Section:
        found = []
        if self._diffs:
            name, latest = list(self._diffs.items())[-1]
            first, *rest = changes.sentences(latest)
            found = [f"From {self._own[0]} to {name}: {first}", *rest]
        counts = f"{self.times['source'].nunique()} sources; matched cases: "
        tally = f"{counts}{self.times['case'].nunique():,}."
        return sections.opening([*found, *self._ranking()], tally, self._notes)

    def _ranking(self) -> list[str]:
        """The fastest and the slowest source against the first, over the cases that they share."""
        totals = self.times.pivot_table("total_s", "case", "source", sort=False)
        first = next((name for name in self._own if name in totals), totals.columns[0])
        ratios = totals.drop(columns=first).div(totals[first], axis=0).dropna(axis=1, how="all")
        means = ratios.apply(lambda column: geometric_mean(column.dropna()))
        ends = dict.fromkeys([means.idxmin(), means.idxmax()]) if len(means) else {}
        return [
            f"In raw times, {name} is {units.number(max(means[name], 1 / means[name]))}x "
            f"{'faster' if means[name] < 1 else 'slower'} than {first}"
            + (
                f", in the geometric mean of {n:,} cases."
                if (n := ratios[name].count()) > 1
                else "."
            )
            for name in ends
        ]

    def changes(self) -> Section | None:
        markup, text = "", []
        for name, found in reversed(self._diffs.items()):
            lines = "".join(f"<li>{escape(line)}</li>" for line in changes.sentences(found))
            rows = changes.notable(found)
            markup += f"<h3>{escape(name)}</h3><ul>{lines}</ul>"
            markup += "" if rows.empty else tables.as_html(rows)
            text += [name, changes.render(found, "table")]
        heading = f"<h2>Changes since {escape(self._own[0])}</h2>" if markup else ""
        return Section(heading + markup, "\n".join(text)) if markup else None

    def table(self) -> Section | None:
        rows = self.times.drop(columns="created").sort_values("case", kind="stable")
        return sections.table(None, rows.rename(columns={"total_s": "median_s"}), "runs")

    def footer(self, parameters: Parameters) -> Section:
        facts = {
            name: ". ".join(
                text
                for topic, text in summary.machine(next(iter(runs.values()))).items()
                if topic not in ("Settings", "Switches")
            )
            for name, runs in self._sources.items()
        }
        return sections.closing(facts, parameters)


def line_up(folders: list[Path] | None, names: list[str] | None, percent: float) -> Lineup:
    """Those runs, or by default the ones in `reports/` that share a case with the newest."""
    found = lineup.gather(folders or [new_folder().parent])
    if len(found) < 2 and not any(map(lineup.is_imported, found.values())):
        raise InputError("'runs' needs two runs that share a case: -p runs OLD,NEW.")
    if names and len(names) != len(found):
        raise InputError(f"There are {len(found)} runs, and {len(names)} different names.")
    return Lineup(dict(zip(names or _names(list(found)), found.values(), strict=True)), percent)


def _names(folders: list[Path]) -> list[str]:
    """What tells the paths apart."""
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    parts = [folder.relative_to(shared).parts for folder in folders]
    while all(len(some) > 1 and some[-1] == parts[0][-1] for some in parts):
        parts = [some[:-1] for some in parts]
    return ["/".join(some) for some in parts]
