"""Process-wide state that changes a timing: threads, seeds and torch's global switches."""

import contextlib
import functools
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import threadpoolctl
import torch

from benchlib.machine.switches import Flags, apply_flags, read_settings, restore_flags

# It holds the worker's process id, so that a worker's own children are not mistaken for workers.
_WORKER_VARIABLE = "BENCHLIB_WORKER"
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS"),
)


def thread_pools() -> Any:
    """Return a controller for the thread pools of the loaded libraries.

    Finding the libraries takes 10 ms, so the result is cached until the next import.
    """
    return _thread_pools(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _thread_pools(module_count: int) -> Any:
    return threadpoolctl.ThreadpoolController()


def mark_as_worker() -> None:
    os.environ[_WORKER_VARIABLE] = str(os.getpid())


def is_worker() -> bool:
    """Return whether benchlib created this process.

    Unlike other forks, such a process can safely start OpenMP's threads.
    """
    return os.environ.get(_WORKER_VARIABLE) == str(os.getpid())


def _numba_has_threads() -> bool:
    return getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False)


def thread_variables(count: int) -> dict[str, str]:
    variables = dict.fromkeys(_THREAD_VARIABLES, str(count))
    if "numba" in sys.modules:  # numba raises an error if its variable changes after the import
        del variables["NUMBA_NUM_THREADS"]
    return variables


def set_numba_threads(count: int) -> int | None:
    """Set numba's thread count. Return the previous count, or None if nothing changed.

    Setting the count starts numba's threads, so a process that forks workers must not call this.
    """
    if (numba := sys.modules.get("numba")) is None:
        return None
    torch_threads = torch.get_num_threads()
    limit = numba.config.NUMBA_NUM_THREADS
    wanted = min(count, limit)
    before = numba.get_num_threads() if _numba_has_threads() else limit
    if before == wanted:
        return None
    numba.set_num_threads(wanted)
    torch.set_num_threads(torch_threads)  # torch may share OpenMP's thread count with numba
    return int(before)


def set_threads(count: int) -> None:
    # The variables reach libraries that load later; the calls reach those already loaded.
    os.environ.update(thread_variables(count))
    thread_pools().limit(limits=count)
    torch.set_num_threads(count)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch.xpu.is_initialized() or torch.backends.mps.is_built():
        torch.manual_seed(seed)
    else:  # torch.manual_seed takes a millisecond to queue the seed for unused devices
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


class GlobalState:
    """A record of the thread counts, torch's switches and the random generators' states."""

    def __init__(self) -> None:
        self._flags = read_settings()
        self._threads = torch.get_num_threads()
        self._pools = [(pool, pool.num_threads) for pool in thread_pools().lib_controllers]
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._seed = torch.initial_seed()
        is_open = torch.cuda.is_initialized()
        self._cuda = torch.cuda.get_rng_state_all() if is_open else None
        self._current_gpu = torch.cuda.current_device() if is_open else 0
        self._mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None

    def restore(self) -> None:
        for pool, threads in self._pools:
            pool.set_num_threads(threads)
        torch.set_num_threads(self._threads)
        restore_flags(self._flags)
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._cuda is not None:
            torch.cuda.set_rng_state_all(self._cuda)
        elif torch.cuda.is_initialized():  # CUDA started later, and would have had the CPU's seed
            torch.cuda.manual_seed_all(self._seed)
        if torch.cuda.is_initialized() and torch.cuda.current_device() != self._current_gpu:
            torch.cuda.set_device(self._current_gpu)
        if self._mps is not None:
            torch.mps.set_rng_state(self._mps)


class OwnSettings:
    """The thread counts and torch switches of one variant, in a shared process."""

    def __init__(self, threads: int) -> None:
        self._requested_threads = self._torch_threads = threads
        self._pool_threads: dict[str, int] = {}  # by library; empty until the set-up has run
        self._usual_flags = read_settings()
        self._own_flags: Flags = {}

    @contextlib.contextmanager
    def applied(self, may_change: bool) -> Iterator[None]:
        """Apply these settings within the block.

        With `may_change`, any changes that the block makes become part of these settings. The
        thread counts are not reset afterwards, because setting torch's count empties oneDNN's cache
        of kernels.
        """
        self._set_threads()
        previous_numba_threads = set_numba_threads(self._requested_threads)
        if self._own_flags:
            apply_flags(self._own_flags)
        try:
            yield
        finally:
            if may_change:
                self._note_changes()
            if self._own_flags:
                restore_flags(self._usual_flags)
            if previous_numba_threads:
                set_numba_threads(previous_numba_threads)

    def _set_threads(self) -> None:
        for pool in thread_pools().lib_controllers:
            count = self._pool_threads.get(pool.filepath, self._requested_threads)
            if pool.num_threads != count:
                pool.set_num_threads(count)
        if torch.get_num_threads() != self._torch_threads or not self._pool_threads:
            torch.set_num_threads(self._torch_threads)

    def _note_changes(self) -> None:
        self._torch_threads = torch.get_num_threads()
        pools = thread_pools().lib_controllers
        self._pool_threads = {pool.filepath: pool.num_threads for pool in pools}
        usual = self._usual_flags
        self._own_flags = {
            name: value
            for name, value in read_settings().items()
            if name not in usual or usual[name] != value
        }
