"""Sends each config to a Slurm node of its own, and watches the jobs."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchlib import store
from benchlib.cli.execution import Order, execute
from benchlib.cli.sweep import REFUSED, Ending
from benchlib.notebook.rehearsal import check_values
from benchlib.spec.errors import InputError

_JOB = ".slurm-job"  # in a run's folder: the id of its latest job, and where its logs are
_FORGOTTEN = "FORGOTTEN"
_STOPPED = {
    "CANCELLED": "cancelled",
    "TIMEOUT": "timed out",
    "DEADLINE": "timed out",
    **dict.fromkeys(("FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "PREEMPTED"), "killed"),
    **dict.fromkeys(("COMPLETED", _FORGOTTEN), "killed"),  # unless it left its result
}
_RESULT_S = 30  # a network file system may show a finished job's files late


def minutes(text: str) -> int:
    """A time limit such as 90, 90m, 8h, 2d or 8:00:00."""
    text = text.strip().lower()
    total = 0
    if found := re.fullmatch(r"(\d{1,6})\s*([mhd]?)", text):
        total = int(found[1]) * {"": 1, "m": 1, "h": 60, "d": 1440}[found[2]]
    elif found := re.fullmatch(r"(?:(\d{1,3})-)?(\d{1,4}):(\d\d):(\d\d)", text):
        days, hours, rest, seconds = (int(part or 0) for part in found.groups())
        total = 1440 * days + 60 * hours + rest + (seconds > 0)
    if not total:
        raise InputError(f"Bad time limit {text!r}. Write minutes, or 8h, 2d or 8:00:00.")
    return total


def _on_the_node(order: Order) -> str:
    """The reason for a refusal, or nothing."""
    # submitit would ignore a cancellation, and give up 90 s before the time limit.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        execute(order)
    except InputError as error:
        return str(error)
    return ""


def _state(job_id: str) -> tuple[str, str]:
    """A job's state and its reason. submitit asks the accounting, which many clusters lack."""
    done = subprocess.run(["scontrol", "show", "job", job_id], capture_output=True, text=True)
    if found := re.search(r"JobState=(\w+) Reason=(\S+)", done.stdout):
        return found[1], found[2]
    if "Invalid job id" in done.stderr + done.stdout:
        return _FORGOTTEN, "None"
    return "UNKNOWN", done.stderr.strip()  # the controller is away, and jobs go on without it


@dataclass(frozen=True)
class Cluster:
    logs: Path
    partition: str | None
    gpus: int | None
    minutes: int | None

    def run(self, orders: list[Order]) -> Iterator[Ending]:
        submitit = _submitit()
        for order in orders:
            check_values(order.config)
        jobs: dict[Path, Any] = {}
        try:
            for order in orders:
                jobs[order.folder] = self._job(submitit, order)
            yield from self._watch(orders, jobs)
        except (KeyboardInterrupt, InputError):
            if jobs:
                subprocess.run(["scancel", *(job.job_id for job in jobs.values())], check=False)
            raise

    def _job(self, submitit: Any, order: Order) -> Any:
        """The job that a killed command left running, or else a new one."""
        with contextlib.suppress(OSError):
            job_id, _, logs = (order.folder / _JOB).read_text().partition("\n")
            if job_id.isdigit() and _state(job_id)[0] not in _STOPPED:
                if not order.resume:
                    raise InputError(f"Job {job_id} is to write {order.folder}. Add --resume.")
                return submitit.SlurmJob(order.folder / logs, job_id)
        executor = submitit.SlurmExecutor(self.logs)
        executor.update_parameters(
            job_name=re.sub(r"[^\w.]+", "-", f"benchlib-{order.config.name}"),
            partition=self.partition,
            gpus_per_node=self.gpus or None,
            time=self.minutes,
            exclusive=True,
            mem="0",  # all of the node's
            stderr_to_stdout=True,
            srun_args=["--cpu-bind=none"],
            additional_parameters={"no-requeue": True},
        )
        try:
            job = executor.submit(_on_the_node, order)
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"Slurm refused the job: {' '.join(str(error).split())}") from None
        logs = os.path.relpath(self.logs, order.folder)
        store.write_whole(order.folder / _JOB, f"{job.job_id}\n{logs}")
        return job

    def _watch(self, orders: list[Order], jobs: dict[Path, Any]) -> Iterator[Ending]:
        seen: dict[Path, tuple[str, str]] = {}
        start = time.monotonic()
        while jobs:
            for order in [order for order in orders if order.folder in jobs]:
                job = jobs[order.folder]
                state, why = _state(job.job_id)
                if state in _STOPPED:
                    yield _ending(order, jobs.pop(order.folder), state)
                elif seen.get(order.folder) != (state, why):
                    seen[order.folder] = state, why
                    cause = "" if why == "None" else f" ({why})"
                    line = f"{order.config.name}: job {job.job_id} is {state.lower()}{cause}"
                    print(line, file=sys.stderr, flush=True)
            # Often at first, and gently on the controller through a long night.
            time.sleep(min(30, 0.5 + (time.monotonic() - start) / 100) if jobs else 0)


def _ending(order: Order, job: Any, state: str) -> Ending:
    deadline = time.monotonic() + _RESULT_S * (state == "COMPLETED")
    while not job.paths.result_pickle.exists() and time.monotonic() < deadline:
        time.sleep(1)
    if state in ("COMPLETED", _FORGOTTEN) and job.paths.result_pickle.exists():
        import submitit

        outcome, refusal = submitit.core.utils.pickle_load(job.paths.result_pickle)
        if outcome == "success":
            return Ending(order, REFUSED if refusal else "", refusal)
    reason = (
        f"Job {job.job_id} ended as {state}; its log is {job.paths.stdout.name} in "
        f"{job.paths.folder.name}/. Finished trials are kept; continue with --resume."
    )
    return Ending(order, _STOPPED[state], reason)


def _submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise InputError("--slurm needs submitit: install benchlib's `slurm` extra.") from None
    for command in ("sbatch", "srun", "scontrol", "scancel"):
        if not shutil.which(command):
            raise InputError(f"--slurm needs {command}, which is not on PATH. Use a login node.")
    return submitit
