"""Process-wide state that changes a timing: threads, seeds and torch's global switches."""

import functools
import os
import random
import sys
import zlib
from typing import Any

import numpy as np
import threadpoolctl
import torch

from benchlib.timing.machine.switches import apply_flags, read_flags, recorded_flags

_WORKER_VARIABLE = "BENCHLIB_WORKER"  # a worker's process id
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS"),
)

# torch and the compiler's private cache set these variables, which change no other variant's speed.
_OWN_VARIABLES = (
    "TORCHINDUCTOR_",
    "_TORCHINDUCTOR_",
    "TRITON_",
    "TMPDIR",
    "CUDA_MODULE_LOADING",
    _WORKER_VARIABLE,
)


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
    if _numba_has_threads():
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


def mark_as_worker() -> None:
    os.environ[_WORKER_VARIABLE] = str(os.getpid())


def is_worker() -> bool:
    """Whether benchlib has made this process. Unlike other forks, it can start OpenMP's threads."""
    return os.environ.get(_WORKER_VARIABLE) == str(os.getpid())


def _numba_has_threads() -> bool:
    return getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False)


def thread_variables(count: int) -> dict[str, str]:
    variables = dict.fromkeys(_THREAD_VARIABLES, str(count))
    if "numba" in sys.modules:  # it raises if its variable changes later
        del variables["NUMBA_NUM_THREADS"]
    return variables


def set_numba_threads(count: int) -> int | None:
    """Returns the count before, if it was another. That starts its threads, so no template may."""
    if (numba := sys.modules.get("numba")) is None:
        return None
    most, torch_threads = numba.config.NUMBA_NUM_THREADS, torch.get_num_threads()
    if (before := numba.get_num_threads() if _numba_has_threads() else most) == min(count, most):
        return None
    numba.set_num_threads(min(count, most))
    torch.set_num_threads(torch_threads)  # the two may share OpenMP, whose count numba has set
    return int(before)


def set_threads(count: int) -> None:
    # The variables reach libraries that load later; the calls reach those already loaded.
    os.environ.update(thread_variables(count))
    thread_pools().limit(limits=count)
    torch.set_num_threads(count)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch.cuda.is_initialized() or torch.xpu.is_initialized() or torch.backends.mps.is_built():
        torch.manual_seed(seed)
    else:  # that call takes a millisecond to queue the seed for devices that are not in use
        torch.default_generator.manual_seed(seed)


class GlobalState:
    """The threads, switches and random generators as they are now."""

    def __init__(self) -> None:
        self._flags, self._threads = read_flags(), torch.get_num_threads()
        self._pools = [(pool, pool.num_threads) for pool in thread_pools().lib_controllers]
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None

    def restore(self) -> None:
        for pool, threads in self._pools:
            pool.set_num_threads(threads)
        torch.set_num_threads(self._threads)
        apply_flags(self._flags)
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._cuda)
        if self._mps is not None:
            torch.mps.set_rng_state(self._mps)
