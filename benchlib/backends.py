"""Selects torch's backend for convolutions, and reports which kernels really ran."""

import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchlib.errors import Unsupported
from benchlib.machine.compiling import compile_or_refuse
from benchlib.profiling.events import silence_profiler
from benchlib.spec.workload import Workload

__all__ = ["ALL", "DEFAULTS", "apply", "available", "kernels", "reporting_kernels"]

_SHARED = ("channels_last", "bfloat16", "compile")
_CPU = ("im2col", "onednn", *_SHARED)
_GPU = ("cudnn_off", "cudnn", "cudnn_autotuned", "tf32", *_SHARED)
_BY_DEVICE = {"cpu": _CPU, "cuda": _GPU, "mps": ("plain", *_SHARED)}
ALL = tuple(dict.fromkeys(name for names in _BY_DEVICE.values() for name in names))
DEFAULTS = ("onednn", "cudnn", "plain")  # torch's own choice on each device

# These operators only choose a kernel, and compute nothing themselves.
_DISPATCHER = re.compile(r"(thnn_)?conv(_transpose)?[123]d|_?convolution(_mode)?")


def available(device: str) -> tuple[str, ...]:
    return _BY_DEVICE[device.partition(":")[0]]


def apply(
    backend: str, model: nn.Module, batch: torch.Tensor, emulate: bool = False
) -> tuple[nn.Module, torch.Tensor]:
    """Switch this process to a backend, and return the model and the input to use with it.

    Each backend differs in one setting from plain float32 on oneDNN or cuDNN. `emulate` allows
    bfloat16 on a CPU that has no instructions for it.
    """
    if backend not in available(batch.device.type):
        raise Unsupported(f"The backend {backend} does not exist on {batch.device.type}.")
    torch.backends.cudnn.enabled = backend != "cudnn_off"
    torch.backends.cudnn.benchmark = backend == "cudnn_autotuned"
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = backend == "tf32"
    # With only oneDNN off, batches of 16 and more would run on NNPACK.
    torch.backends.mkldnn.set_flags(backend != "im2col")
    torch.backends.nnpack.set_flags(backend != "im2col")
    if backend == "onednn" and not torch.backends.mkldnn.is_available():
        raise Unsupported("This torch was built without oneDNN.")
    if backend == "channels_last":
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        batch = batch.contiguous(memory_format=torch.channels_last)
    if backend == "bfloat16":
        if batch.is_cpu and not (emulate or has_bfloat16()):
            raise Unsupported("This CPU has no bfloat16 kernels, and emulation is very slow.")
        if not batch.is_cpu:
            require_bfloat16_autocast(batch.device)
        model = _Autocast(model, batch.device.type)
    if backend == "compile":
        # Dropout must draw what the eager model draws, or the outputs could not be compared.
        model = compile_or_refuse(model, options={"fallback_random": True})
    return model, batch


def has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def require_bfloat16_autocast(device: torch.device | str) -> None:
    """Raise Unsupported unless autocast to bfloat16 works on the device.

    This runs a small product, because autocast may only warn and stay in float32.
    """
    kind = torch.device(device).type
    one = torch.ones(1, 1, dtype=torch.float32, device=device)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.autocast(kind, torch.bfloat16):
                works = torch.mm(one, one).dtype == torch.bfloat16
    except (RuntimeError, TypeError):
        works = False
    if not works:
        raise Unsupported(f"Autocast to bfloat16 does not work on this {kind} device.")


class _Autocast(nn.Module):
    def __init__(self, model: nn.Module, device: str) -> None:
        super().__init__()
        self.model = model
        self.device = device

    def forward(self, batch: torch.Tensor) -> Any:
        with torch.autocast(self.device, torch.bfloat16):
            return self.model(batch)


def kernels(call: Callable[[], Any]) -> str:
    """List the convolution operators that run in one call, with the most frequent first."""
    silence_profiler()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()

    def is_kernel(event: Any) -> bool:
        space, _, name = event.name.partition("::")
        is_convolution = "conv" in name.replace("convert", "") and not _DISPATCHER.fullmatch(name)
        return space in ("aten", "mkldnn") and is_convolution

    def is_inside_kernel(event: Any) -> bool:
        parent = event.cpu_parent
        return parent is not None and (is_kernel(parent) or is_inside_kernel(parent))

    names = sorted(e.name for e in profile.events() if is_kernel(e) and not is_inside_kernel(e))
    return ", ".join(
        f"{name.removeprefix('aten::').lstrip('_')} ×{count}"
        for name, count in Counter(names).most_common()
    )


def reporting_kernels(workload: Workload) -> Workload:
    """Return a copy of the workload that reports its first phase's kernels in a column."""
    first = workload.steps[0]
    return dataclasses.replace(workload, details=lambda: {"kernels": kernels(first)})
