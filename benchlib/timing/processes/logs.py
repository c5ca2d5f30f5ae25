"""Collects what another process prints. Only the end is kept, which shows why a process died."""

import contextlib
import os
from pathlib import Path

# After a crash, this must hold the stack, which in a fork goes on into the caller's frames.
_TAIL_BYTES = 1 << 15
# Linux's pipes hold this much by default, so one read empties one.
_PIPE_BYTES = 1 << 16


class FileLog:
    """For a process that was not forked, and prints into a file from its start."""

    pipes: tuple[int, ...] = ()  # to be drained whenever they are readable

    def __init__(self, path: Path) -> None:
        self.path = path
        self._taken = 0

    def drain(self) -> None:
        """A file needs no draining."""

    def take(self) -> str:
        """Returns the end of what was printed since the last time."""
        return self._take_tail().decode(errors="replace")

    def close(self) -> str:
        """Removes the log, and returns its end."""
        tail = self.take()
        for pipe in self.pipes:
            os.close(pipe)
        self.path.unlink(missing_ok=True)
        return tail

    def _take_tail(self) -> bytes:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(max(self._taken, self.path.stat().st_size - _TAIL_BYTES))
            tail, self._taken = file.read(), file.tell()
            return tail
        return b""


class PipeLog(FileLog):
    """A named pipe, which takes no room however much a workload prints."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        os.mkfifo(path)
        # It is open for writing too, or it would count as readable whenever it has no writer.
        self.pipes = (os.open(path, os.O_RDWR | os.O_NONBLOCK),)
        self._kept = b""

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._kept = (self._kept + os.read(self.pipes[0], _PIPE_BYTES))[-_TAIL_BYTES:]

    def _take_tail(self) -> bytes:
        self.drain()
        tail, self._kept = self._kept, b""
        return tail
