"""Process-wide state that changes a timing: threads, seeds and torch's global switches."""

import contextlib
import functools
import os
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import threadpoolctl
import torch

from benchlib.timing.machine.switches import apply_flags, read_flags, recorded_flags

THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS"),
)

# torch and the compiler's private cache set these variables, which change no other variant's speed.
_OWN_VARIABLES = ("TORCHINDUCTOR_", "_TORCHINDUCTOR_", "TRITON_", "TMPDIR", "CUDA_MODULE_LOADING")


def thread_pools() -> Any:
    """Finds the thread pools of the loaded libraries.

    Finding the libraries takes 10 ms, so it is done again only after an import.
    """
    return _thread_pools(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _thread_pools(module_count: int) -> Any:
    return threadpoolctl.ThreadpoolController()


def effective_flags() -> dict[str, Any]:
    """All that a set-up may have changed for the whole process."""
    denormal = 5e-324
    threads = {
        torch.get_num_threads(),
        *(p["num_threads"] for p in thread_pools().info()),
    }
    if getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False):
        threads.add(sys.modules["numba"].get_num_threads())
    variables = sorted(
        item for item in os.environ.items() if not item[0].startswith(_OWN_VARIABLES)
    )
    return recorded_flags() | {
        "threads": sorted(threads),
        "flush_denormal": denormal * 1.0 == 0,
        # Sixteen bits tell two sets of variables apart, and are too few to reveal a secret.
        "environment variables": zlib.crc32(repr(variables).encode()) & 0xFFFF,
    }


def set_threads(count: int) -> None:
    # The variables reach libraries that load later; the calls reach those already loaded.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(count)))
    thread_pools().limit(limits=count)
    torch.set_num_threads(count)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch.cuda.is_initialized() or torch.xpu.is_initialized() or torch.backends.mps.is_built():
        torch.manual_seed(seed)
    else:  # that call takes a millisecond to queue the seed for devices that are not in use
        torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def restored_afterwards(threads: int) -> Iterator[None]:
    """Sets the caller's threads for a workload, then restores its threads, switches and seeds."""
    flags, own_threads = read_flags(), torch.get_num_threads()
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        with threadpoolctl.threadpool_limits(threads):
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(own_threads)
        apply_flags(flags)
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        torch.set_rng_state(generators[2])
