"""Runs in a worker: finds where a call's time goes, by module and by operator."""

import contextlib
import dataclasses
import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypedDict
from unittest import mock

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function

from benchlib.backends import silence_profiler
from benchlib.files import write_atomically
from benchlib.timing.spec.workload import Workload
from benchlib.timing.worker.devices import open_device
from benchlib.timing.worker.stopwatch import Stopwatch

BREAKDOWN_FILE = "breakdown.json"
TRACE_FILE = "trace.json"
ROOT = "(the model's own code)"
OUTSIDE = "(loss, update and the rest)"
IDLE = "(launching, and an idle GPU)"

# The names of ranges in the profile.
_CALL = "call"
_MODULE = "module: "
_BACKWARD = "autograd::engine::evaluate_function"

# The quickest of a few calls is seldom a disturbed one, so even a slow model gets this many.
_MIN_CALLS = 3
# More calls would rarely find a quicker one.
_MAX_CALLS = 15
# Profiling should add little to the notebook, so it stops after this long if it has enough calls.
_BUDGET_S = 1.5


class ModuleTime(TypedDict):
    module: str
    type: str
    calls: int
    own_s: float


class OperatorTime(TypedDict):
    operator: str
    calls: int
    own_s: float


class Breakdown(TypedDict):
    """The content of the breakdown's file. Both lists begin with the most expensive entry."""

    modules: list[ModuleTime]
    operators: list[OperatorTime]
    unprofiled_s: float


def profiled(workload: Workload, model: nn.Module, device: str, folder: Path) -> Workload:
    """The same workload, whose pilot writes a profile to `folder`. Pilots enter no estimate."""

    def write_profile() -> dict[str, Any]:
        best, unprofiled_s = _quickest_profile(workload, model, device)
        best.export_chrome_trace(str(folder / TRACE_FILE))
        modules, operators = attribute_times(best.events(), model, device.startswith("cuda"))
        if device.startswith("cuda"):
            modules = with_idle_time(modules, unprofiled_s)
        content = Breakdown(modules=modules, operators=operators, unprofiled_s=unprofiled_s)
        write_atomically(folder / BREAKDOWN_FILE, json.dumps(content, indent=1))
        return {}

    return dataclasses.replace(
        workload, details=write_profile, flops=None, bytes=None, operators=None
    )


def _quickest_profile(workload: Workload, model: nn.Module, device: str) -> tuple[Any, float]:
    """Plain and profiled calls take turns. Returns the quickest profile and plain time."""
    silence_profiler()
    # The reset is called by hand, so that it stays outside the profile.
    watch = Stopwatch(dataclasses.replace(workload, reset=None), open_device(device))
    reset = workload.reset or (lambda: None)
    activities = [ProfilerActivity.CPU]
    if device.startswith("cuda"):
        activities.append(ProfilerActivity.CUDA)
    best, best_s, plain_s = None, math.inf, math.inf
    deadline = time.monotonic() + _BUDGET_S
    for calls in range(1, _MAX_CALLS + 1):
        reset()
        plain_s = min(plain_s, sum(watch.call()[0]))
        reset()
        with marking_modules(model), profile(activities=activities) as new, record_function(_CALL):
            seconds = sum(watch.call()[0])
        if seconds < best_s:
            best, best_s = new, seconds
        if calls >= _MIN_CALLS and time.monotonic() >= deadline:
            break
    return best, plain_s


@contextlib.contextmanager
def marking_modules(model: nn.Module) -> Iterator[None]:
    """Puts each module's call in a range with its name. Hooks would turn off fused layers."""

    def in_range(name: str, forward: Any, /, *args: Any, **keywords: Any) -> Any:
        with record_function(name):
            return forward(*args, **keywords)

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                wrapper = partial(in_range, _MODULE + (name or ROOT), module.forward)
                stack.enter_context(
                    mock.patch.object(module, "forward", wraps(module.forward)(wrapper))
                )
        yield


def _enclosing(event: Any, *prefixes: str) -> Any:
    """The nearest range around an event whose name has one of those prefixes, or None."""
    parent = event.cpu_parent
    while parent is not None and not parent.name.startswith(prefixes):
        parent = parent.cpu_parent
    return parent


def _modules_by_sequence_number(events: list[Any]) -> dict[int, str]:
    """A backward function has the sequence number of the last forward operator that had it."""
    modules = {}
    for event in sorted(events, key=lambda event: event.time_range.start):
        is_backward = event.name.startswith(_BACKWARD) or _enclosing(event, _BACKWARD)
        if event.sequence_nr >= 0 and not is_backward:
            module = _enclosing(event, _MODULE)
            modules[event.sequence_nr] = module.name.removeprefix(_MODULE) if module else OUTSIDE
    return modules


def _own_s(event: Any, on_gpu: bool) -> float:
    """On a GPU: the time of the kernels that this very event has launched."""
    if not on_gpu:
        return float(event.self_cpu_time_total) / 1e6
    # The GPU's timeline may repeat a range under its own name, which is no kernel.
    return sum(kernel.duration for kernel in event.kernels if kernel.name != event.name) / 1e6


def with_idle_time(modules: list[ModuleTime], call_s: float) -> list[ModuleTime]:
    """Adds the part of a call in which the GPU runs no kernel."""
    idle_s = max(0.0, call_s - sum(row["own_s"] for row in modules))
    rows = [*modules, ModuleTime(module=IDLE, type="", calls=0, own_s=idle_s)]
    return sorted(rows, key=lambda row: -row["own_s"])


def attribute_times(
    events: Any, model: nn.Module, on_gpu: bool
) -> tuple[list[ModuleTime], list[OperatorTime]]:
    """A module's time leaves out its children's, and includes the backward of its operators.

    Each event's own time goes to the nearest range around it. On CUDA the backward pass has its own
    thread and lies in no other range, so sums over the tree of ranges would lose it.
    """
    events = [e for e in events if e.device_type == torch.autograd.DeviceType.CPU]
    forward_modules = _modules_by_sequence_number(events)

    def module_of(event: Any) -> str | None:
        ranges = (_MODULE, _BACKWARD)
        owner = event if event.name.startswith(ranges) else _enclosing(event, *ranges)
        if owner is None:
            is_in_call = on_gpu or event.name == _CALL or _enclosing(event, _CALL)
            return OUTSIDE if is_in_call else None
        if owner.name.startswith(_BACKWARD):
            return forward_modules.get(owner.sequence_nr, OUTSIDE)
        return str(owner.name.removeprefix(_MODULE))

    module_s: dict[str, float] = defaultdict(float)
    operator_s: dict[str, float] = defaultdict(float)
    for event in events:
        if (module := module_of(event)) is None:
            continue
        module_s[module] += (seconds := _own_s(event, on_gpu))
        is_operator = "::" in event.name and not event.name.startswith((_MODULE, _BACKWARD))
        if is_operator and (seconds or not on_gpu):
            operator_s[event.name] += seconds

    calls = Counter(event.name.removeprefix(_MODULE) for event in events)
    types = {name or ROOT: type(module).__name__ for name, module in model.named_modules()}
    modules = [
        ModuleTime(module=name, type=types.get(name, ""), calls=calls[name], own_s=seconds)
        for name, seconds in sorted(module_s.items(), key=lambda item: -item[1])
    ]
    operators = [
        OperatorTime(operator=name, calls=calls[name], own_s=seconds)
        for name, seconds in sorted(operator_s.items(), key=lambda item: -item[1])
    ]
    return modules, operators
