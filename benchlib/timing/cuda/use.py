"""Finds out in a pilot how a workload uses the GPU, and whether the GPU's clock can time it."""

import contextlib
from collections.abc import Iterator
from statistics import fmean

import torch

from benchlib.calls.stopwatch import Stopwatch
from benchlib.checks.operators import watching_operators
from benchlib.errors import Unsupported
from benchlib.machine.devices import Cuda
from benchlib.results.records import WHY_NO_DEVICE_TIME, GpuUse, GpuWork, HeldSampling
from benchlib.timing.cuda.clock import DeviceClock, Reading, response_time

# A held sample has about this much GPU work. Since a kernel takes at least a microsecond, that fits
# into the stream's queue, which blocks the host at about 1,000 launches.
_DEVICE_SAMPLE_S = 5e-4
# Launching a held sample takes at most this long, since the hold must last even longer.
_MAX_LAUNCHING_S = 2e-3
# Even an empty kernel adds more than this to the time between two events.
_SMALLEST_KERNEL_S = 7e-7
_TICK_S = 1.1e-6  # the longest step of the events' clock
# A finding must repeat this many times in a row, so that a stall of the machine cannot cause it.
_CONFIRMATIONS = 3
# After the last launch, the GPU may stay busy for the sum of three terms: a multiple of the
# measured work, a number of response times, and the delay from cold caches after long CPU work.
_MAX_REST_FACTOR = 1.25
_RESPONSES = 4
_COLD_RESPONSE_S = 2e-4
# Two streams may reach their events this far apart, though one has waited for the other.
_STREAM_SKEW_S = 1e-5
# With this many calls, even a tiny kernel on another stream adds up to more than that skew.
_WATCHED_CALLS = 16


def refusal(use: GpuUse) -> Unsupported:
    return Unsupported(f"{WHY_NO_DEVICE_TIME[use]} Use clock='wall'.")


def examine_gpu_use(watch: Stopwatch, gpu: Cuda, has_compiled: bool) -> GpuWork:
    found = GpuWork()
    start = watch.clock()
    with watching_operators(has_compiled) as seen, contextlib.suppress(Exception):
        watch.call()  # an operator that cannot be watched must not fail the workload
    watched_s = watch.clock() - start
    found.uses_tf32 = seen.may_use_tf32 and gpu.has_tf32()

    clock = DeviceClock(watch, gpu)
    reading = clock.read(1)
    loops = _loops(reading, watch) if reading else 1
    if loops > 1:
        reading = clock.read(loops)
    if reading is None:
        found.use = "waits"
    elif _outlasts_its_stream(clock, watch, gpu, loops, reading) or (
        seen.streams - {torch.cuda.current_stream()}
        and _escapes_the_events(watch, gpu, min(loops, _WATCHED_CALLS), watched_s, has_compiled)
    ):
        found.use = "other stream"
    elif _launches_nothing(clock, reading, loops, 1 if watch.times_every_call else loops):
        found.use = "none"
    else:
        found.use = "timed"
        found.held_sampling = HeldSampling(loops=loops, launch_s=reading.host)
    return found


def _launches_nothing(clock: DeviceClock, reading: Reading, loops: int, calls: int) -> bool:
    """Return whether the calls launch no GPU work. There are `calls` of them between two events.

    A reading close to the events' resolution is inconclusive, so several are averaged.
    """
    if sum(reading.device) * calls > _TICK_S * len(reading.device) + _SMALLEST_KERNEL_S:
        return False
    readings = (clock.read(loops) or reading for _ in range(_WATCHED_CALLS))
    return fmean(sum(each.device) for each in readings) * calls < _SMALLEST_KERNEL_S


def _loops(one_call: Reading, watch: Stopwatch) -> int:
    if watch.workload.singly or watch.times_every_call:
        return 1
    by_work = _DEVICE_SAMPLE_S / max(sum(one_call.device), _SMALLEST_KERNEL_S)
    by_launching = _MAX_LAUNCHING_S / max(sum(one_call.host), _SMALLEST_KERNEL_S)
    return max(1, round(min(by_work, by_launching)))


def _outlasts_its_stream(
    clock: DeviceClock, watch: Stopwatch, gpu: Cuda, loops: int, held: Reading
) -> bool:
    """Return whether the GPU stays busy after the last launch for longer than the measured work.

    This test needs no knowledge of the streams, but misses work that is shorter than its launch
    time.
    """
    for _ in range(_CONFIRMATIONS):
        response_s = max(response_time(gpu, watch.clock) for _ in range(_CONFIRMATIONS))
        slack_s = (_RESPONSES * response_s + _COLD_RESPONSE_S) * len(held.device) / loops
        if sum(clock.read_unheld(loops).rest) <= _MAX_REST_FACTOR * sum(held.device) + slack_s:
            return False
        held = clock.read(loops) or held
    return True


def _escapes_the_events(
    watch: Stopwatch, gpu: Cuda, loops: int, watched_s: float, has_compiled: bool
) -> bool:
    """Return whether the call uses another stream before the first event or after the last.

    That is not the case if the other stream first waits for the current one, and the current one
    then waits for it.
    """
    own = torch.cuda.current_stream()
    escapes = False

    @contextlib.contextmanager
    def stretch(phase: int) -> Iterator[None]:
        nonlocal escapes
        gpu.synchronize()
        gpu.hold(2 * loops * watched_s)
        start = gpu.mark()
        with watching_operators(has_compiled) as seen:
            yield
        end = gpu.mark()
        others = seen.streams - {own}
        if any(stream.device != own.device for stream in others):
            escapes = True
            return
        ends = [gpu.mark(stream) for stream in others]
        gpu.synchronize()
        escapes |= any(start.elapsed_time(other) / 1e3 < -_STREAM_SKEW_S for other in ends)
        escapes |= any(end.elapsed_time(other) / 1e3 > _STREAM_SKEW_S for other in ends)

    for _ in range(_CONFIRMATIONS):
        escapes = False
        with contextlib.suppress(Exception):
            watch.make_calls(loops, stretch)
        if not escapes:
            return False
    return True
