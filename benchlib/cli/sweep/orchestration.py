"""Checks a sweep's configs, runs each one, and lists the reports in one index."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchlib.cli.sweep.config import Config
from benchlib.cli.sweep.dry_run import Benchmark, check_values, dry_run, forgetting_imports
from benchlib.cli.sweep.execution import REPORT, ConfigRun, execute
from benchlib.cli.sweep.index import DONE, Index
from benchlib.errors import InputError
from benchlib.files import expand_user
from benchlib.results import store
from benchlib.spec.cases import Case
from benchlib.spec.patterns import NoMatch

REFUSED = "refused"


@dataclass(frozen=True)
class ConfigResult:
    """How a config's run ended. An empty `status` means that it wrote its report."""

    run: ConfigRun
    status: str = ""
    reason: str = ""


Executor = Callable[[list[ConfigRun]], Iterator[ConfigResult]]


def plan(configs: list[Config], root: Path, use_own_out: bool, resume: bool) -> list[ConfigRun]:
    """Give each config a folder under `root`.

    With `use_own_out`, a config's own `out` is used instead, if it has one.
    """
    runs = [ConfigRun(config, _folder(config, root, use_own_out), resume) for config in configs]
    for folder, count in Counter(run.folder.resolve() for run in runs).items():
        if count > 1:
            raise InputError(f"{count} configs would write to {folder}. Rename one.")
    for run in runs:
        if not (resume or run.config.parameters.get("resume")):
            store.check_vacant(run.folder)
    return runs


def _folder(config: Config, root: Path, use_own_out: bool) -> Path:
    if use_own_out and (out := config.parameters.get("out")):
        return config.path.parent / expand_user(str(out))
    return root / config.name


def list_cases(configs: list[Config], filtered: bool) -> list[tuple[Config, list[Case]]]:
    """Return each config with its cases, except configs in which no case matches the filter."""
    listed: list[tuple[Config, list[Case]]] = []
    misses = []
    for config in configs:
        try:
            with forgetting_imports():
                benchmark = dry_run(config, only_listing=True)
            if benchmark is None:
                check_values(config)
                if not filtered:
                    listed.append((config, []))
            elif filtered and "only" not in benchmark.settings:
                raise InputError(
                    f"{config.path}: "
                    "--only needs the notebook to call measure(..., **parameters.settings())."
                )
            else:
                listed.append((config, _checked_cases(config, benchmark)))
        except NoMatch as miss:
            misses.append(miss)
    if not listed:
        raise misses[0] if misses else InputError("These notebooks have no cases to filter.")
    return listed


def _checked_cases(config: Config, benchmark: Benchmark) -> list[Case]:
    """Return the cases that `measure` would time, after all the checks that run no set-up."""
    from benchlib.timing.request import check_request  # it loads torch, which is slow

    options = {
        k: v for k, v in benchmark.settings.items() if k not in ("out", "resume", "progress")
    }
    try:
        return check_request(benchmark.setup, benchmark.cases, **options).labels
    except NoMatch:
        raise
    except InputError as error:
        raise InputError(f"{config.path}: {error}") from None


def run_here(runs: list[ConfigRun]) -> Iterator[ConfigResult]:
    """Run the configs one after another on this machine, and yield each result."""
    if len(runs) > 1 and sys.platform == "linux":
        from benchlib.timing.processes.base_template import shared_base_template  # it loads torch

        shared_base_template()  # kernels are forked from it, so let it load during the checks
    # The first config checks its values as it starts. Check the others before any long run.
    for run in runs[1:]:
        check_values(run.config)
    for number, run in enumerate(runs, 1):
        print(f"[{number}/{len(runs)}] {run.config.name}", file=sys.stderr)
        try:
            execute(run, is_one_of_several=len(runs) > 1)
        except InputError as error:
            if number == 1:  # nothing has run yet, so refuse the whole sweep
                raise
            yield ConfigResult(run, REFUSED, str(error))
        else:
            yield ConfigResult(run)


def run_sweep(runs: list[ConfigRun], root: Path, executor: Executor) -> int:
    """Run the configs, update the index as each one ends, and return the exit status."""
    index = Index(root, [run.folder for run in runs])
    statuses: set[str] = set()
    for result in executor(runs):
        folder = result.run.folder
        if result.status:
            entry = index.mark_stopped(folder, result.status, result.reason)
            print(f"{result.run.config.name}: {result.status}. {result.reason}", file=sys.stderr)
        else:
            entry = index.add_report(folder)
            print(f"{entry.headline} {entry.cases}".strip(), file=sys.stderr)
            print(folder / REPORT, flush=True)
        statuses.add(entry.status)
    print(index.path)
    if REFUSED in statuses:
        return 2
    return 0 if statuses == {DONE} else 1
