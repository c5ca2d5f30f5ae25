"""`benchlib run --against`: measures a config's cases in a git revision and in the working tree."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchlib.cli.sweep.config import Config
from benchlib.cli.sweep.dry_run import Benchmark, dry_run
from benchlib.cli.sweep.execution import ConfigRun
from benchlib.errors import InputError
from benchlib.files import write_atomically
from benchlib.report.margin import Gate
from benchlib.report.tables import markdown_text
from benchlib.revisions import git
from benchlib.run import load
from benchlib.shipped import starter_folder
from benchlib.spec.settings import read_margin

SUMMARY = "summary.md"
DEFAULT_MARGIN = 0.03  # used only to word the verdicts, when --fail-over is not given
# The revisions replace the notebook's own comparison and output folder. The memory and ceiling
# measurements would start extra processes without affecting the verdict.
_DROPPED_SETTINGS = ("compare", "environments", "memory", "ceilings", "out", "resume")


def as_comparison(
    config: Config, revision: str, percent: float | None, timeout: float | None = None
) -> Config:
    """Return a config for notebooks/revisions.ipynb that compares `config` with the revision."""
    git.resolve(git.find_repository(config.path.parent), revision)
    margin = None if percent is None else f"{percent}%"
    if margin:
        read_margin(margin)  # a bad value then fails before the notebook starts
    run_options = {k: v for k, v in config.parameters.items() if k in ("out", "resume")}
    parameters = run_options | {
        "config": str(config.path),
        "against": revision,
        "margin": margin,
        "config_notebook": str(config.notebook),
        "config_values": {k: v for k, v in config.parameters.items() if k not in run_options},
    }
    if timeout is not None:
        parameters["margin_timeout"] = timeout
    notebook = starter_folder() / "notebooks/revisions.ipynb"
    return Config(config.path, notebook, parameters, config.name)


def benchmark_for(config: Config) -> Benchmark:
    """Return what a config's notebook would measure, with its variants as ordinary cases."""
    from benchlib.cli.sweep.each_side import on_each_side  # it loads torch

    if (benchmark := dry_run(config, only_listing=False)) is None:
        raise InputError(f"{config.notebook} never calls benchlib.measure.")
    if benchmark.settings.get("environments"):
        raise InputError(
            f"{config.notebook} already compares environments. "
            "Add git:REV to its environments instead of using --against."
        )
    settings = {k: v for k, v in benchmark.settings.items() if k not in _DROPPED_SETTINGS}
    return on_each_side(config, Benchmark(benchmark.setup, benchmark.cases, settings))


@dataclass(frozen=True)
class Command:
    """The `benchlib run --against` command that a report's footer shows."""

    config: Config
    own_values: dict[str, Any]  # the values in the config's file, which need no -p
    revision: str
    margin: float | None

    def command(self, cases: object = ()) -> str:
        words = ["benchlib", "run", Path(*self.config.path.parts[-3:]).as_posix()]
        for name, value in self.config.parameters.items():
            if self.own_values.get(name) != value:
                words += ["-p", name, str(value)]
        words += ["--against", self.revision]
        if self.margin is not None:
            words += ["--fail-over", f"{100 * self.margin:g}"]
        return shlex.join(words)


def summarise(runs: list[ConfigRun], root: Path, revision: str, percent: float | None) -> bool:
    """Write the Markdown summary for a pull request, and return whether every config passed."""
    margin = DEFAULT_MARGIN if percent is None else percent / 100
    blocks = []
    has_passed = True
    for run in runs:
        title = f"{run.config.name} against {revision}"
        try:
            gate = Gate.of(load(run.folder), margin)
        except InputError:
            blocks.append(f"### {markdown_text(title)}\n\n**Failed: nothing was measured.**\n")
            has_passed = False
        else:
            blocks.append(gate.markdown(title))
            has_passed &= gate.has_passed
    write_atomically(root / SUMMARY, "\n".join(blocks))
    return has_passed
