"""Where a call's time goes, by module and by operator, from torch.profiler."""

import contextlib
import dataclasses
import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function

from benchlib.spec.workload import Workload
from benchlib.store import write_whole
from benchlib.worker.devices import open_device
from benchlib.worker.timing import Stopwatch

BREAKDOWN, TRACE = "breakdown.json", "trace.json"
ROOT, OUTSIDE = "(the model's own code)", "(loss, update and the rest)"
_MODULE, _CALL, _BACKWARD = "module: ", "call", "autograd::engine::evaluate_function"
_SECONDS, _FEWEST, _MOST = 1.5, 3, 15


def profiled(workload: Workload, model: nn.Module, device: str, folder: Path) -> Workload:
    """The same workload. Its pilot, which enters no estimate, writes a profile to `folder`."""

    def write() -> dict[str, Any]:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
        # Its reset runs outside the profile.
        watch = Stopwatch(dataclasses.replace(workload, reset=None), open_device(device))
        reset, on_gpu = workload.reset or int, device.startswith("cuda")
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
        plain, passes, deadline = (
            list[float](),
            list[tuple[float, Any]](),
            time.monotonic() + _SECONDS,
        )
        # In turns, and the quickest of each, so that both met the machine at its best.
        while len(plain) < _FEWEST or (len(plain) < _MOST and time.monotonic() < deadline):
            reset()
            plain.append(sum(watch.call()[0]))
            reset()
            with _marked(model), profile(activities=activities) as found, record_function(_CALL):
                seconds = sum(watch.call()[0])
            passes = [min([*passes, (seconds, found)], key=lambda entry: entry[0])]
        best = passes[0][1]
        best.export_chrome_trace(str(folder / TRACE))
        content = breakdown(best.events(), model, on_gpu) | {"unprofiled_s": min(plain)}
        write_whole(folder / BREAKDOWN, json.dumps(content, indent=1))
        return {}

    return dataclasses.replace(workload, details=write, flops=None, bytes=None, operators=None)


@contextlib.contextmanager
def _marked(model: nn.Module) -> Iterator[None]:
    """Puts each module's call in a range that bears its name. Hooks would undo fused layers."""

    def labelled(label: str, forward: Any, /, *args: Any, **keywords: Any) -> Any:
        with record_function(label):
            return forward(*args, **keywords)

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                wrapper = partial(labelled, _MODULE + (name or ROOT), module.forward)
                stack.enter_context(
                    mock.patch.object(module, "forward", wraps(module.forward)(wrapper))
                )
        yield


def _enclosing(event: Any, *prefixes: str) -> Any:
    parent = event.cpu_parent
    while parent is not None and not parent.name.startswith(prefixes):
        parent = parent.cpu_parent
    return parent


def breakdown(events: Any, model: nn.Module, on_gpu: bool) -> dict[str, Any]:
    """A module's time is its own, less its children's, with the backward of its operators."""
    events = [e for e in events if e.device_type == torch.autograd.DeviceType.CPU]
    clock = "device" if on_gpu else "cpu"
    # A backward function bears the number of the last forward operator that had it.
    makers = {
        event.sequence_nr: owner.name.removeprefix(_MODULE) if owner else OUTSIDE
        for event in sorted(events, key=lambda event: event.time_range.start)
        if event.sequence_nr >= 0 and not event.name.startswith(_BACKWARD)
        if not _enclosing(event, _BACKWARD)
        for owner in [_enclosing(event, _MODULE)]
    }

    def owner_of(event: Any) -> str:
        if event is None or event.name == _CALL:
            return OUTSIDE
        if event.name.startswith(_BACKWARD):
            return str(makers.get(event.sequence_nr, OUTSIDE))
        return str(event.name.removeprefix(_MODULE))

    modules: dict[str, float] = defaultdict(float)
    operators: dict[str, float] = defaultdict(float)
    for event in events:
        if event.name == _CALL or event.name.startswith((_MODULE, _BACKWARD)):
            seconds = getattr(event, f"{clock}_time_total") / 1e6
            modules[owner_of(event)] += seconds
            if event.name != _CALL:
                modules[owner_of(_enclosing(event, _MODULE, _BACKWARD))] -= seconds
        elif "::" in event.name:
            operators[event.name] += getattr(event, f"self_{clock}_time_total") / 1e6
    calls = Counter(event.name.removeprefix(_MODULE) for event in events)
    kinds = {name or ROOT: type(module).__name__ for name, module in model.named_modules()}
    return {
        "modules": [
            {"module": name, "type": kinds.get(name, ""), "calls": calls[name], "own_s": seconds}
            for name, seconds in sorted(modules.items(), key=lambda item: -item[1])
        ],
        "operators": [
            {"operator": name, "calls": calls[name], "own_s": seconds}
            for name, seconds in sorted(operators.items(), key=lambda item: -item[1])
        ],
    }
