"""Notices that a fork has turned to a thread which stayed in its parent. Linux only.

An idle thread sleeps on a futex, which is a word in memory. Whoever has work for it changes that
word. This holds for the pools of all libraries, so none of them needs to be known by name.
"""

import contextlib
import ctypes
import os
import platform
from pathlib import Path
from typing import NamedTuple

from benchlib.timing.spec.failures import CannotServe

_FUTEX_CALL = {"x86_64": b"202", "ppc64le": b"221", "s390x": b"238"}.get(platform.machine(), b"98")
_FUTEX_PRIVATE_FLAG = 128
# A word this near to its thread's stack pointer lies on that stack, which a new thread may reuse.
_STACK_BYTES = 1 << 16
# The GIL lies within this distance of Python's `_PyRuntime`, and any new thread changes it.
_RUNTIME_BYTES = 1 << 20


class LostThreads(NamedTuple):
    addresses: frozenset[int] = frozenset()  # of the words on which they sleep
    runs_python: bool = False  # whether one may own a queue or a lock that the benchmark waits for

    def and_those_of(self, parent: "LostThreads") -> "LostThreads":
        return LostThreads(
            self.addresses | parent.addresses, self.runs_python or parent.runs_python
        )


def awaited_address(system_call: bytes) -> int | None:
    """The word on which a thread sleeps, from the line that Linux gives on its system call."""
    if not system_call.startswith(_FUTEX_CALL + b" "):
        return None
    address, *_, stack_pointer, _ = (int(number, 16) for number in system_call.split()[1:])
    runtime = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    is_unfit = (
        0 <= address - stack_pointer < _STACK_BYTES or 0 <= address - runtime < _RUNTIME_BYTES
    )
    return None if is_unfit else address


class ThreadGuard:
    """Watches a fork from outside, since a hung one can't report. Its checks raise CannotServe."""

    def __init__(self, lost: LostThreads, parent: int, fork: int) -> None:
        """`parent` is a template that has lost the same threads, and runs nothing."""
        self._lost, self._parent, self._fork = lost, parent, fork
        self._last_look: list[bytes] = []

    def check_words(self) -> None:
        if self._lost.addresses:
            with contextlib.suppress(OSError):  # it has died, which has its own explanation
                before, now = self._words(self._parent), self._words(self._fork)
                if all(now) and all(before) and now != before:
                    raise CannotServe("the work needs threads that a fork would lose")

    def check_deadlock(self) -> None:
        """For a fork that has not answered for a while."""
        if not self._lost.runs_python:
            return
        with contextlib.suppress(OSError):
            threads = sorted(Path(f"/proc/{self._fork}/task").iterdir())
            if all(_waits_for_ever((thread / "syscall").read_bytes()) for thread in threads):
                look = [(thread / "schedstat").read_bytes() for thread in threads]
                if look == self._last_look:
                    raise CannotServe("the work waits for a thread that a fork would lose")
                self._last_look = look

    def _words(self, process: int) -> list[bytes]:
        try:
            memory = os.open(f"/proc/{process}/mem", os.O_RDONLY)
        except PermissionError:
            if Path(f"/proc/{process}/statm").read_text().split()[0] == "0":
                raise  # it has died
            raise CannotServe("this system hides whether a fork lacks threads") from None
        try:
            return [_word_at(memory, address) for address in self._lost.addresses]
        finally:
            os.close(memory)


def _word_at(memory: int, address: int) -> bytes:
    try:
        return os.pread(memory, 4, address)
    except OSError:
        return b"unmapped"


def _waits_for_ever(system_call: bytes) -> bool:
    """Whether a thread waits, with no timeout, for another thread of its own process."""
    if not system_call.startswith(_FUTEX_CALL + b" "):
        return False
    _, operation, _, timeout, *_ = (int(number, 16) for number in system_call.split()[1:])
    return bool(operation & _FUTEX_PRIVATE_FLAG) and not timeout
