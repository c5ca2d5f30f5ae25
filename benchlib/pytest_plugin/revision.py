"""Starts pytest in a copy of a revision, and tells it which test to run."""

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
from benchlib.pytest_plugin.revision_side import Arrival, Invocation, RevisionSession, run_pytest
from benchlib.revisions.imports import RevisionFinder
from benchlib.spec.failures import CaseFailed
from benchlib.spec.job import Checkout

if TYPE_CHECKING:
    from benchlib.timing.processes.process import Process

# The revision's fixtures get this long to clean up after the last test.
_TEARDOWN_S = 60

R = TypeVar("R")


class Revision:
    """The working tree's handle of the other pytest. It starts in the background."""

    def __init__(self, checkout: Checkout, invocation: Invocation, may_fork: bool) -> None:
        self.checkout = checkout
        self._log = checkout.folder.with_suffix(".log")
        # A fork has this process's hash seed and memory layout, and so most of its luck.
        forks = may_fork and _is_fit_to_fork(checkout)
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self._connection, theirs = context.Pipe()
        arguments = theirs, self._connection if forks else None, checkout, invocation, self._log
        self._child = context.Process(target=run_pytest, args=arguments)
        self._child.start()
        theirs.close()
        self._is_in_test = False

    @functools.cached_property
    def benchmarks(self) -> dict[str, bool]:
        """Waits for its collection. For each name: whether the command line selects it."""
        try:
            collected = self._process.call(RevisionSession.list_benchmarks)
        except CaseFailed as failed:
            collected = failed.failure["traceback"] or failed.failure["reason"]
        if isinstance(collected, str):
            cause = self.in_users_terms(collected).strip()
            raise InputError(f"{self.checkout.name} can't collect its tests. {cause}")
        return collected

    def run_until_fixture(self, name: str) -> Arrival:
        """Runs the test up to its call of `benchmark`, where it then waits for commands."""
        try:
            arrival = self._process.call(RevisionSession.begin_test, name)
        except CaseFailed as failed:
            arrival = Arrival("failed", f"Its pytest has ended. {failed.failure['reason']}")
        self._is_in_test = arrival.outcome == "arrived"
        return arrival._replace(reason=self.in_users_terms(arrival.reason))

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        """Calls a method of the `Party` that waits in the fixture."""
        if not self._process.is_idle:  # after an interrupt, its last answer may yet come
            self._process.close(descendants=True)
        return self._process.call(RevisionSession.tell_party, method, arguments)

    def finish_test(self) -> None:
        if self._is_in_test and self._process.is_idle:
            with contextlib.suppress(CaseFailed):
                self._process.call(RevisionSession.leave)
        self._is_in_test = False

    def close(self) -> None:
        """Without its connection, the other pytest tears its fixtures down and ends."""
        self._connection.close()
        self._child.join(_TEARDOWN_S if self._has_collected() else 0)
        if self._child.is_alive():
            self._process.close(descendants=True)

    def in_users_terms(self, text: str) -> str:
        return text.replace(f"{self.checkout.folder}{os.sep}", "")

    def _has_collected(self) -> bool:
        return "benchmarks" in vars(self) and self._process.is_idle

    @functools.cached_property
    def _process(self) -> "Process[RevisionSession]":
        # These import torch, which must wait until the conftest.py files have run.
        from benchlib.timing.processes.logs import FileLog
        from benchlib.timing.processes.process import Process

        return Process(self._child.pid, self._connection, self._reap, FileLog(self._log))

    def _reap(self) -> int:
        self._child.join()
        return int(self._child.exitcode)


def _is_fit_to_fork(checkout: Checkout) -> bool:
    """A plug-in may have started threads, or imported torch or the working tree's modules."""
    if sys.platform != "linux" or os.environ.get("BENCHLIB_FORK") == "0":
        return False
    finder = RevisionFinder(checkout)
    modules = (module for name, module in sys.modules.copy().items() if not name.endswith("main__"))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    has_users_modules = any(finder.redirected(Path(file)) for file in files if file)
    return not (has_users_modules or "torch" in sys.modules or threading.active_count() > 1)
