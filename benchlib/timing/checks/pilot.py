"""A case's first runs, which plan its rounds and look for anything that would spoil them."""

import contextlib
import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchlib.timing.checks import caching, modules, new_inputs, run_ahead, used_up
from benchlib.timing.checks.arithmetic import watch_arithmetic
from benchlib.timing.checks.declared_work import record_declared_work
from benchlib.timing.checks.first_outputs import compare_with_reference, save_reference
from benchlib.timing.checks.probes import Checker, Exchange, Output
from benchlib.timing.checks.variables import WatchedVariable
from benchlib.timing.cuda.use import examine_gpu_use, refusal
from benchlib.timing.machine import compiling
from benchlib.timing.machine.devices import Cuda, open_device
from benchlib.timing.machine.global_state import effective_flags
from benchlib.timing.machine.memory import LIBRARIES_WITH_ARENAS, CudaMeter, MemoryMeter
from benchlib.timing.machine.threads import spread_threads
from benchlib.timing.sampling.disturbance import open_wait_meter
from benchlib.timing.sampling.prepared import PreparedCase
from benchlib.timing.sampling.watching import watch_warmup
from benchlib.timing.spec.records import Pilot, Writes
from benchlib.timing.spec.workload import Statement, Workload
from benchlib.timing.values.belongings import Belongings
from benchlib.timing.values.compiled import runs_compiled_code
from benchlib.timing.values.leaves import leaves
from benchlib.timing.values.new_buffers import Block, block_of, digest_of_places
from benchlib.timing.values.reach import reach

# A cache answers more quickly than this, and slower calls are too expensive to test for one.
_MAX_CACHED_CALL_S = 0.02


@dataclass(frozen=True)
class PilotOptions:
    warmup_watch_s: float  # the longest time to watch for a warm-up
    seconds: float  # the setting
    stream: int = 0  # of the inputs. Only a pilot that confirms a warm-up has another
    memory: bool = False  # measure memory in place of the warm-up
    imports: tuple[str, ...] = ()  # libraries whose own memory is not to count
    details: bool = False  # also evaluate the Workload's details and amounts of work
    is_variant: bool = False  # also look for caches and changed variables
    may_be_kept: bool = False  # the rounds may be forks of this process
    gpu_use: bool = False  # on CUDA, also find out how the call uses the GPU
    needs_device_clock: bool = False  # refuse a call that the GPU's clock can't time
    check: Exchange | None = None
    reference_repeats: bool = False  # whether the reference gives the same output on every call


def run_pilot(
    case: int,
    build: Callable[[], PreparedCase],
    setup: Callable[[], Any],
    belongings: Belongings | None,
    device_name: str,
    options: PilotOptions,
) -> Pilot:
    """Sets a case up with `build`, makes its first calls, and returns all that they have shown.

    `belongings` has recorded what `setup` could reach. Without it, anything may have changed.
    """
    pilot = Pilot(case=case)
    for module in options.imports:
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    given = [found.value for found in reach(setup)]
    given_blocks = _blocks_on(device_name, given)
    tensors_from_setup = {id(value) for value in given if isinstance(value, torch.Tensor)}
    del given
    device = open_device(device_name)
    meter = device.open_memory_meter() if options.memory else None
    if options.memory and meter is None:
        pilot.memory.obstacle = "no meter"
    held_before = meter.held() if meter else 0

    compiled_at_start, older_helpers = compiling.activity(), run_ahead.running_helpers()
    prepared = build()
    prepared.is_checked = options.check is not None
    pilot.setup_s, feed = prepared.setup_s, prepared.feed
    streams = used_up.unfinished_streams(_reached_by_calls(prepared.workload))
    if given_blocks:
        used = given_blocks & _blocks_on(device_name, [f.value for f in reach(prepared.workload)])
        pilot.process.given_bytes = sum(block.size for block in used)
        pilot.process.given_memory = digest_of_places({block.address for block in used})
    own_bytes = 0
    if feed:
        held = meter.held() if meter else 0
        pilot.inputs = new_inputs.begin_watching(prepared, feed, only_first=options.memory)
        own_bytes = meter.held() - held if meter else 0  # the copies are not the workload's
    variables = _variables(prepared.workload) if options.is_variant else {}
    tensors_from_setup |= caching.existing_tensors() if options.is_variant else set()
    arguments = feed.get(feed.drawing.first).values if feed else []
    at_hand = caching.values_at_hand(prepared.workload, arguments) if options.is_variant else []

    compiled_after_setup = compiling.activity()
    checker = Checker(prepared)
    pilot.first_call_s, (first_output, described) = prepared.call(
        lambda output: (
            _examine_first_output(pilot, output, checker, options),
            used_up.describe_output(output, streams),
        )
    )
    compiled_in_first_call = compiling.activity().since(compiled_after_setup)
    compiling.require_graph(compiling.activity().since(compiled_at_start))
    if options.is_variant:  # reading them takes a new process 10 ms, and only sharing needs them
        pilot.process.flags = effective_flags()

    if meter:
        # The caller's arrays were there before, yet a workload that uses them holds them.
        other_bytes = held_before + own_bytes - pilot.process.given_bytes
        has_compiled = bool(compiling.activity().since(compiled_at_start).graphs)
        _measure_memory(pilot, prepared, meter, other_bytes, has_compiled)
    else:
        # This comes before the checks, whose temporary arrays would change the allocator's state.
        _watch_warmup(pilot, prepared, options.warmup_watch_s)
        if feed:
            feed.find_changes()  # a later call may be the first to change an argument
        first_call = used_up.FirstCall(pilot.first_call_s, *described)
        _examine_calls(pilot, prepared, options, older_helpers, streams, first_call)
        if not compiling.activity().since(compiled_at_start).frames:
            modules.require_compiled_method(prepared.call, _reached_by_calls(prepared.workload))
    is_compiled = runs_compiled_code(prepared.workload, compiled_at_start)
    if options.gpu_use and isinstance(device, Cuda):
        pilot.gpu = examine_gpu_use(prepared.watch, device, is_compiled)
        if options.needs_device_clock and pilot.gpu.use not in (None, "timed"):
            raise refusal(pilot.gpu.use)
    if options.details:
        record_declared_work(pilot, prepared.workload)
    if feed and pilot.inputs and pilot.inputs.vary and not (meter or options.stream):
        times = caching.time_new_values(prepared, new_inputs.unseen_numbers(feed))
        pilot.signs.new_values_s, pilot.signs.repeated_values_s = times or (None, None)
    if options.check:
        pilot.check.arithmetic = watch_arithmetic(prepared.call, is_compiled, pilot.gpu.uses_tf32)
        checker.arithmetic, file = pilot.check.arithmetic, options.check.file
        if options.check.is_reference:
            save_reference(pilot, prepared, checker, first_output, file, options.seconds)
        else:
            repeats = options.reference_repeats
            compare_with_reference(pilot, prepared, checker, first_output, file, repeats)
    if feed and pilot.inputs and pilot.status == "ok" and not (meter or options.stream):
        new_inputs.sum_up(pilot.inputs, prepared, feed, options.seconds)
    pilot.signs.changed_inputs = sorted(feed.changed) if feed else []
    pilot.compilation = compiling.compilation(
        compiling.activity().since(compiled_at_start),
        compiled_in_first_call,
        pilot.first_call_s - pilot.warmup.call_s,
    )
    if prepared.workload.compile_s is not None:
        pilot.compilation.seconds = prepared.workload.compile_s
    if feed:
        later = compiling.activity().since(compiled_after_setup).since(compiled_in_first_call)
        pilot.compilation.recompilations = later.graphs
    anything = Writes(objects=True, large_arrays=True, past_torch=True)
    changed = belongings.changed_arrays() if belongings else []
    pilot.process.writes = belongings.writes(changed) if belongings else anything
    pilot.signs.changed_variables = [n for n in variables if variables[n].has_changed(changed)]
    # Watching operators would make torch.compile compile again.
    may_be_cached = pilot.warmup.call_s < _MAX_CACHED_CALL_S and not is_compiled
    if options.is_variant and pilot.status == "ok" and may_be_cached:
        with contextlib.suppress(Exception):  # an unusual call must not fail an honest workload
            is_old = caching.returns_old_result(prepared, at_hand, tensors_from_setup)
            pilot.signs.returns_old_result = is_old
    if meter and (memory := pilot.memory).held_bytes is not None:
        memory.workspace_bytes = meter.release_workspace()
        memory.held_bytes = max(0, memory.held_bytes - (memory.workspace_bytes or 0))
    return pilot


def _blocks_on(device_name: str, values: list[Any]) -> set[Block]:
    """The memory of the large arrays that lie on that device."""
    is_host = device_name == "cpu"
    blocks = {block: value for value in values if (block := block_of(value))}
    return {block for block, value in blocks.items() if getattr(value, "is_cpu", True) == is_host}


def _measure_memory(
    pilot: Pilot, prepared: PreparedCase, meter: MemoryMeter, other_bytes: int, has_compiled: bool
) -> None:
    """Fills in what the workload holds and what one call adds.

    `other_bytes` are held by the process, but not for the workload.
    """
    if prepared.workload.reset:
        prepared.workload.reset()
    held_bytes, start = max(0, meter.held() - other_bytes), time.perf_counter()
    peak_bytes = meter.peak(prepared.watch.call)
    pilot.warmup.call_s = time.perf_counter() - start
    # torch.compile's children only compile.
    if meter.misses_other_processes() and not has_compiled:
        pilot.memory.obstacle = "child processes"
    elif isinstance(meter, CudaMeter) and _uses_another_gpu_library(prepared.workload):
        pilot.memory.obstacle = "own arena"
    else:
        pilot.memory.held_bytes, pilot.memory.peak_bytes = held_bytes, peak_bytes


def _uses_another_gpu_library(workload: Workload) -> bool:
    modules = {str(type(value).__module__) for value in _reached_by_calls(workload)}
    return any(module.startswith(LIBRARIES_WITH_ARENAS) for module in modules)


def _watch_warmup(pilot: Pilot, prepared: PreparedCase, seconds: float) -> None:
    with contextlib.closing(open_wait_meter()) as meter:
        pilot.warmup, pilot.process.is_crowded = watch_warmup(prepared.watch, seconds, meter)
        pilot.process.active_threads = meter.active_threads()


def _reached_by_calls(workload: Workload) -> list[Any]:
    steps = (workload.call, workload.reset, *(workload.phases or {}).values())
    return [found.value for found in reach(*steps)]


def _examine_first_output(
    pilot: Pilot, output: Any, checker: Checker, options: PilotOptions
) -> Output:
    """Returns a copy for the check, which later calls can't change."""
    spread_threads()
    pilot.signs.records_gradients = any(
        isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None for _, leaf in leaves(output)
    )
    return checker.keep(output) if options.check else None


def _examine_calls(
    pilot: Pilot,
    prepared: PreparedCase,
    options: PilotOptions,
    older_helpers: set[run_ahead.Helper],
    streams: list[Any],
    first_call: used_up.FirstCall,
) -> None:
    """Looks for reasons why the calls that were watched may not show the cost of the work."""
    reached, watch = _reached_by_calls(prepared.workload), prepared.watch
    still_used = set(map(id, reached))
    streams = [stream for stream in streams if id(stream) in still_used]
    used_up.require_work(prepared, streams, first_call, pilot.warmup.call_s)
    if run_ahead.runs_ahead(watch, pilot.warmup.mean_s, older_helpers, reached):
        seconds = options.warmup_watch_s
        pilot.warmup = run_ahead.watch_steady_state(watch, pilot.warmup.mean_s, seconds)
    pilot.signs.layer_in_train_mode = modules.layer_in_train_mode(reached)


def _variables(workload: Workload) -> dict[str, WatchedVariable]:
    """The notebook's variables, as far as a statement of `%%compare` names them."""
    if not isinstance(workload, Statement):
        return {}
    return {name: WatchedVariable(value) for name, value in workload.variables.items()}
