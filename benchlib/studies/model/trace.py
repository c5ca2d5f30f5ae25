"""Writes a trace of one call, with a range for each module."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, record_function

from benchlib.calls.stopwatch import Stopwatch
from benchlib.files import write_atomically
from benchlib.machine.devices import open_device
from benchlib.profiling.events import silence_profiler
from benchlib.replacing import replaced
from benchlib.results.records import ROOT_MODULE
from benchlib.spec.workload import Workload

TRACE_FILE = "trace.json"


def profiled(workload: Workload, model: nn.Module, device: str, folder: Path) -> Workload:
    """Return the same workload, extended so that its pilot writes a trace to `folder`.

    The pilot's time is not part of any estimate, so tracing does not affect the results.
    """

    def write_trace() -> dict[str, Any]:
        silence_profiler()
        if workload.reset:  # called here, so that it stays outside the trace
            workload.reset()
        watch = Stopwatch(dataclasses.replace(workload, reset=None), open_device(device))
        activities = [ProfilerActivity.CPU]
        if device.startswith("cuda"):
            activities.append(ProfilerActivity.CUDA)
        with _marking_modules(model), torch.profiler.profile(activities=activities) as profile:
            watch.call()
        file = folder / TRACE_FILE
        profile.export_chrome_trace(str(file))
        # Only the events are kept, because the other entries reveal the host name and the path.
        events = json.loads(file.read_bytes())["traceEvents"]
        write_atomically(file, json.dumps({"traceEvents": events}))
        return {}

    return dataclasses.replace(
        workload, details=write_trace, flops=None, bytes=None, operators=None
    )


@contextlib.contextmanager
def _marking_modules(model: nn.Module) -> Iterator[None]:
    """Wrap each module's `forward` in a named profiler range. Hooks would disable fused layers."""

    def in_range(name: str, forward: Any, /, *args: Any, **keywords: Any) -> Any:
        with record_function(name):
            return forward(*args, **keywords)

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                wrapper = partial(in_range, f"module: {name or ROOT_MODULE}", module.forward)
                stack.enter_context(replaced(module, "forward", wraps(module.forward)(wrapper)))
        yield
