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

from benchlib.cli.sweep.dry_run import check_values
from benchlib.cli.sweep.execution import ConfigRun, execute
from benchlib.cli.sweep.orchestration import REFUSED, ConfigResult
from benchlib.errors import InputError
from benchlib.files import write_atomically

_JOB_FILE = ".slurm-job"  # in a run's folder: the id of its latest job, and where its logs are
_FORGOTTEN = "FORGOTTEN"  # our own state, for a job that Slurm no longer lists
# Slurm's states for a job that has ended, and the status that the index shows for each.
_ENDED_STATES = {
    "CANCELLED": "cancelled",
    "TIMEOUT": "timed out",
    "DEADLINE": "timed out",
    **dict.fromkeys(("FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "PREEMPTED"), "killed"),
    **dict.fromkeys(("COMPLETED", _FORGOTTEN), "killed"),  # unless the job wrote its result
}
_RESULT_WAIT_S = 30  # a network file system may show a finished job's files late
# Polling is frequent at first, so that the end of a short job is seen at once. It then slows
# down, so that a long sweep does not burden Slurm's controller.
_MIN_POLL_S = 0.5
_MAX_POLL_S = 30


def parse_minutes(text: str) -> int:
    """Return the minutes in a time limit such as 90, 90m, 8h, 2d or 8:00:00."""
    text = text.strip().lower()
    total = 0
    if match := re.fullmatch(r"(\d{1,6})\s*([mhd]?)", text):
        total = int(match[1]) * {"": 1, "m": 1, "h": 60, "d": 1440}[match[2]]
    elif match := re.fullmatch(r"(?:(\d{1,3})-)?(\d{1,4}):(\d\d):(\d\d)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        total = 1440 * days + 60 * hours + minutes
        if seconds > 0:
            total += 1
    if not total:
        raise InputError(f"Bad time limit {text!r}. Write minutes, or 8h, 2d or 8:00:00.")
    return total


def _run_on_node(run: ConfigRun) -> str:
    """Run a config inside a Slurm job. Return the reason if it was refused, or an empty string."""
    # submitit would ignore a cancellation, and give up 90 s before the time limit.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        execute(run)
    except InputError as error:
        return str(error)
    return ""


def _state(job_id: str) -> tuple[str, str]:
    """Return a job's state and the reason for it.

    This asks `scontrol`. submitit asks Slurm's accounting, which many clusters don't have.
    """
    done = subprocess.run(["scontrol", "show", "job", job_id], capture_output=True, text=True)
    if match := re.search(r"JobState=(\w+) Reason=(\S+)", done.stdout):
        return match[1], match[2]
    if "Invalid job id" in done.stderr + done.stdout:
        return _FORGOTTEN, "None"
    return "UNKNOWN", done.stderr.strip()  # the controller is unreachable, but jobs keep running


@dataclass(frozen=True)
class Cluster:
    """The Slurm options of a sweep. Its `run` method executes the configs as jobs."""

    logs: Path
    partition: str | None
    gpus: int | None
    minutes: int | None

    def run(self, runs: list[ConfigRun]) -> Iterator[ConfigResult]:
        submitit = _import_submitit()
        for run in runs:
            check_values(run.config)
        jobs: dict[Path, Any] = {}
        try:
            for run in runs:
                jobs[run.folder] = self._job(submitit, run)
            yield from self._watch(runs, jobs)
        except (KeyboardInterrupt, InputError):
            if jobs:
                subprocess.run(["scancel", *(job.job_id for job in jobs.values())], check=False)
            raise

    def _job(self, submitit: Any, run: ConfigRun) -> Any:
        """Return the job that an earlier command left running, or else submit a new one."""
        with contextlib.suppress(OSError):
            job_id, _, logs = (run.folder / _JOB_FILE).read_text().partition("\n")
            if job_id.isdigit() and _state(job_id)[0] not in _ENDED_STATES:
                if not run.resume:
                    raise InputError(
                        f"Job {job_id} is already queued or running for {run.folder}. "
                        "Add --resume to wait for it."
                    )
                return submitit.SlurmJob(run.folder / logs, job_id)
        executor = submitit.SlurmExecutor(self.logs)
        executor.update_parameters(
            job_name=re.sub(r"[^\w.]+", "-", f"benchlib-{run.config.name}"),
            partition=self.partition,
            gpus_per_node=self.gpus or None,
            time=self.minutes,
            exclusive=True,
            mem="0",  # all of the node's memory
            stderr_to_stdout=True,
            srun_args=["--cpu-bind=none"],
            additional_parameters={"no-requeue": True},
        )
        try:
            job = executor.submit(_run_on_node, run)
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"Slurm refused the job: {' '.join(str(error).split())}") from None
        logs = os.path.relpath(self.logs, run.folder)
        write_atomically(run.folder / _JOB_FILE, f"{job.job_id}\n{logs}")
        return job

    def _watch(self, runs: list[ConfigRun], jobs: dict[Path, Any]) -> Iterator[ConfigResult]:
        seen: dict[Path, tuple[str, str]] = {}
        start = time.monotonic()
        while jobs:
            for run in [run for run in runs if run.folder in jobs]:
                job = jobs[run.folder]
                state, reason = _state(job.job_id)
                if state in _ENDED_STATES:
                    yield _result(run, jobs.pop(run.folder), state)
                elif seen.get(run.folder) != (state, reason):
                    seen[run.folder] = state, reason
                    cause = "" if reason == "None" else f" ({reason})"
                    line = f"{run.config.name}: job {job.job_id} is {state.lower()}{cause}"
                    print(line, file=sys.stderr, flush=True)
            if jobs:
                time.sleep(min(_MAX_POLL_S, _MIN_POLL_S + (time.monotonic() - start) / 100))


def _result(run: ConfigRun, job: Any, state: str) -> ConfigResult:
    deadline = time.monotonic() + (_RESULT_WAIT_S if state == "COMPLETED" else 0)
    while not job.paths.result_pickle.exists() and time.monotonic() < deadline:
        time.sleep(1)
    if state in ("COMPLETED", _FORGOTTEN) and job.paths.result_pickle.exists():
        import submitit

        outcome, refusal = submitit.core.utils.pickle_load(job.paths.result_pickle)
        if outcome == "success":
            return ConfigResult(run, REFUSED if refusal else "", refusal)
    reason = (
        f"Job {job.job_id} ended as {state}; its log is {job.paths.stdout.name} in "
        f"{job.paths.folder.name}/. Finished trials are kept; continue with --resume."
    )
    return ConfigResult(run, _ENDED_STATES[state], reason)


def _import_submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise InputError("--slurm needs submitit: install benchlib's `slurm` extra.") from None
    for command in ("sbatch", "srun", "scontrol", "scancel"):
        if not shutil.which(command):
            raise InputError(f"--slurm needs {command}, which is not on PATH. Use a login node.")
    return submitit
