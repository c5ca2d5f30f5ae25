"""Starts, suspends and ends processes, and tells how one was lost."""

import contextlib
import linecache
import os
import re
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchlib.worker.channel import Channel
from benchlib.worker.failures import Failure

_PACKAGE = Path(__file__).parents[1]


class Lost(Exception):
    """A process died, or did not answer in time."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(f"{failure['reason']}\n{failure['traceback']}".strip())
        self.failure = failure


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0


class Peer:
    """A process that answers commands. All its answers together may take `timeout` seconds."""

    def __init__(
        self,
        pid: int,
        channel: Channel,
        reap: Callable[[], int],
        log: Path | None = None,
        bury: Callable[[], None] | None = None,
    ) -> None:
        """`bury` is `reap` for a process whose exit code nobody needs, and does not wait."""
        self.pid = pid
        self.timeout = float("inf")
        self.in_step = True  # False after an interrupted command, whose answer may yet come
        self._channel = channel
        self._reap = reap
        self._bury = bury
        self._log = log
        self._process = psutil.Process(pid)
        self._spent = 0.0
        self._oom_kills = _oom_kills()
        self._exit_code: int | None = None
        self._output = ""

    def call(self, command: Any, *arguments: Any, descriptor: int | None = None) -> Any:
        start, self.in_step = time.monotonic(), False
        try:
            self._channel.send((command, arguments))
            if descriptor is not None:
                socket.send_fds(self._channel.socket, [b"."], [descriptor])
            while True:
                left = self.timeout - self._spent - (time.monotonic() - start)
                if self._channel.ready(max(0, min(1, left))):
                    break
                if left <= 1:
                    raise self._timed_out()
                # A dead worker's own children can keep its socket open.
                if not self.alive():
                    raise EOFError
            answer = self._channel.receive()
        except (EOFError, ConnectionError):
            raise self._died() from None
        self._spent += time.monotonic() - start
        self.in_step = True
        return answer

    def alive(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self._exit_code is None and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def suspend(self) -> None:
        self._signal_group("SIGSTOP", self._process.suspend)

    def resume(self) -> None:
        self._signal_group("SIGCONT", self._process.resume)

    def close(self, descendants: bool = False) -> str:
        """Ends the process. Returns the end of what it printed."""
        if self._exit_code is None:
            others = []
            if descendants:
                with contextlib.suppress(psutil.Error):
                    others = self._process.children(recursive=True)
            for process in others:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._signal_group("SIGKILL", self._process.kill)
            self._channel.close()
            if self._bury and self.in_step and not descendants:
                self._exit_code = -signal.SIGKILL
                self._bury()
            else:
                self._exit_code = self._reap()
            _wait_until_dead(others)
            self._output = self._take_log()
        return self._output

    def _signal_group(self, name: str, fallback: Callable[[], None]) -> None:
        if self._exit_code is not None:  # the id may be another process's by now
            return
        try:
            os.killpg(self.pid, getattr(signal, name))
        except (AttributeError, OSError):
            with contextlib.suppress(psutil.Error):
                fallback()

    def _take_log(self) -> str:
        if self._log is None or not self._log.exists():
            return ""
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - 8000))
            text = file.read().decode(errors="replace")
        self._log.unlink()
        return text

    def _timed_out(self) -> Lost:
        if self._log and hasattr(signal, "SIGUSR1"):
            # The worker answers by writing its stack to the log.
            with contextlib.suppress(psutil.Error):
                self._process.send_signal(signal.SIGUSR1)
                time.sleep(0.2)
        reason = f"No result within the timeout of {self.timeout:g} s."
        return Lost(Failure(status="timeout", reason=reason, traceback=_with_source(self.close())))

    def _died(self) -> Lost:
        output = _with_source(self.close())
        code, status = self._exit_code or 0, "crashed"
        if code >= 0:
            reason = f"The process exited with code {code}."
        elif code == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            status, reason = "out_of_memory", "The kernel killed the process to free memory."
        else:
            names = {number.value: number.name for number in signal.Signals}
            reason = f"The process was killed by {names.get(-code, f'signal {-code}')}."
        return Lost(Failure(status=status, reason=reason, traceback=output))


def _wait_until_dead(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + 5
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


def _with_source(log: str) -> str:
    """Adds source lines to a faulthandler stack, and cuts it where the harness begins."""
    lines = []
    for line in log.splitlines():
        frame = re.match(r'  File "(.+)", line (\d+) in ', line)
        if frame and frame[1].startswith(str(_PACKAGE / "worker")):
            break
        lines.append(line)
        if frame and (source := linecache.getline(frame[1], int(frame[2])).strip()):
            lines.append(f"    {source}")
    return "\n".join(lines)


def fork_from(template: Peer, log: Path | None) -> Peer:
    """A worker that writes to `log`; without one, a further template."""
    ours, theirs = socket.socketpair()
    with theirs:
        pid = template.call("fork", log and str(log), descriptor=theirs.fileno())

    def reap() -> int:
        if template.in_step:
            with contextlib.suppress(Lost):
                return int(template.call("reap", pid))
        return -signal.SIGKILL

    def bury() -> None:
        if template.in_step:
            with contextlib.suppress(Lost):
                template.call("bury", pid)

    return Peer(pid, Channel(ours), reap, log, bury)
