"""A pytest process that the main one has started, and that runs a test only when told to."""

import contextlib
import gc
import multiprocessing
import os
import random
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pytest

from benchlib.pytest_plugin.fixture import Benchmark
from benchlib.pytest_plugin.lockstep import LockstepSession, form_of_test
from benchlib.pytest_plugin.session import is_benchmark
from benchlib.revisions import imports
from benchlib.spec.job import Checkout
from benchlib.spec.workload import Workload

_MAX_PADDING_BLOCKS = 20_000


class Invocation(NamedTuple):
    """How pytest was started in the working tree, before any conftest.py could change that."""

    arguments: Sequence[str]
    folder: Path
    search_path: Sequence[str]
    variables: dict[str, str]


class Orders(NamedTuple):
    """Everything that a directed pytest process needs in order to start."""

    invocation: Invocation
    repository: Path
    checkout: Checkout | None  # None for the working tree
    scratch: Path  # an unused path for the process's temporary files

    @property
    def name(self) -> str:
        return self.checkout.name if self.checkout else "The working tree"

    @property
    def root(self) -> Path:
        return self.checkout.folder if self.checkout else self.repository

    @property
    def log(self) -> Path:
        return self.scratch.with_suffix(".log")


class Arrival(NamedTuple):
    """Whether a test has reached its call of `benchmark`, and if not, why."""

    outcome: Literal["arrived", "failed", "no benchmark"]
    reason: str = ""
    form: frozenset[str] = frozenset()  # the syntax of the test, from `form_of_test`


def run_pytest(connection: Connection, inherited_end: Connection | None, orders: Orders) -> None:
    """Run pytest in this new process. `inherited_end` is the parent's end of a forked pipe."""
    if inherited_end is not None:
        inherited_end.close()
    elif hasattr(os, "setpgid"):
        # If the main pytest dies while this one is suspended, a process group of its own makes the
        # operating system send it SIGHUP.
        os.setpgid(0, 0)
    with orders.log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    multiprocessing.set_start_method(None, force=True)  # the tests get the usual default
    gc.freeze()  # pytest collects garbage several times, and would walk through all of torch
    # Forks of one parent would otherwise put every object at the same address.
    rng = random.Random()
    padding = [bytes(rng.randrange(1024)) for _ in range(rng.randrange(_MAX_PADDING_BLOCKS))]

    invocation = orders.invocation
    os.environ.clear()
    os.environ.update(invocation.variables)
    os.chdir(invocation.folder)
    sys.path[:] = invocation.search_path
    if orders.checkout:
        _move_into_copy(orders.checkout, invocation)
    arguments = [_own_argument(each, invocation.folder) for each in invocation.arguments]
    pytest.main(["--color=no", *arguments], plugins=[DirectedSession(connection, orders)])
    del padding


def _move_into_copy(checkout: Checkout, invocation: Invocation) -> None:
    imports.redirect(checkout)
    folder = imports.own_path(invocation.folder)
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    sys.path[:] = [str(imports.own_path(invocation.folder / entry)) for entry in sys.path]

    # A Python that a test starts has no redirected imports, so it needs the copy on its path.
    roots = [str(checkout.folder), str(checkout.folder / "src")]
    sys.path += [root for root in roots if root not in sys.path]
    own = [entry for entry in sys.path if Path(entry).is_relative_to(checkout.folder)]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    others = [str(imports.own_path(invocation.folder / entry)) for entry in inherited if entry]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*others, *own]))


def _own_argument(argument: str, folder: Path) -> str:
    """Return a command-line argument with its path redirected into the revision's copy.

    A path below the working directory needs no change, because that directory is in the copy.
    """
    option = ""
    if argument.startswith("--") and "=" in argument:
        option = argument[: argument.index("=") + 1]
    text, separator, selector = argument.removeprefix(option).partition("::")
    may_leave_folder = Path(text).is_absolute() or ".." in Path(text).parts
    if not (may_leave_folder and (folder / text).exists()):
        return argument
    path = (folder / text).resolve()
    own = imports.own_path(path)
    # An option may name data that git does not track. A separate word may be a new test file, which
    # must stay missing in the revision.
    is_shared_data = option != "" and not own.exists()
    if is_shared_data or own == path:
        return argument if Path(text).is_absolute() else f"{option}{path}{separator}{selector}"
    return f"{option}{own}{separator}{selector}"


class _Leave(Exception):
    """Ends the wait in the fixture. The reply is sent when the test has finished."""


class DirectedSession(LockstepSession):
    def __init__(self, connection: Connection, orders: Orders) -> None:
        super().__init__(orders.root)
        self._connection, self._scratch = connection, orders.scratch
        self._items: dict[str, pytest.Item] = {}
        self._narrowed_files: set[Path] = set()  # the command line selects only some of their tests
        self._failure = ""  # the first failure of the collection or of the current test
        self._party: Any = None

    # The commands of the working tree's pytest.

    def list_benchmarks(self) -> dict[str, bool] | str:
        """Return each benchmark's name and whether its whole file is selected, or the error."""
        if self._failure:
            return self._failure
        return {name: item.path not in self._narrowed_files for name, item in self._items.items()}

    def begin_test(self, name: str) -> Arrival:
        """Run a test, and return how it ended.

        If the test reaches the fixture, `time` sends the reply to this command and waits there. The
        value that is returned here is then sent as the reply to `leave`.
        """
        item = self._items[name]
        self._failure = ""
        # Tear down the previous test's class and module fixtures, unless this test needs them.
        item.session._setupstate.teardown_exact(item)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent)
        return Arrival("failed", self._failure) if self._failure else Arrival("no benchmark")

    def tell_party(self, method: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        return method(self._party, *arguments)

    def leave(self) -> None:
        raise _Leave

    def time(self, benchmark: Benchmark, workload: Workload, only_call_s: float | None) -> None:
        from benchlib.timing.meeting import Party

        with contextlib.closing(Party(workload)) as self._party, contextlib.suppress(_Leave):
            self._connection.send(Arrival("arrived", form=frozenset(form_of_test(benchmark.node))))
            self._answer_commands()
        self._party = None

    def _answer_commands(self) -> None:
        from benchlib.timing.processes.process import answer_command

        try:
            while True:
                answer_command(self._connection, self)
        except (EOFError, ConnectionError):
            pytest.exit("The working tree's pytest has ended.", returncode=0)

    # pytest's hooks.

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "benchmark")
        # pytest empties `basetemp`, which the other process is using.
        config.option.basetemp = str(self._scratch)
        config.option.usepdb = config.option.trace = False
        config.option.xmlpath = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        """Drop the files and test selectors of the command line that this revision may not have."""
        config = session.config
        parts = [argument.partition("::") for argument in config.args]
        self._narrowed_files = {Path(path).resolve() for path, _, selector in parts if selector}
        paths = dict.fromkeys(path for path, _, _ in parts)
        config.args = [path for path in paths if config.option.pyargs or Path(path).exists()]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._note_failure(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._note_failure(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self._items = {self.name_of(item): item for item in session.items if is_benchmark(item)}
        self._answer_commands()

    def _note_failure(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if report.failed and not self._failure:
            lines = report.longreprtext.splitlines()
            # pytest marks the lines of an exception's message with "E".
            errors = [line[1:].strip() for line in lines if line.startswith("E ")]
            cause = errors[0] if errors else lines[-1]
            self._failure = f"{report.nodeid}: {cause}"
