"""Changes that may make a model faster. What is measured is the very code that is printed."""

import platform
from collections.abc import Sequence
from typing import Any

from torch import nn

from benchlib.backends import has_bfloat16, require_bfloat16_autocast
from benchlib.errors import Unsupported
from benchlib.timing.worker.compiling import require_compiler

CHANGES = ("threads", "allocator", "channels_last", "bfloat16", "compile")  # in the order applied
UNCHANGED = "unchanged"
SEPARATOR = " + "  # between the changes of a combination

_LINES = {
    "allocator": (
        "libc = ctypes.CDLL(None)  # keep freed memory, so that calls stop faulting it in again\n"
        "libc.mallopt(-4, 0)  # M_MMAP_MAX\n"
        "libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD"
    ),
    "channels_last": "model = model.to(memory_format=torch.channels_last)",
    "bfloat16": 'model.forward = torch.autocast("{device}", torch.bfloat16)(model.forward)',
    "compile": "model = torch.compile(model{options})",
    "threads": "torch.set_num_threads({count})",
}


def candidates(wanted: Sequence[str], threads: int, device: str) -> list[str]:
    """The single changes that can apply: "threads" becomes "threads=4" and "threads=1"."""
    names = []
    for change in wanted:
        if change in ("threads", "allocator") and device != "cpu":
            continue
        if change == "threads":
            names += [f"threads={n}" for n in dict.fromkeys((threads // 2, 1)) if 0 < n < threads]
        else:
            names.append(change)
    return names


def _parts(changes: str) -> dict[str, str]:
    """Each change with its argument, in the order in which they are applied."""
    named = (part.partition("=") for part in changes.split(SEPARATOR) if part != UNCHANGED)
    return {name: count for name, _, count in sorted(named, key=lambda p: CHANGES.index(p[0]))}


def recipe(changes: str, mode: str, device: str) -> str:
    """The lines that apply changes such as "channels_last + threads=1" to `model`."""
    # Dropout must draw what the eager model draws, or the outputs could not be compared.
    options = ', options={"fallback_random": True}' if mode == "training" else ""
    parts, kind = _parts(changes), device.partition(":")[0]
    lines = [
        _LINES[name].format(count=n, device=kind, options=options) for name, n in parts.items()
    ]
    imports = ["import ctypes", "import torch"] if "allocator" in parts else ["import torch"]
    return "\n".join([*imports, "", *lines])


def changed(model: nn.Module, changes: str, mode: str, device: str) -> nn.Module:
    """The model after its recipe, which may change the whole process."""
    parts = _parts(changes)
    if "allocator" in parts and platform.libc_ver()[0] != "glibc":
        raise Unsupported("These allocator settings are glibc's.")
    if "channels_last" in parts and not any(p.dim() == 4 for p in model.parameters()):
        raise Unsupported("The model has no 2-D convolution.")
    if "bfloat16" in parts and device == "cpu" and not has_bfloat16():
        raise Unsupported("This CPU has no bfloat16 kernels.")
    if "bfloat16" in parts and device != "cpu":
        require_bfloat16_autocast(device)
    if "compile" in parts:
        require_compiler()
    names: dict[str, Any] = {"model": model}
    exec(recipe(changes, mode, device), names)
    return names["model"]
