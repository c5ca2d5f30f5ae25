"""Runs calls under torch's profiler, and computes each operator's self time."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C._profiler import RecordScope, _RecordFunctionFast
from torch.autograd import DeviceType

from benchlib.calls.stopwatch import Stopwatch
from benchlib.errors import Unsupported
from benchlib.machine.devices import wait_for_every_gpu

_PHASE = "benchlib phase"
_MARK = "benchlib mark "
BACKWARD = "autograd::engine::evaluate_function"

# Identifies an operator across calls: its name, and how often it ran earlier in the same call.
Slot = tuple[str, int]


@dataclass
class Operator:
    name: str
    start: int  # in nanoseconds
    end: int
    own_s: float  # without the operators that it calls; on a GPU, the time of its kernels
    parent: "Operator | None"
    event: Any = field(repr=False)

    def ancestors(self) -> Iterator["Operator"]:
        """Yield this operator and then the operators that enclose it, innermost first."""
        operator: Operator | None = self
        while operator:
            yield operator
            operator = operator.parent


@dataclass
class ProfiledCall:
    seconds: float
    operators: dict[Slot, Operator]  # in the order of their starts
    marks: list[tuple[int, int]]  # the time in nanoseconds and the number of each mark
    end: int


def silence_profiler() -> None:
    """Stop torch's profiler from logging every start and stop."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def mark(number: int) -> None:
    """Record a numbered mark on the profiler's clock."""
    with _RecordFunctionFast(f"{_MARK}{number}"):
        pass


def profile_calls(
    watch: Stopwatch,
    calls: int,
    on_gpu: bool,
    around_calls: contextlib.AbstractContextManager[Any] | None = None,
    around_phase: Callable[[], contextlib.AbstractContextManager[Any]] | None = None,
) -> list[ProfiledCall]:
    """Make calls under torch's profiler, and return the operators of each call.

    If `around_phase` is given, the calls serve to describe the operators and not to time them, so
    input shapes are recorded too.
    """

    @contextlib.contextmanager
    def phase(_: int) -> Iterator[None]:
        wait_for_every_gpu()
        with _RecordFunctionFast(_PHASE), (around_phase or contextlib.nullcontext)():
            yield
            wait_for_every_gpu()

    silence_profiler()
    # torch.profiler.profile wraps this class, but it would also import the compiler.
    with (
        torch.autograd.profiler.profile(
            use_kineto=True, use_device="cuda" if on_gpu else None, record_shapes=bool(around_phase)
        ) as profile,
        around_calls or contextlib.nullcontext(),
    ):
        for _ in range(calls):
            watch.make_calls(1, phase)
    return split_into_calls(profile.kineto_results.events(), calls, on_gpu)


def split_into_calls(events: list[Any], calls: int, on_gpu: bool) -> list[ProfiledCall]:
    """Group the profiler's raw events by call. torch's own parser is slower than most calls."""
    kernel_ns: dict[int, int] = defaultdict(int)
    spans = []
    for event in events:
        if _is_annotation(event) or _is_overhead(event):
            continue
        if event.device_type() != DeviceType.CPU:
            kernel_ns[event.linked_correlation_id()] += event.duration_ns()
        elif not event.linked_correlation_id():  # linked events are calls into CUDA
            start = event.start_ns()
            spans.append((start, start + event.duration_ns(), event.name(), event))
    if on_gpu and not kernel_ns:
        raise Unsupported(
            "torch's profiler saw no kernel. Either the call launches none, or CUPTI can't "
            "record kernels. That happens without permission, or while another profiler is "
            "running."
        )
    spans.sort(key=lambda span: (span[0], -span[1]))
    phases = [(start, end) for start, end, name, _ in spans if name == _PHASE]
    per_call = len(phases) // calls
    gpu_ns = kernel_ns if on_gpu else None
    return [
        _one_call(spans, phases[call * per_call : (call + 1) * per_call], gpu_ns)
        for call in range(calls)
    ]


def _is_overhead(event: Any) -> bool:
    """Return whether the event records CUPTI's own work.

    Such an event carries the id of the operator during which it happened.
    """
    if not hasattr(event, "activity_type"):  # older versions of torch
        return False
    return str(event.activity_type()).lower().endswith("overhead")


def _is_annotation(event: Any) -> bool:
    if hasattr(event, "is_user_annotation"):
        return event.is_user_annotation()
    return event.scope() == RecordScope.USER_SCOPE.value  # torch 2.4


def _one_call(
    spans: list[tuple[int, int, str, Any]],
    phases: list[tuple[int, int]],
    kernel_ns: dict[int, int] | None,
) -> ProfiledCall:
    call = ProfiledCall(sum(end - start for start, end in phases) / 1e9, {}, [], phases[-1][1])
    counts: Counter[str] = Counter()
    innermost: dict[int, Operator | None] = {}  # by thread; on CUDA, backward has its own
    for start, end, name, event in spans:
        if not any(first <= start <= last for first, last in phases):
            continue
        if name.startswith(_MARK):
            call.marks.append((start, int(name.removeprefix(_MARK))))
            continue
        own_ns = end - start if kernel_ns is None else kernel_ns.get(event.correlation_id(), 0)
        if name == _PHASE:
            # A kernel that no operator launched is linked to the phase.
            if kernel_ns is None or not own_ns:
                continue
            name = "(kernels from outside torch)"
            end = start
        thread = event.start_thread_id()
        parent = innermost.get(thread)
        while parent and parent.end <= start:
            parent = parent.parent
        if parent and kernel_ns is None:
            parent.own_s -= own_ns / 1e9
        name = BACKWARD if name.startswith(BACKWARD) else name
        operator = Operator(name, start, end, own_ns / 1e9, parent, event)
        call.operators[name, counts[name]] = innermost[thread] = operator
        counts[name] += 1
    return call
