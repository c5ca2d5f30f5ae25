"""Each pass's time under `backward=True`, over its time in a plain loop, and the wait for it.

Both get the same input. A loop runs before and after each comparison, and the ratios are medians
over the trials. Usage: python benchmarks/backward.py [TRIALS]
"""

import sys
import time
from statistics import fmean, median
from typing import Any

import torch
from backward_pairs import attention, rms_norm, rms_norm_backward, with_backward
from pairs import Function
from torch.nn import functional as F

import benchlib

LOOP_S = 0.4
PASSES = ("forward", "backward")


def plain_loop(function: Function, inputs: tuple[Any, ...]) -> tuple[float, float]:
    inputs = tuple(tensor.clone().requires_grad_() for tensor in inputs)
    upstream, times = torch.randn_like(function(*inputs)), []
    deadline = time.perf_counter() + LOOP_S
    while time.perf_counter() < deadline or len(times) < 8:
        for tensor in inputs:
            tensor.grad = None
        start = time.perf_counter()
        output = function(*inputs)
        middle = time.perf_counter()
        output.backward(upstream)
        times.append((middle - start, time.perf_counter() - middle))
        del output
    forward_s, backward_s = map(fmean, zip(*times[len(times) // 4 :], strict=True))
    return forward_s, backward_s


def trial(functions: tuple[Function, Function], shapes: list[tuple[int, ...]]) -> list[float]:
    """The four ratios, the baseline's time, and the wait."""

    inputs = tuple(map(torch.randn, shapes))
    before = [plain_loop(function, inputs) for function in functions]
    start = time.perf_counter()
    run = benchlib.compare(*functions, [inputs], backward=True, progress=False).run
    wait_s = time.perf_counter() - start
    after = [plain_loop(function, inputs) for function in functions]
    ratios = [
        result.phases[name].s / fmean([before[side][phase], after[side][phase]])
        for side, result in enumerate(run.results)
        for phase, name in enumerate(PASSES)
    ]
    return [*ratios, run.results[0].mean_s, wait_s]


if __name__ == "__main__":
    torch.empty(30 << 18)  # benchlib times with the allocator of a program that has run a while
    norms = rms_norm, with_backward(rms_norm, rms_norm_backward)
    attentions = attention, F.scaled_dot_product_attention
    cases = {
        "RMSNorm, 8 × 64": (norms, [(8, 64), (64,)]),
        "RMSNorm, 256 × 1,024": (norms, [(256, 1024), (1024,)]),
        "RMSNorm, 2,304 × 4,096": (norms, [(2304, 4096), (4096,)]),
        "attention, 16 tokens": (attentions, [(1, 2, 16, 32)] * 3),
        "attention, 512 tokens": (attentions, [(1, 4, 512, 64)] * 3),
    }
    print("baseline's forward and backward, candidate's forward and backward")
    for name, case in cases.items():
        trials = [trial(*case) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3)]
        *ratios, call_s, wait_s = map(median, zip(*trials, strict=True))
        shown = " ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{name}: {shown}; a call {1e3 * call_s:.3g} ms, the wait {wait_s:.1f} s", flush=True)
