"""Measures the machine's best FLOP rate, bandwidth and call overhead.

No single kernel reaches the limit on every machine, so each ceiling is the best of several.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from benchlib.calls.stopwatch import Stopwatch
from benchlib.machine.devices import Device, open_device
from benchlib.results.records import Ceilings
from benchlib.spec.workload import Workload

CACHE_LINE_BYTES = 64
# Below this size, the time is all call overhead.
_SMALLEST_BYTES = 4 << 10
# This size is far beyond a CPU's caches, so larger ones would give the same rate.
_LARGEST_BYTES = 512 << 20
# Samples this short often run without any interruption.
_SAMPLE_S = 2e-4
# Waiting for a GPU takes some 10 µs, which must be a small part of a sample.
_GPU_SAMPLE_S = 2e-3
# A GPU's bandwidth is measured on this many times the size of its cache.
_GPU_CACHES = 8
# Each kernel is timed for this long. There are dozens of them for bandwidth, and a few for FLOPs.
_BANDWIDTH_TIMING_S = 0.002
_FLOPS_TIMING_S = 0.04
_OVERHEAD_TIMING_S = 0.02
# A product that takes this long has reached its peak rate, so larger ones are not tried.
_LARGE_PRODUCT_S = 0.01

Kernel = Callable[[], Any]


def _best_time(kernel: Kernel, device: Device, seconds: float) -> float:
    """Return the fastest sample's time, because a ceiling describes the undisturbed machine."""
    watch = Stopwatch(Workload(kernel), device)
    sample_s = _SAMPLE_S if device.cache_bytes() is None else _GPU_SAMPLE_S
    watch.sample(1)
    deadline = watch.clock() + seconds
    best = watch.sample(1)[0]
    while watch.clock() < deadline:
        best = min(best, watch.sample(max(1, int(sample_s / max(best, 1e-8))))[0])
    return max(best, 1e-9)


def _products(
    dtype: torch.dtype, device_name: str
) -> Iterator[tuple[str, Callable[[int], Kernel]]]:
    """Yield pairs of a name and a function that, given n, builds a kernel of 2·n³ FLOPs."""

    def square(n: int) -> torch.Tensor:
        return torch.randn(n, n, device=device_name).to(dtype)

    def matmul(n: int) -> Kernel:
        a, b, out = square(n), square(n), square(n)
        return lambda: torch.mm(a, b, out=out)

    def convolution(n: int) -> Kernel:
        # With a 1×1 filter, Winograd's method can't save any operations.
        image = square(n).view(1, n // 16, 16, n).permute(0, 3, 1, 2)
        weight = square(n).view(n, n, 1, 1)
        return lambda: torch.nn.functional.conv2d(image, weight)

    def numpy_matmul(n: int) -> Kernel:
        a, b, out = (square(n).numpy() for _ in range(3))
        return lambda: np.matmul(a, b, out=out)

    yield "torch.mm", matmul
    yield "1×1 convolution", convolution
    if device_name == "cpu" and dtype in (torch.float32, torch.float64):
        yield "numpy.matmul", numpy_matmul


def _add_flop_rates(
    dtypes: list[str], device_name: str, device: Device, ceilings: Ceilings
) -> None:
    types = {name: getattr(torch, name) for name in dtypes}
    if "float32" in types and device.has_tf32():
        types["tf32"] = torch.float32
    entries = [
        (dtype, name, make)
        for dtype in types
        for name, make in _products(types[dtype], device_name)
    ]
    # NumPy goes last, because its idle threads spin and would slow whatever came next.
    for dtype, name, make in sorted(entries, key=lambda entry: entry[1].startswith("numpy")):
        if device.has_tf32():  # the side restores these flags when its command ends
            torch.backends.cudnn.allow_tf32 = dtype == "tf32"
            torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
        with contextlib.suppress(RuntimeError, TypeError):  # no such kernel for this dtype
            for n in (256, 512, 1024, 2048, 4096, 8192):
                seconds = _best_time(make(n), device, _FLOPS_TIMING_S)
                rate = 2 * n**3 / seconds
                if rate > ceilings.flops_per_s.get(dtype, 0):
                    ceilings.flops_per_s[dtype] = rate
                    ceilings.kernels[dtype] = name
                if seconds > _LARGE_PRODUCT_S:
                    break


def _memory_kernels(data: torch.Tensor) -> Iterator[Kernel]:
    """Yield kernels that each read or write every cache line of `data` once."""
    source, target = data.chunk(2)
    yield data.sum
    yield lambda: torch.dot(source, target)
    yield lambda: data.fill_(1)
    yield lambda: target.copy_(source)
    yield lambda: torch.abs(source, out=target)
    if data.is_cpu:
        # Touching one value in each cache line moves as many lines with less arithmetic.
        spaced = data.view(-1, CACHE_LINE_BYTES // data.element_size())[:, 0]
        yield spaced.sum
        yield lambda: spaced.fill_(1)
        halves = source.numpy(), target.numpy()
        yield lambda: np.copyto(*halves)
        yield data.numpy().max


def measure_ceilings(device_name: str, dtypes: list[str], max_bytes: float) -> Ceilings:
    """Measure the call overhead, the bandwidth, and the peak FLOP rate for each dtype.

    On the CPU, bandwidth is measured at each power of two up to `max_bytes`. On a GPU, it is
    measured at one size far beyond the cache. At sizes that fit in a GPU's cache, the time is
    mostly launch overhead, which sets no limit for other kernels.
    """
    device = open_device(device_name)
    one = torch.ones(1, device=device_name)
    call_s = _best_time(one.neg, device, _OVERHEAD_TIMING_S)
    cache = device.cache_bytes()
    ceilings = Ceilings(threads=torch.get_num_threads(), call_s=call_s, gpu_cache_bytes=cache)
    if cache is None:
        size = _SMALLEST_BYTES
        largest = int(min(max(max_bytes, _SMALLEST_BYTES), _LARGEST_BYTES))
        # NumPy asks for huge pages, which raise the bandwidth.
        block = torch.from_numpy(np.ones(largest // 4, np.float32))
    else:
        size = largest = _GPU_CACHES * cache
        block = torch.ones(largest // 4, dtype=torch.float32, device=device_name)
    while size <= largest:
        kernels = _memory_kernels(block[: size // 4])
        seconds = min(_best_time(kernel, device, _BANDWIDTH_TIMING_S) for kernel in kernels)
        ceilings.bytes_per_s.append((size, size / seconds))
        size *= 2
    _add_flop_rates(dtypes, device_name, device, ceilings)
    return ceilings
