"""The machine's limits. No one kernel reaches them everywhere, so each is the best of several."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from benchlib.spec.records import Ceilings
from benchlib.spec.workload import Workload
from benchlib.worker.devices import Device
from benchlib.worker.timing import Stopwatch

SMALLEST_BYTES, LARGEST_BYTES = 1 << 12, 1 << 29
_LINE_BYTES = 64
_BURST_S = 2e-4
_LONG_ENOUGH_S = 0.01

Kernel = Callable[[], Any]


def _best_time(kernel: Kernel, device: Device, seconds: float) -> float:
    """The quickest sample: a limit is what the machine does when nothing is in its way."""
    watch = Stopwatch(Workload(kernel), device)
    watch.sample(1)
    deadline = watch.clock() + seconds
    best = watch.sample(1)[0]
    while watch.clock() < deadline:
        best = min(best, watch.sample(max(1, int(_BURST_S / max(best, 1e-8))))[0])
    return max(best, 1e-9)


def _products(dtype: torch.dtype, place: str) -> Iterator[tuple[str, Callable[[int], Kernel]]]:
    """Makers of kernels that each do 2·n³ operations."""

    def square(n: int) -> torch.Tensor:
        return torch.randn(n, n, device=place).to(dtype)

    def matmul(n: int) -> Kernel:
        a, b, out = square(n), square(n), square(n)
        return lambda: torch.mm(a, b, out=out)

    def convolution(n: int) -> Kernel:
        # A 1×1 filter, which leaves Winograd's method nothing to save.
        image = square(n).view(1, n // 16, 16, n).permute(0, 3, 1, 2)
        weight = square(n).view(n, n, 1, 1)
        return lambda: torch.nn.functional.conv2d(image, weight)

    def numpy_matmul(n: int) -> Kernel:
        a, b, out = (square(n).numpy() for _ in range(3))
        return lambda: np.matmul(a, b, out=out)

    yield "torch.mm", matmul
    yield "1×1 convolution", convolution
    if place == "cpu" and dtype in (torch.float32, torch.float64):
        yield "numpy.matmul", numpy_matmul


def _compute_limits(dtypes: list[str], place: str, device: Device, found: Ceilings) -> None:
    entries = [(d, *entry) for d in dtypes for entry in _products(getattr(torch, d), place)]
    # NumPy goes last, because its idle threads spin and would slow whatever came next.
    for dtype, name, make in sorted(entries, key=lambda entry: entry[1].startswith("numpy")):
        with contextlib.suppress(RuntimeError, TypeError):  # no such kernel for this dtype
            for n in (256, 512, 1024, 2048, 4096, 8192):
                seconds = _best_time(make(n), device, 0.04)
                if (rate := 2 * n**3 / seconds) > found.flops_per_s.get(dtype, 0):
                    found.flops_per_s[dtype], found.kernels[dtype] = rate, name
                if seconds > _LONG_ENOUGH_S:
                    break


def _movers(data: torch.Tensor) -> Iterator[Kernel]:
    """Kernels that each read or write every cache line of `data` once."""
    source, target = data.chunk(2)
    yield data.sum
    yield lambda: torch.dot(source, target)
    yield lambda: data.fill_(1)
    yield lambda: target.copy_(source)
    yield lambda: torch.abs(source, out=target)
    if data.is_cpu:
        # One value a line moves as many lines with less work.
        spaced = data.view(-1, _LINE_BYTES // data.element_size())[:, 0]
        yield spaced.sum
        yield lambda: spaced.fill_(1)
        halves = source.numpy(), target.numpy()
        yield lambda: np.copyto(*halves)
        yield data.numpy().max


def measure_ceilings(place: str, device: Device, dtypes: list[str], most_bytes: float) -> Ceilings:
    """Bandwidth is measured at each power of two up to `most_bytes`."""
    one = torch.ones(1, device=place)
    call_s = _best_time(one.neg, device, 0.02)
    found = Ceilings(threads=torch.get_num_threads(), call_s=call_s)
    largest = int(min(max(most_bytes, SMALLEST_BYTES), LARGEST_BYTES))
    # NumPy asks for huge pages, which raise the limit.
    block = torch.from_numpy(np.ones(largest // 4, np.float32)).to(place)
    size = SMALLEST_BYTES
    while size <= largest:
        seconds = min(_best_time(kernel, device, 0.004) for kernel in _movers(block[: size // 4]))
        found.bytes_per_s.append((size, size / seconds))
        size *= 2
    _compute_limits(dtypes, place, device, found)
    return found
