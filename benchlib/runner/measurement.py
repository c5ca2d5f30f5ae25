"""Checks a request, opens its run and has it measured."""

import contextlib
import inspect
import os
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from benchlib import store
from benchlib.runner import lock
from benchlib.runner.fingerprint import fingerprints
from benchlib.runner.interpreters import check_version
from benchlib.runner.plan import LONE_SECONDS
from benchlib.runner.pool import Pool, open_pool
from benchlib.runner.processes import Lost
from benchlib.runner.schedule import Rule, Schedule
from benchlib.runner.shipping import Shipment
from benchlib.spec.cases import MAX_CASES, Case, describe, groups, labelled
from benchlib.spec.environments import AXIS, Environment, Venue
from benchlib.spec.errors import InputError, suggestion
from benchlib.spec.patterns import matching
from benchlib.spec.records import COLUMNS
from benchlib.spec.settings import Settings, Threads, problem
from benchlib.spec.workload import Pair, Setup
from benchlib.worker.job import Job, Task
from benchlib.worker.limits import default_threads, usable_cores
from benchlib.worker.state import read_flags

_START_S = 300.0
_THREADS: TypeAdapter[int] = TypeAdapter(Threads)


class Measurement:
    """A request that has passed every check which needs no worker."""

    def __init__(
        self,
        setups: Mapping[str, Setup],
        cases: Iterable[Mapping[str, Any]],
        settings: Settings,
        environments: Mapping[str, Environment],
        only: Sequence[str],
    ) -> None:
        self._setups = setups
        self._environments = environments
        self._cores = usable_cores()
        self._default_threads = settings.threads or default_threads(self._cores)
        self._own_seconds = "seconds" in settings.model_fields_set
        seconds = settings.seconds if self._own_seconds or settings.compare else LONE_SECONDS
        chosen = {"threads": self._default_threads, "seconds": seconds}
        self._settings = settings.model_copy(update=chosen)
        self.precision = settings.precision
        self._cases = _checked_cases(_in_each(environments, cases), setups)
        if only:
            kept = matching(labelled(self._cases), only, settings.compare)
            self._cases = [self._cases[index] for index in kept]
        self.labels = labelled(self._cases)
        self._groups = groups(self.labels, settings.compare)
        self._venues = [
            Venue(
                self._case_threads(case),
                environments[case[AXIS]] if environments else Environment(),
            )
            for case in self._cases
        ]
        signatures = {name: _signature(setup) for name, setup in setups.items()}
        optional = ["threads", AXIS] if environments else ["threads"]
        self._arguments = [_arguments(signatures[c["benchmark"]], c, optional) for c in self._cases]

    def run(
        self, out: Path | None, resume: bool, progress: bool, rule: Rule | None
    ) -> tuple[store.Manifest, store.History]:
        if resume and out is None:
            raise InputError("resume needs out, the folder of the run to continue.")
        if out is not None and not resume:
            store.check_vacant(out)
        if out is not None and (out / store.MANIFEST).exists() and not self._own_seconds:
            # The run keeps the default that it began with.
            seconds = store.read_manifest(out)["settings"].get("seconds", LONE_SECONDS)
            self._settings = self._settings.model_copy(update={"seconds": seconds})
        for name, environment in self._environments.items():
            check_version(name, environment)
        tasks: list[Task] = []
        own_setup = self._own_setup if self._settings.in_process else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock.holding(lock.OUTER, lock.INNER))
            pool = stack.enter_context(open_pool(partial(self._ship, tasks), own_setup))
            manifest, journal = self._manifest(pool, out), store.Journal(store.History())
            if out is not None:
                manifest, journal = stack.enter_context(store.open_run(out, manifest, resume))
            for message in manifest["warnings"]:
                warnings.warn(message, stacklevel=3)
            schedule = Schedule(pool, journal, tasks, self._venues, self._settings, rule)
            schedule.run(self._groups, progress)
        return manifest, journal.history

    def _case_threads(self, case: Case) -> int:
        try:
            return _THREADS.validate_python(case.get("threads", self._default_threads))
        except ValidationError as error:
            raise InputError(problem("threads", error)) from None

    def _own_setup(self, task: Task) -> Setup:
        return partial(self._setups[task.benchmark], **self._arguments[task.case])

    def _ship(self, tasks: list[Task], scratch: Path) -> Job:
        """Fills `tasks`, and writes the code where the workers will find it."""
        settings = self._settings
        values = [value for case in self._arguments for value in case.values() if callable(value)]
        for setup in self._setups.values():
            values += vars(setup).values() if isinstance(setup, Pair) else [setup]
        shipment = Shipment(values)
        for index, case in enumerate(self._cases):
            what = f"the case ({describe(self.labels[index])})"
            packed = b"" if settings.in_process else shipment.pack(self._arguments[index], what)
            tasks.append(Task(index, case["benchmark"], packed))
        if not settings.in_process:
            shipment.write_code(self._setups, scratch / "code")
        return Job(
            code=scratch / "code",
            imports=shipment.preloads(),
            sys_path=tuple(sys.path),
            cwd=str(Path.cwd()),
            environ=os.environ | {lock.HELD: f"{lock.OUTER} {lock.INNER}"},
            # The defaults are part of what two versions of torch differ in.
            flags={} if self._environments else read_flags(),
            threads=self._default_threads,
            device=settings.device,
            cold_cache=settings.cold_cache,
            cold_compile=settings.cold_compile,
            seed=settings.seed,
        )

    def _describe(self, pool: Pool, venue: Venue, needs: Sequence[str] = ()) -> dict[str, Any]:
        with contextlib.closing(pool.worker(venue, _START_S)) as worker:
            found = worker.call("describe")
            if lacking := worker.call("lacking", needs):
                raise InputError(lacking)
        if isinstance(found, InputError):
            raise found
        found["hardware"]["usable_cores"] = self._cores
        return dict(found)

    def _describe_each(self, pool: Pool) -> dict[str, Any]:
        found, needs = {}, pool.job.imports
        for name, environment in self._environments.items():
            try:
                found[name] = self._describe(
                    pool, Venue(self._venues[0].threads, environment), needs
                )
            except (Lost, InputError) as error:
                cause = str(error).rpartition("\n")[2]
                raise InputError(f"The environment {name!r} can't serve: {cause}") from None
        return found

    def _manifest(self, pool: Pool, out: Path | None) -> store.Manifest:
        each = self._describe_each(pool)
        environment = next(iter(each.values()), None) or self._describe(pool, self._venues[0])
        # Only a stored run can be resumed, and hashing captured data takes time.
        code = {**self._setups, "the cases' values": self._arguments} if out else {}
        if out and each:
            code["the environments' variables"] = [e.variables for e in self._environments.values()]
        return {
            "format": store.FORMAT,
            "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "git_commit": _git_commit(),
            "settings": self._settings.model_dump(),
            "environment": environment,
            **({"environments": each} if each else {}),
            "warnings": self._warnings(),
            "fingerprints": fingerprints(code),
            "cases": self.labels,
        }

    def _warnings(self) -> list[str]:
        found = []
        if (most := max(venue.threads for venue in self._venues)) > max(1, self._cores):
            found.append(
                f"{most} threads share the {self._cores:g} cores that this process may use, so "
                "they will wait for each other. Lower threads."
            )
        if self._settings.in_process:
            found.append("in_process is for debugging: its intervals are too narrow.")
        return found


def _in_each(environments: Mapping[str, Environment], cases: Any) -> Iterator[Any]:
    for case in cases if isinstance(cases, Iterable) else [cases]:
        if not (environments and isinstance(case, Mapping)):
            yield case
        elif AXIS in case:
            raise InputError(f"With environments, the axis {AXIS!r} is benchlib's. Rename yours.")
        else:
            yield from ({**case, AXIS: name} for name in environments)


def _checked_cases(cases: Iterable[Mapping[str, Any]], setups: Mapping[str, Setup]) -> list[Case]:
    for setup in setups.values():
        if not callable(setup):
            raise InputError(f"The set-up must be a function, not {type(setup).__name__}.")
    checked = []
    for case in cases:
        if not isinstance(case, Mapping) or not all(isinstance(name, str) for name in case):
            raise InputError("cases must be a list of dicts, such as benchlib.grid(n=[1, 2]).")
        if taken := (COLUMNS - {"benchmark"}) & case.keys():
            raise InputError(f"An axis can't be named {min(taken)!r}: that column is benchlib's.")
        name = case.get("benchmark", next(iter(setups)) if len(setups) == 1 else "")
        if name not in setups:
            raise InputError(
                f"The case ({describe(case)}) names no known benchmark. "
                + suggestion(str(name), setups)
            )
        checked.append({"benchmark": name, **case})
        if len(checked) > MAX_CASES:
            raise InputError(f"There are more cases than the limit of {MAX_CASES:,}.")
    if not checked:
        raise InputError("There are no cases to measure.")
    return checked


def _signature(setup: Setup) -> inspect.Signature | None:
    with contextlib.suppress(ValueError, TypeError):
        return inspect.signature(setup)
    return None


def _arguments(signature: inspect.Signature | None, case: Case, optional: list[str]) -> Case:
    """What the set-up is called with. It gets the `optional` axes only if it asks for them."""
    arguments = {name: value for name, value in case.items() if name != "benchmark"}
    if signature is None:
        return arguments
    parameters = signature.parameters
    for name in set(optional) - parameters.keys():
        arguments.pop(name, None)
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        for name in arguments.keys() - parameters.keys():
            raise InputError(
                f"{case['benchmark']} takes no argument {name!r}. {suggestion(name, parameters)}"
            )
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"The case ({describe(case)}) does not fit: {error}.") from None
    return arguments


def _git_commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
        return done.stdout.strip()
    return None
