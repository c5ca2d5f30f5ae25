"""Starts another pytest, in a revision's copy or in the working tree, and directs its tests."""

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from benchlib.errors import InputError
from benchlib.pytest_plugin.directed import Arrival, DirectedSession, Orders, run_pytest
from benchlib.revisions.imports import RevisionFinder
from benchlib.spec.failures import CaseFailed
from benchlib.spec.job import Checkout

if TYPE_CHECKING:
    from benchlib.timing.processes.process import Process

# The revision's fixtures get this long to clean up after the last test.
_TEARDOWN_S = 60

R = TypeVar("R")


class OtherPytest:
    """A handle to another pytest process, which starts in the background."""

    def __init__(self, orders: Orders, is_first: bool = False) -> None:
        """`is_first` means that the calling process has not imported any test yet."""
        self._orders = orders
        context: Any = multiprocessing.get_context(_start_method(orders.checkout, is_first))
        self._connection, theirs = context.Pipe()
        inherited_end = self._connection if context.get_start_method() == "fork" else None
        self._child = context.Process(target=run_pytest, args=(theirs, inherited_end, orders))
        self._child.start()
        # Suspending the process keeps its threads from spinning while the other side is timed.
        self.is_suspended_when_idle = False
        theirs.close()
        self._is_in_test = False

    @functools.cached_property
    def benchmarks(self) -> dict[str, bool]:
        """Each benchmark's name, and whether the command line selects it.

        This waits until the process has collected its tests.
        """
        try:
            collected = self._send(DirectedSession.list_benchmarks)
        except CaseFailed as failed:
            collected = failed.failure["traceback"] or failed.failure["reason"]
        if isinstance(collected, str):
            cause = self._in_users_terms(collected).strip()
            raise InputError(f"{self._orders.name} can't collect its tests. {cause}")
        return collected

    def run_until_fixture(self, name: str) -> Arrival:
        """Run the test up to its call of `benchmark`, where it then waits for commands."""
        if name not in self.benchmarks:
            return Arrival("no benchmark")
        try:
            arrival = self._send(DirectedSession.begin_test, name)
        except CaseFailed as failed:
            arrival = Arrival("failed", f"Its pytest has ended. {failed.failure['reason']}")
        self._is_in_test = arrival.outcome == "arrived"
        return arrival._replace(reason=self._in_users_terms(arrival.reason))

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        """Call a method of the `Party` that waits in the fixture."""
        if not self._process.is_idle:  # after an interrupt, an old reply may still arrive
            self._process.close(descendants=True)
        return self._send(DirectedSession.tell_party, method, arguments)

    def finish_test(self) -> None:
        if self._is_in_test and self._process.is_idle:
            with contextlib.suppress(CaseFailed):
                self._send(DirectedSession.leave)
        self._is_in_test = False

    def dismiss(self) -> None:
        """Close the connection, which makes the other pytest tear down its fixtures and exit."""
        if self.is_suspended_when_idle:
            self._process.resume()
            self.is_suspended_when_idle = False
        self._connection.close()

    def close(self) -> None:
        self.dismiss()
        self._child.join(_TEARDOWN_S if self._has_collected() else 0)
        if self._child.is_alive():
            self._process.close(descendants=True)

    def _send(self, command: Callable[..., R], *arguments: Any) -> R:
        if not self.is_suspended_when_idle:
            return self._process.call(command, *arguments)
        self._process.resume()
        try:
            return self._process.call(command, *arguments)
        finally:
            self._process.suspend()

    def _in_users_terms(self, text: str) -> str:
        return text.replace(f"{self._orders.root}{os.sep}", "")

    def _has_collected(self) -> bool:
        return "benchmarks" in vars(self) and self._process.is_idle

    @functools.cached_property
    def _process(self) -> "Process[DirectedSession]":
        # These import torch, which must wait until the conftest.py files have run.
        from benchlib.timing.processes.logs import FileLog
        from benchlib.timing.processes.process import Process

        return Process(self._child.pid, self._connection, self._reap, FileLog(self._orders.log))

    def _reap(self) -> int:
        self._child.join()
        return int(self._child.exitcode)


def _start_method(checkout: Checkout | None, is_first: bool) -> str:
    """Return the `multiprocessing` start method for another pytest.

    Processes that are forked from one parent share its hash seed and its libraries' addresses, so
    their speeds are not fully independent.
    """
    if sys.platform != "linux" or os.environ.get("BENCHLIB_FORK") == "0":
        return "spawn"
    if is_first:
        return "fork" if checkout and _is_fit_to_fork(checkout) else "spawn"
    from benchlib.timing import meeting

    multiprocessing.set_forkserver_preload([meeting.__name__, run_pytest.__module__])
    return "forkserver"


def _is_fit_to_fork(checkout: Checkout) -> bool:
    """Return whether this process can be forked to run the revision.

    It can't if a plug-in has started threads, or imported torch or the working tree's modules.
    """
    finder = RevisionFinder(checkout)
    scripts = ("__main__", "__mp_main__")
    modules = (module for name, module in sys.modules.copy().items() if name not in scripts)
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    has_users_modules = any(finder.redirected(Path(file)) for file in files if file)
    return not (has_users_modules or "torch" in sys.modules or threading.active_count() > 1)
