"""Records one case in one round of profiling.

The timed calls run with only the profiler's plain events. A few extra calls are traced line by
line, which is slow. They supply the source locations and shapes for the operators of the timed
calls.
"""

import bisect
import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchlib.calls.durations import LONG_CALL_S, SLOW_CALL_S, lower_quartile, rounded
from benchlib.calls.stopwatch import Stopwatch
from benchlib.machine.threads import spread_threads
from benchlib.machine.waits import open_wait_meter
from benchlib.profiling.events import (
    BACKWARD,
    Operator,
    ProfiledCall,
    Slot,
    profile_calls,
)
from benchlib.profiling.places import Place, PlaceTracer
from benchlib.results.records import OUTSIDE_OPERATORS, CallProfile, ProfilePart

# A turn profiles about this many seconds of work, in at most this many calls.
_TURN_S = 0.005
_MAX_CALLS_IN_A_TURN = 10
# A long call needs no warm-up, so it is run without the profiler only this many times.
_PLAIN_LONG_CALLS = 4
# Parts below this share of a call are stored with only their module, which keeps the run small.
_SMALLEST_PART = 2e-4
# The profiler's names for dtypes.
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
    "long int": "int64",
    "int": "int32",
    "signed char": "int8",
    "unsigned char": "uint8",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
    "bool": "bool",
}


class _Context(NamedTuple):
    """An operator, with where it was called and on which inputs. Times are summed by context."""

    operator: str
    place: Place = Place()
    called_by: str = ""
    shapes: str = ""
    dtypes: str = ""


class _CallTimes(NamedTuple):
    slot_s: dict[Slot, float]
    outside_s: float
    overloads: set[Slot]  # called by an operator of the same name, so not counted as a call

    @classmethod
    def of(cls, call: ProfiledCall) -> "_CallTimes":
        slot_s = {slot: operator.own_s for slot, operator in call.operators.items()}
        overloads = {
            slot
            for slot, operator in call.operators.items()
            if operator.parent and operator.parent.name == operator.name
        }
        return cls(slot_s, call.seconds - sum(slot_s.values()), overloads)


class ProfileRecorder:
    def __init__(self, case: int, watch: Stopwatch, on_gpu: bool, is_compiled: bool) -> None:
        self._case = case
        self._is_compiled = is_compiled
        self._watch = watch
        self._on_gpu = on_gpu
        self._module_calls: dict[str, int] = {}
        self._plain_s: list[float] = []
        self._wait_share = 0.0  # of the last turn
        self._turns: list[list[_CallTimes]] = []

    def take_turn(self) -> float:
        """Profile a few calls, after an unprofiled call that warms up the caches and threads.

        Return the share of their time that the calls spent waiting for a core.
        """
        if len(self._plain_s) < _PLAIN_LONG_CALLS or min(self._plain_s) < LONG_CALL_S:
            self._plain_s.append(sum(self._watch.call()[0]))
        spread_threads()
        calls_that_fit = int(_TURN_S / max(min(self._plain_s), 1e-9))
        count = max(1, min(_MAX_CALLS_IN_A_TURN, calls_that_fit))
        if count > 1:  # a short call is much slower just after the process wakes up
            self._plain_s += [sum(self._watch.call()[0]) for _ in range(count)]
        calls = profile_calls(self._watch, count, self._on_gpu, self._watching_for_other_work())
        self._turns.append([_CallTimes.of(call) for call in calls])
        return self._wait_share

    @contextlib.contextmanager
    def _watching_for_other_work(self) -> Iterator[None]:
        with contextlib.closing(open_wait_meter()) as meter:
            start = self._watch.clock()
            yield
            self._wait_share = meter.disturbed_share(self._watch.clock() - start)

    def finish(self, retaken: Sequence[int]) -> CallProfile:
        """Return the profile, in which each operator has the lower quartile of its self times.

        The turns in `retaken` are left out.
        """
        contexts, outside_shares = self._describe()
        seconds: dict[_Context, float] = defaultdict(float)
        counts: dict[_Context, float] = defaultdict(float)
        kept = [call for n, turn in enumerate(self._turns) if n not in retaken for call in turn]
        calls = len(kept)
        slot_s = defaultdict(list)
        for call in kept:
            for slot, own_s in call.slot_s.items():
                slot_s[slot].append(own_s)
        overloads = Counter(slot for call in kept for slot in call.overloads)
        for slot, times in slot_s.items():
            context = contexts.get(slot) or _Context(slot[0])
            # With varying inputs, only some calls may have a slot. It is weighted by their share.
            seconds[context] += max(0.0, lower_quartile(times)) * len(times) / calls
            counts[context] += (len(times) - overloads[slot]) / calls
        outside_s = max(0.0, lower_quartile([call.outside_s for call in kept]))
        for place, share in outside_shares.items():
            seconds[_Context(OUTSIDE_OPERATORS, place)] += share * outside_s
        return CallProfile(
            case=self._case,
            unprofiled_s=rounded(lower_quartile(self._plain_s)),
            parts=_as_parts(seconds, counts),
            module_calls=self._module_calls,
        )

    def _describe(self) -> tuple[dict[Slot, _Context], dict[Place, float]]:
        """Return each operator's context, and each place's share of the time outside operators."""
        tracer = PlaceTracer()
        count = 1 if min(self._plain_s) >= SLOW_CALL_S else 3
        # torch.compile would try to compile the tracer too.
        around = contextlib.nullcontext if self._is_compiled else tracer.tracing
        calls = profile_calls(self._watch, count, self._on_gpu, around_phase=around)
        places = list(tracer.places)
        self._module_calls = {name: n // count for name, n in tracer.module_calls.items()}
        outside_ns = [_time_outside_operators(call) for call in calls]
        # Noise only adds time, so each place gets its shortest time in any call.
        least = {places[n]: min(times.get(n, 0) for times in outside_ns) for n in outside_ns[0]}
        total = sum(least.values())
        if self._on_gpu or not total:  # a GPU's idle time can't be attributed to a line
            least = {Place(): 1}
            total = 1
        return _contexts(calls[-1], places), {place: ns / total for place, ns in least.items()}


def _contexts(call: ProfiledCall, places: list[Place]) -> dict[Slot, _Context]:
    contexts = {}
    forward_places: dict[int, Place] = {}
    times = [time for time, _ in call.marks]
    for slot, operator in call.operators.items():
        around = list(operator.ancestors())
        if backward := next((o for o in around if o.name == BACKWARD), None):
            # A backward node shares its sequence number with the forward operator that made it.
            place = forward_places.get(backward.event.sequence_nr(), Place())
        else:
            before = bisect.bisect(times, operator.start)
            place = places[call.marks[before - 1][1]] if before else Place()
            if operator.event.sequence_nr() >= 0:
                forward_places[operator.event.sequence_nr()] = place
        outermost = next((o.name for o in reversed(around) if o.name != BACKWARD), "")
        called_by = "" if outermost == operator.name else outermost
        contexts[slot] = _Context(operator.name, place, called_by, *_inputs(operator))
    return contexts


def _inputs(operator: Operator) -> tuple[str, str]:
    """Return the shapes and the dtypes of the operator's input tensors."""
    pairs = zip(operator.event.shapes(), operator.event.dtypes(), strict=False)
    tensors = [(shape, _DTYPES[dtype]) for shape, dtype in pairs if shape and dtype in _DTYPES]
    shapes = ", ".join("×".join(map(str, shape)) for shape, _ in tensors)
    return shapes, ", ".join(dict.fromkeys(dtype for _, dtype in tensors))


def _time_outside_operators(call: ProfiledCall) -> dict[int, int]:
    """Return the nanoseconds spent outside operators, by the number of the preceding mark."""
    outermost = [operator for operator in call.operators.values() if operator.parent is None]
    starts = [operator.start for operator in outermost]
    busy = [0, *itertools.accumulate(operator.end - operator.start for operator in outermost)]

    def outside_until(time: int) -> int:
        """Return `time` minus all the time that operators have taken before it."""
        begun = bisect.bisect(starts, time)
        still_to_run = max(0, outermost[begun - 1].end - time) if begun else 0
        return time - busy[begun] + still_to_run

    result: dict[int, int] = defaultdict(int)
    for (start, number), (end, _) in itertools.pairwise([*call.marks, (call.end, 0)]):
        result[number] += max(0, outside_until(end) - outside_until(start))
    return result


def _as_parts(seconds: dict[_Context, float], counts: dict[_Context, float]) -> list[ProfilePart]:
    smallest_s = _SMALLEST_PART * sum(seconds.values())
    parts: dict[_Context, ProfilePart] = {}
    for context, own_s in seconds.items():
        in_module = context.place._replace(line="", code="")
        kept = context if own_s >= smallest_s else _Context(context.operator, in_module)
        fields = kept._asdict() | kept.place._asdict()
        del fields["place"]
        part = parts.setdefault(kept, ProfilePart(**fields))
        part.own_s = round(part.own_s + own_s, 10)
        part.calls = round(part.calls + counts[context], 3)
    return list(parts.values())
