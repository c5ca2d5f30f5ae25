"""Joins the benchmarks of one pytest run into one stored run, as each of them ends."""

import contextlib
import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch

from benchlib.checks.declared_work import storable
from benchlib.machine.quotas import usable_cores
from benchlib.machine.system_info import system_info
from benchlib.pytest_plugin.fixture import Benchmark, Stats
from benchlib.pytest_plugin.measuring import BASELINE, CANDIDATE, Measured, absent, shifted
from benchlib.results import store
from benchlib.results.manifest import StoredSettings
from benchlib.results.records import Pilot, Record
from benchlib.results.run_data import RunData
from benchlib.results.stats import estimate
from benchlib.results.stats.costs import costs
from benchlib.revisions import git
from benchlib.spec.cases import RESERVED_COLUMNS, label
from benchlib.spec.environments import ENVIRONMENT_AXIS
from benchlib.spec.settings import Settings

_AXES = ("group", "threads", ENVIRONMENT_AXIS)


class Recording:
    def __init__(
        self,
        out: Path | None,
        command: str,
        commits: Mapping[str, str | None],
        margin: float | None = None,
    ) -> None:
        """`commits` has an entry for each compared side, and none in a plain run."""
        self._out, self._commits = out, commits
        system = system_info("cpu")
        system["hardware"]["usable_cores"] = usable_cores()
        axis = ENVIRONMENT_AXIS if commits else None
        settings = Settings(compare=axis, explain=bool(commits))
        stored = settings.model_dump() | {"threads": torch.get_num_threads(), "margin": margin}
        self._manifest = store.new_manifest(cast(StoredSettings, stored), system, [])
        self._manifest.update({"git_commit": git.working_commit(), "finished_rounds": None})
        self._manifest["command"] = command
        self._journal = store.Journal(store.History())
        self._open_run = contextlib.ExitStack()

    def store(self, benchmark: Benchmark, measured: Measured) -> None:
        threads = torch.get_num_threads()
        if measured.manifest:
            settings = measured.manifest["settings"]
            threads = settings["threads"] or threads
            # A run records one device, which is the first GPU that any benchmark uses.
            if self._manifest["settings"]["device"] == "cpu":
                self._manifest["environment"] = measured.manifest["environment"]
                self._manifest["settings"]["device"] = settings["device"]
        for record in measured.records:
            if isinstance(record, Pilot):
                record.details = _details(benchmark.extra_info)
        axes = {"benchmark": benchmark.fullname, "threads": threads}
        if benchmark.group is not None:
            axes["group"] = label(benchmark.group)
        self._add(axes, measured.records)

    def store_removed(self, name: str) -> None:
        baseline = Pilot(case=BASELINE, status="unsupported", reason="It was not run.")
        self._add({"benchmark": name}, [baseline, absent(CANDIDATE)])

    def finish(self, is_complete: bool) -> None:
        if is_complete and self._manifest["cases"]:
            store.mark_finished(self._out, self._manifest, self._journal.history)
        self._open_run.close()

    def run(self) -> RunData:
        return RunData(self._manifest, self._journal.history, self._out)

    def _add(self, axes: dict[str, Any], records: list[Record]) -> None:
        manifest = self._manifest
        offset = len(manifest["cases"])
        # A plug-in may run a test again, and each case needs a distinct name.
        name = axes["benchmark"]
        earlier = {case["benchmark"] for case in manifest["cases"]}
        repeats = 1
        while axes["benchmark"] in earlier:
            repeats += 1
            axes["benchmark"] = f"{name} #{repeats}"
        if self._commits:
            manifest["cases"] += [axes | {ENVIRONMENT_AXIS: side} for side in self._commits]
        else:
            manifest["cases"].append(axes)
        for side, commit in self._commits.items():
            system = copy.deepcopy(manifest["environment"])
            system["software"]["commit"] = commit
            manifest.setdefault("environments", {})[side] = system
        if self._out and offset == 0:  # the first benchmark creates the stored run
            opened = store.open_run(self._out, manifest, resume=False)
            _, self._journal = self._open_run.enter_context(opened)
        elif self._out:
            store.write_manifest(self._out, manifest)
        for record in records:
            self._journal.add(shifted(record, offset))


def stats_of(measured: Measured, case: int) -> Stats | None:
    if not (trials := measured.history().good_trials(case)):
        return None
    samples = [seconds for trial in trials.values() for seconds in trial.counted(trial.seconds)]
    return Stats(estimate.time(costs(trials)).value, samples)


def _details(extra_info: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `extra_info` as columns. A key that names one of benchlib's columns gets a prefix."""
    taken = {*RESERVED_COLUMNS, *_AXES}
    return storable({f"extra_{k}" if k in taken else k: v for k, v in extra_info.items()})
