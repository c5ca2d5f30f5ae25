"""A host runs the commands of the sides that live in one process: a fork, or the caller itself."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchlib.machine import compiling
from benchlib.machine.global_state import OwnSettings
from benchlib.spec.failures import CaseFailed, UsesGpu, describe_failure
from benchlib.timing.host_state import HostState
from benchlib.timing.side import Side

# Garbage on the GPU is collected only if there may be more of it than this.
_NEGLIGIBLE_BYTES = 16 << 20


def _call_on_large_stack(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function with plenty of room on Python's frame stack.

    Python keeps its frames in chunks of 16 KiB, and maps and frees each chunk as needed. A loop
    that happens to call across the end of a chunk pays a page fault for every call, so its time
    would depend on the depth of benchlib's own frames. This function's frame is so large that it
    gets a chunk of 512 KiB, half of which is left for the workload.
    """
    return function(*arguments)


_call_on_large_stack.__code__ = _call_on_large_stack.__code__.replace(co_stacksize=1 << 15)


class Host:
    def __init__(self, state: HostState) -> None:
        self._state = state
        self._sides: dict[int, Side] = {}  # by a key that the place has chosen
        self._settings: dict[int, OwnSettings] = {}
        self._collected_gpu_bytes = 0  # what was still in use after the last collection

    def open_side(self, key: int, case: int, threads: int) -> None:
        self._sides[key] = Side(self._state, case)
        if self._state.is_shared:
            self._settings[key] = OwnSettings(threads)

    def run(self, key: int, command: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Return `command(side, *arguments)`. Raise CaseFailed if the user's code raises."""
        with contextlib.ExitStack() as stack:
            if settings := self._settings.get(key):
                # Reading all of torch's switches takes too long to do after every turn.
                stack.enter_context(settings.applied(may_change=command is not Side.take_turn))
            try:
                if self._state.objects:
                    self._state.objects.hand_to(self._sides[key].case)
                return _call_on_large_stack(command, self._sides[key], *arguments)
            except UsesGpu:
                raise
            except self._state.caught as error:
                failure = describe_failure(error)
        raise CaseFailed(failure)

    def restore_objects(self) -> None:
        if self._state.objects:
            self._state.objects.restore_all()

    def close_side(self, key: int) -> None:
        self._settings.pop(key, None)
        side = self._sides.pop(key)
        side.close()
        has_compiled = compiling.activity().since(side.compiled_at_start).frames
        if has_compiled and self._state.job.resets_compiler and not self._sides:
            torch.compiler.reset()  # otherwise one case's shapes make the next graph dynamic
        del side
        if self._state.job.device != "cpu" and not self._sides:
            self._free_gpu_memory()

    def _free_gpu_memory(self) -> None:
        """Collect garbage if that may free GPU memory for the next case.

        A collection can take longer than a round, so it is skipped if there is little to gain.
        """
        if not torch.cuda.is_initialized():  # as on MPS, where the gain is unknown
            gc.collect()
        elif torch.cuda.memory_allocated() > self._collected_gpu_bytes + _NEGLIGIBLE_BYTES:
            gc.collect()
            self._collected_gpu_bytes = torch.cuda.memory_allocated()
