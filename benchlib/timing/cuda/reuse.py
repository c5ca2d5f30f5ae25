"""Decides whether a process that has served a pilot or a round is fit to serve another."""

import gc
import threading

import psutil
import torch

from benchlib.timing.machine import compiling
from benchlib.timing.machine.devices import wait_for_every_gpu
from benchlib.timing.machine.global_state import effective_flags
from benchlib.timing.machine.memory import release_workspaces


class FreshState:
    """What a process was like before it ran any of the user's set-ups."""

    def __init__(self) -> None:
        # They include the environment variables. benchlib sets one before it starts a profiler,
        # which slows all later launches, so such a process is not used again.
        self._flags = effective_flags()
        self._compiled = compiling.activity()
        self._threads = threading.active_count()

    def is_regained(self) -> bool:
        """Frees the GPU's memory, and says whether nothing is left that could sway a later round.

        A changed switch is not simply set back, because libraries keep what they chose under it.
        """
        if effective_flags() != self._flags or compiling.activity().since(self._compiled).frames:
            return False
        if torch.backends.cudnn.benchmark:  # every round would share its first choice of kernels
            return False
        gc.collect()
        if threading.active_count() > self._threads or psutil.Process().children():
            return False
        try:
            wait_for_every_gpu()  # after a fault in a kernel, this and every other call fails
            release_workspaces()
            torch.cuda.empty_cache()
            holds_tensors = any(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))
            return not holds_tensors and torch.cuda.current_stream() == torch.cuda.default_stream()
        except RuntimeError:
            return False
