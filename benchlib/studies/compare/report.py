"""The sections of a report on several stored runs."""

import os
from html import escape
from pathlib import Path
from statistics import geometric_mean

import pandas as pd

from benchlib import units
from benchlib.errors import InputError
from benchlib.files import reports_folder
from benchlib.report import diff as diff_report
from benchlib.report import sections, summary
from benchlib.report.html_table import html_table
from benchlib.report.sections import Repeatable, Section
from benchlib.results.diff import Diff, Sweep, diff
from benchlib.studies.compare.matching import SourceTime, is_published, load_sweeps, matched_times

_TIME_COLUMNS = ["forward_s", "backward_s", "total_s", "low_s", "high_s"]
# Each diff is a section of the report. Older runs appear only in the plots and the table.
_MAX_DIFFED_RUNS = 12


class RunComparison:
    """Several runs, compared with the first. `times` has a row for each source of each case."""

    def __init__(self, sources: dict[str, Sweep], percent: float) -> None:
        self._sources = sources
        self._own = [name for name, sweep in sources.items() if not is_published(sweep)]
        self._partial = [
            f"The run {'/'.join(filter(None, [name, report]))} is partial: {run.how_it_stopped}."
            for name, sweep in sources.items()
            for report, run in sweep.items()
            if run.unfinished
        ]
        if not (times := matched_times(sources)):
            message = " ".join(["These runs have no timed case in common.", *self._partial])
            if len(self._own) < len(sources):
                message += (
                    " To measure the cases of the published results, "
                    "run params/convnets/cnn_benchmarks.yaml."
                )
            raise InputError(message)
        self.times = _as_table(times)
        self._diffs: dict[str, Diff] = {}
        self._notes: list[tuple[str, str]] = []
        for name in self._own[1:][-_MAX_DIFFED_RUNS:]:
            try:
                self._diffs[name] = diff(sources[self._own[0]], sources[name], percent)
            except InputError as error:
                self._notes.append((f"{self._own[0]} and {name}: {error}", ""))

    def findings(self) -> Section:
        sentences = []
        if self._diffs:
            name, latest = list(self._diffs.items())[-1]
            first, *rest = diff_report.sentences(latest)
            sentences = [f"From {self._own[0]} to {name}: {first}", *rest]
        sources, cases = self.times["source"].nunique(), self.times["case"].nunique()
        tally = (
            f"This report compares {sources:,} sets of results on {units.counted(cases, 'case')}."
        )
        sentences = [*self._partial, *sentences, *self._extremes()]
        return sections.opening(sentences, tally, self._notes)

    def _extremes(self) -> list[str]:
        """Compare the fastest and the slowest source with the first, on the cases they share."""
        totals = self.times.pivot_table("total_s", "case", "source", sort=False)
        first = next((name for name in self._own if name in totals), totals.columns[0])
        ratios = totals.drop(columns=first).div(totals[first], axis=0).dropna(axis=1, how="all")
        if ratios.empty:
            return []
        means = ratios.apply(lambda column: geometric_mean(column.dropna()))
        sentences = []
        for name in dict.fromkeys([means.idxmin(), means.idxmax()]):
            ratio, cases = means[name], ratios[name].count()
            basis = f"the geometric mean of {cases:,} cases, " if cases > 1 else ""
            sentences.append(
                f"{name} measured {units.number(max(ratio, 1 / ratio))}x "
                f"{'faster' if ratio < 1 else 'slower'} than {first} "
                f"({basis}not corrected for noise or for the machine's speed)."
            )
        return sentences

    def changes(self) -> Section | None:
        """Return a section with the verdicts on each later run, the newest first."""
        if not self._diffs:
            return None
        markup = f"<h2>Changes since {escape(self._own[0])}</h2>"
        text = []
        for name, result in reversed(self._diffs.items()):
            items = "".join(f"<li>{escape(line)}</li>" for line in diff_report.sentences(result))
            rows = diff_report.notable_cases(result)
            markup += f"<h3>{escape(name)}</h3><ul>{items}</ul>"
            if not rows.empty:
                markup += html_table(None, rows)
            text += [name, diff_report.render(result, "table")]
        return Section(markup, "\n".join(text))

    def table(self) -> Section | None:
        rows = self.times.drop(columns="created").sort_values("case", kind="stable")
        return sections.table(None, rows.rename(columns={"total_s": "mean_s"}), "runs")

    def footer(self, parameters: Repeatable) -> Section:
        facts = {}
        for name, sweep in self._sources.items():
            machine = summary.machine(next(iter(sweep.values())))
            brief = (
                text for topic, text in machine.items() if topic not in ("Settings", "Switches")
            )
            facts[name] = ". ".join(brief)
        return sections.closing(facts, parameters.command())


def compare_runs(
    folders: list[Path] | None, names: list[str] | None, percent: float
) -> RunComparison:
    """Compare those runs, or else the runs in `reports/` that share a case with the newest."""
    sweeps = load_sweeps(folders or [reports_folder()])
    if len(sweeps) < 2 and not any(map(is_published, sweeps.values())):
        raise InputError("A comparison needs two runs that share a case. Use: -p runs OLD,NEW")
    if names and len(names) != len(sweeps):
        raise InputError(
            f"There are {len(sweeps)} runs, but {len(names)} different names. "
            "Give one name for each run."
        )
    names = names or _short_names(list(sweeps))
    return RunComparison(dict(zip(names, sweeps.values(), strict=True)), percent)


def _as_table(times: list[SourceTime]) -> pd.DataFrame:
    table = pd.DataFrame(map(vars, times), columns=["source", "created", *_TIME_COLUMNS])
    table = table.astype(dict.fromkeys(_TIME_COLUMNS, float))
    axes = pd.DataFrame([time.axes for time in times], dtype=object)
    varying = [name for name in axes if axes[name].nunique(dropna=False) > 1]
    table.insert(0, "case", summary.case_names(axes, varying or list(axes)))
    return table


def _short_names(folders: list[Path]) -> list[str]:
    """Return each path without the leading and trailing parts that all the paths share."""
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    paths = [folder.relative_to(shared) for folder in folders]
    while all(len(path.parts) > 1 and path.name == paths[0].name for path in paths):
        paths = [path.parent for path in paths]
    return [path.as_posix() for path in paths]
