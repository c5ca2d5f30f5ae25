"""Runs the user's set-up in a worker, under the job's settings."""

from benchlib.timing.machine import compiling
from benchlib.timing.machine.devices import open_device
from benchlib.timing.machine.heap import age_allocator
from benchlib.timing.machine.threads import ThreadPinner
from benchlib.timing.sampling.feed import Feed
from benchlib.timing.sampling.prepared import Feeding, PreparedCase
from benchlib.timing.sampling.stopwatch import Stopwatch
from benchlib.timing.spec.job import Job
from benchlib.timing.spec.workload import Workload
from benchlib.timing.transfer.user_code import CaseCode


def build_case(
    job: Job, pinner: ThreadPinner | None, case: int, code: CaseCode, feeding: Feeding
) -> PreparedCase:
    """`pinner` is None in the caller, whose threads stay where they are."""
    device = open_device(job.device)

    def new_stopwatch(workload: Workload, feed: Feed | None) -> Stopwatch:
        return Stopwatch(
            workload,
            device,
            feed,
            timeout=job.timeout,
            cold_cache=job.cold_cache,
            before_sample=pinner.before_sample if pinner else None,
        )

    if not job.cold_allocator:
        age_allocator()
    if job.cold_compile:
        compiling.use_private_cache(job.scratch / f"compiled-{case}")
    if pinner:
        pinner.before_set_up()
    prepared = PreparedCase(
        code.setup, new_stopwatch, job.seed, job.inputs_seed, feeding, code.own_check
    )
    if pinner:
        pinner.after_set_up()
    return prepared
