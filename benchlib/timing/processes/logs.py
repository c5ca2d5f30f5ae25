"""Collects what another process prints. Only the end is kept, which shows why a process died."""

import contextlib
import os
from pathlib import Path

# This must be enough for the stack after a crash, which in a fork includes the caller's frames.
_TAIL_BYTES = 1 << 15
# Linux's pipes hold this much by default, so a single read empties a pipe.
_PIPE_BYTES = 1 << 16


class FileLog:
    """The log of a process that was not forked, and prints into a file from its start."""

    pipes: tuple[int, ...] = ()  # call `drain` whenever one of these is readable

    def __init__(self, path: Path) -> None:
        self.path = path
        self._taken = 0

    def drain(self) -> None:
        """Do nothing, because a file cannot fill up as a pipe does."""

    def take(self) -> str:
        """Return the end of what was printed since the last call."""
        return self._take_tail().decode(errors="replace")

    def close(self) -> str:
        """Remove the log, and return its end."""
        tail = self.take()
        for pipe in self.pipes:
            os.close(pipe)
        self.path.unlink(missing_ok=True)
        return tail

    def _take_tail(self) -> bytes:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(max(self._taken, self.path.stat().st_size - _TAIL_BYTES))
            tail = file.read()
            self._taken = file.tell()
            return tail
        return b""


class PipeLog(FileLog):
    """A log in a named pipe, which needs no disk space however much a workload prints."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        os.mkfifo(path)
        # The pipe is also opened for writing, because a pipe with no writer is always readable.
        self.pipes = (os.open(path, os.O_RDWR | os.O_NONBLOCK),)
        self._kept = b""

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._kept = (self._kept + os.read(self.pipes[0], _PIPE_BYTES))[-_TAIL_BYTES:]

    def _take_tail(self) -> bytes:
        self.drain()
        tail, self._kept = self._kept, b""
        return tail
