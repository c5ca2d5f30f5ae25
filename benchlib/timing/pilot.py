"""The commands that examine a case before it is timed. Each runs on a side of its own."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchlib.calls.durations import LONG_CALL_S
from benchlib.calls.prepared import Feeding, PreparedCase
from benchlib.checks import caching, modules, new_inputs, used_up
from benchlib.checks.arithmetic import watch_arithmetic
from benchlib.checks.declared_work import record_declared_work
from benchlib.checks.exchange import Exchange, Output
from benchlib.checks.first_outputs import compare_with_reference, save_reference
from benchlib.checks.probes import Checker
from benchlib.checks.variables import WatchedVariable
from benchlib.errors import InputError
from benchlib.machine import background, compiling
from benchlib.machine.devices import Cuda
from benchlib.machine.threads import spread_threads
from benchlib.results.records import Pilot
from benchlib.revisions import imports, sources
from benchlib.spec.failures import CaseFailed, UsesGpu, describe_failure
from benchlib.spec.workload import EvenWork, Statement
from benchlib.timing.cuda.use import examine_gpu_use, refusal
from benchlib.timing.finding_gpu import allocation_counts, gpu_holding, gpu_used_since
from benchlib.timing.processes.forking import end_openmp_threads
from benchlib.timing.processes.new_imports import libraries_since
from benchlib.timing.side import Side
from benchlib.timing.watching import watch_calls
from benchlib.values.belongings import Belongings, has_lost_parts
from benchlib.values.compiled import runs_compiled_code
from benchlib.values.leaves import leaves
from benchlib.values.new_buffers import addresses_of, blocks_on, digest_of_addresses, movable_blocks
from benchlib.values.reach import reach, reached_by_calls

# A pilot watches the calls for `seconds`, but a long run need not wait longer than this.
_MAX_WATCH_S = 5.0
# Background workers that prefetch deliver in bursts. This number of calls is a multiple of most
# burst sizes.
_BURST_CYCLE_CALLS = 12
_ENDLESS_ITERATORS = (itertools.count, itertools.cycle, itertools.repeat)


class PilotOptions(NamedTuple):
    seconds: float  # the `seconds` setting
    is_variant: bool  # if so, also look for caches and changed variables
    finds_gpu: bool  # whether to raise UsesGpu if the workload uses a GPU
    check: Exchange | None = None
    reference_repeats: bool = False  # whether the reference gives the same output on every call


def run_pilot(side: Side, options: PilotOptions) -> tuple[Pilot, list[str]]:
    """Set the case up and make its first calls.

    Return the findings, and the libraries that were imported in the meantime.
    """
    job = side.job
    pilot = Pilot(case=side.case)
    module_count = len(sys.modules)
    if job.records_sources:
        sources.start_recording()
    try:
        _Examination(side, pilot, options).run()
    except UsesGpu:
        raise
    except side.host.caught as error:
        pilot = Pilot(case=side.case, **describe_failure(error))
        if job.checkout and imports.shows_new_benchmark(error, job.checkout):
            pilot.status = "unsupported"
            pilot.is_absent = True
    finally:
        record = sources.stop_recording()
    if job.records_sources or job.compares_environments:
        sources.note_sources(pilot, record, job)
    return pilot, libraries_since(module_count)


def replay(side: Side, feeding: Feeding, exchange: Exchange, seconds: float) -> None:
    """Check a stateful workload against the reference, after equal numbers of calls."""
    side.protect_given_objects()
    if problem := Checker(side.build(feeding), exchange).replay(exchange, seconds):
        raise CaseFailed.mismatch(problem)


def find_unstable_parts(side: Side, feeding: Feeding, file: Path) -> frozenset[str]:
    """Return the parts of the reference's state that differ because of rounding alone."""
    side.protect_given_objects()
    return Checker(side.build(feeding)).find_unstable_parts(file)


def save_gradient_noise(
    side: Side, feeding: Feeding, exchange: Exchange, precision: torch.dtype
) -> None:
    """Save the gradient noise of a stateful reference, which needs a new side for a first call."""
    side.protect_given_objects()
    Checker(side.build(feeding), exchange).save_noise(exchange.file, [precision])


def _is_iterator(value: Any) -> bool:
    return issubclass(type(value), Iterator)


class _Examination:
    """Fills in a `Pilot`. The constructor sets the case up and records its first state."""

    def __init__(self, side: Side, pilot: Pilot, options: PilotOptions) -> None:
        self._side, self._pilot, self._options = side, pilot, options
        self._compiled_at_start = compiling.activity()
        self._older_helpers = background.running_helpers()
        side.protect_given_objects()
        self._reached = reach(side.code.setup)
        self._given = [found.value for found in self._reached]

        self._case: PreparedCase = side.build(Feeding())
        self._case.is_checked = options.check is not None
        pilot.setup_s = self._case.setup_s
        if options.is_variant:
            self._require_own_objects()
        workload, feed = self._case.workload, self._case.feed
        self._look_for_gpu(workload, feed.get(feed.first).values if feed else None)
        self._belongings = Belongings(workload)
        self._streams = used_up.unfinished_streams(reached_by_calls(workload))
        if feed:
            pilot.inputs = new_inputs.begin_watching(self._case, feed)
        self._variables: dict[str, WatchedVariable] = {}
        if options.is_variant:
            if isinstance(workload, Statement):
                self._variables = {k: WatchedVariable(v) for k, v in workload.variables.items()}
            self._old_tensors = caching.existing_tensors()
            self._old_tensors |= {id(v) for v in self._given if isinstance(v, torch.Tensor)}
            arguments = feed.get(feed.first).values if feed else []
            self._at_hand = caching.values_at_hand(workload, arguments)
        self._checker = Checker(self._case)

    def run(self) -> None:
        pilot, case = self._pilot, self._case
        compiled_by_set_up = compiling.activity()
        allocations = allocation_counts()
        pilot.first_call_s, (first_output, described) = case.call(
            self._examine_first_output, watches_gradients=self._options.is_variant
        )
        compiled_by_first_call = compiling.activity()
        if self._options.finds_gpu and (gpu := gpu_used_since(allocations)):
            raise UsesGpu(gpu)
        if self._side.host.objects:
            self._side.host.objects.require_copies()
        compiling.require_graph(compiled_by_first_call.since(self._compiled_at_start))

        # This comes before the checks, whose temporary arrays would change the allocator's state.
        self._watch_calls(used_up.FirstCall(pilot.first_call_s, *described))
        is_compiled = runs_compiled_code(case.workload, self._compiled_at_start)
        if isinstance(self._side.device, Cuda):
            pilot.gpu = examine_gpu_use(case.watch, self._side.device, is_compiled)
            if self._side.job.on_device_clock and pilot.gpu.use not in (None, "timed"):
                raise refusal(pilot.gpu.use)
        record_declared_work(pilot, case.workload)
        self._check_outputs(first_output, is_compiled)

        compiled = compiling.activity()
        pilot.compilation = compiling.compilation(
            compiled.since(self._compiled_at_start),
            compiled_by_first_call.since(compiled_by_set_up),
            pilot.first_call_s - pilot.warmup.call_s,
        )
        if case.workload.compile_s is not None:
            pilot.compilation.seconds = case.workload.compile_s
        if case.feed:
            pilot.compilation.recompilations = compiled.since(compiled_by_first_call).graphs
        self._note_changes()
        self._note_memory()

        # A long call cannot be a cache hit. Compiled code is skipped, because watching its
        # operators would make torch.compile compile it again.
        may_be_cached = pilot.warmup.call_s < LONG_CALL_S and not is_compiled
        if self._options.is_variant and pilot.status == "ok" and may_be_cached:
            # A failure of this check must not fail the workload.
            with contextlib.suppress(Exception):
                is_old = caching.returns_old_result(case, self._at_hand, self._old_tensors)
                pilot.signs.returns_old_result = is_old

    def _look_for_gpu(self, *roots: Any) -> None:
        if not self._options.finds_gpu:
            return
        if gpu := gpu_holding(found.value for found in reach(*roots)):
            raise UsesGpu(gpu)

    def _require_own_objects(self) -> None:
        """Raise InputError if the set-up has changed shared objects in a way that cannot be undone.

        In a shared process, such a change would affect the other variants. A container that only
        set-ups use, such as a cache of loaded models, does not count.
        """
        objects = self._side.host.objects
        if not (objects and self._side.has_users_set_up):
            return
        used = {id(found.value) for found in reach(self._case.workload)}
        for found in objects.beyond_restoring(self._reached):
            if id(found.value) in used and not found.is_internal and has_lost_parts(found):
                raise InputError(
                    "The set-up changes objects that the variants must share, since they run in "
                    "one process. Copy them in the set-up."
                )

    def _examine_first_output(self, output: Any) -> tuple[Output | None, Any]:
        """Return a copy of the output that later calls cannot change, and a description of it."""
        spread_threads()
        self._look_for_gpu(output)
        self._pilot.signs.records_gradients = any(
            isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None
            for _, leaf in leaves(output)
        )
        kept = self._checker.keep(output) if self._options.check else None
        return kept, used_up.describe_output(output, self._streams)

    def _watch_calls(self, first_call: used_up.FirstCall) -> None:
        """Time the calls, and look for reasons why their time may not show the real cost."""
        pilot, case, host = self._pilot, self._case, self._side.host
        with contextlib.closing(host.open_wait_meter()) as meter:
            seconds = min(self._options.seconds, _MAX_WATCH_S)
            warmup = watch_calls(case.watch, meter, seconds, self._may_have_slow_calls)
            pilot.warmup = warmup
            pilot.process.active_threads = meter.active_threads()
        if host.is_shared and self._options.is_variant and pilot.process.active_threads != 1:
            case.watch.call()  # its threads may have gone to sleep since the last call
            end_openmp_threads()  # the variants share these threads, so their spinning is harmless
            warmup.spinning_s = background.spinning_s()
        if case.feed:
            case.feed.find_changes()  # a later call may be the first to change an argument

        reached = reached_by_calls(case.workload)
        still_used = set(map(id, reached))
        streams = [stream for stream in self._streams if id(stream) in still_used]
        used_up.require_work(case, streams, first_call, warmup.call_s)
        pilot.process.wears_out = any(
            _is_iterator(value) and not issubclass(type(value), _ENDLESS_ITERATORS)
            for value in reached
        )
        if background.runs_ahead(case.watch.call, warmup.mean_s, self._older_helpers, reached):
            warmup.runs_ahead = True
            warmup.cycle_calls = _BURST_CYCLE_CALLS
        if not case.writes_gradients:
            pilot.signs.layer_in_train_mode = modules.layer_in_train_mode(reached)
        if not compiling.activity().since(self._compiled_at_start).frames:
            modules.require_compiled_method(case.call, reached)

    def _may_have_slow_calls(self) -> bool:
        return not isinstance(self._case.workload, EvenWork) and self._has_state()

    def _has_state(self) -> bool:
        reached = reached_by_calls(self._case.workload)
        return any(map(_is_iterator, reached)) or self._belongings.shows_changes()

    def _check_outputs(self, first_output: Output, is_compiled: bool) -> None:
        pilot, case, options = self._pilot, self._case, self._options
        feed = case.feed
        if feed and pilot.inputs and pilot.inputs.vary:
            times = caching.time_new_values(
                case, new_inputs.unseen_numbers(feed), pilot.warmup.call_s, self._has_state()
            )
            pilot.signs.new_values_s, pilot.signs.repeated_values_s = times or (None, None)
        if options.check:
            checker, file = self._checker, options.check.file
            checker.arithmetic = watch_arithmetic(case.call, is_compiled, pilot.gpu.uses_tf32)
            pilot.check.arithmetic = checker.arithmetic
            if options.check.is_reference:
                save_reference(pilot, case, checker, first_output, file, options.seconds)
            else:
                repeats = options.reference_repeats
                compare_with_reference(pilot, case, checker, first_output, file, repeats)
        if feed and pilot.inputs and pilot.status == "ok":
            new_inputs.sum_up(pilot.inputs, case, feed, options.seconds)

    def _note_changes(self) -> None:
        """Record what the calls have changed in the objects that the workload holds."""
        process, signs = self._pilot.process, self._pilot.signs
        changed = self._belongings.changed_arrays()
        process.writes = self._belongings.writes(changed)
        signs.changed_inputs = sorted(self._case.feed.changed) if self._case.feed else []
        signs.changed_variables = [k for k, v in self._variables.items() if v.has_changed(changed)]
        if objects := self._side.host.objects:
            ids = set(map(id, [*changed, *self._belongings.changed_holders()]))
            ids |= {id(v) for v in reached_by_calls(self._case.workload) if _is_iterator(v)}
            staying = objects.beyond_restoring(self._reached)
            process.leaves_changes = any(id(found.value) in ids for found in staying)
            process.changes_given = objects.note_changes(self._side.case) or process.leaves_changes
        if self._side.host.is_shared:
            has_compiled = compiling.activity().since(self._compiled_at_start).frames
            leaves_traces = process.changes_given or has_compiled or self._pilot.warmup.runs_ahead
            process.can_wait = self._side.job.device == "cpu" and not leaves_traces

    def _note_memory(self) -> None:
        """Record which of the workload's large arrays are the caller's, and if they can move."""
        side, process = self._side, self._pilot.process
        values = [found.value for found in reach(self._case.workload)]
        held = blocks_on(side.job.device, values)
        given = blocks_on(side.job.device, self._given) & held
        process.array_bytes = sum(block.size for block in held)
        process.has_own_luck = side.has_own_luck
        process.given_bytes = sum(block.size for block in given)
        process.given_memory = digest_of_addresses({block.address for block in given})

        movable = movable_blocks(values, process.writes, is_fork=not side.host.is_caller)
        fixed = addresses_of(values) - {block.address for block in movable}
        # A new side gets new memory only for arrays that its set-up creates or that a fork writes
        # to.
        is_rewritten = process.writes.large_arrays and not side.host.is_caller
        process.holds_fixed_memory = bool(fixed if is_rewritten else fixed - side.given_addresses)
