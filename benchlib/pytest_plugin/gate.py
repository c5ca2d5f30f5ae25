"""`pytest --benchmark-against REV`: the working tree's side, which directs the comparison."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from benchlib.errors import InputError
from benchlib.files import expand_user, write_atomically
from benchlib.pytest_plugin.fixture import Benchmark
from benchlib.pytest_plugin.lockstep import LockstepSession, form_of_test
from benchlib.pytest_plugin.revision import Revision
from benchlib.pytest_plugin.revision_side import Invocation
from benchlib.pytest_plugin.session import is_benchmark
from benchlib.revisions import git
from benchlib.revisions.own_copies import copy_revision
from benchlib.spec.environments import CURRENT
from benchlib.spec.workload import Workload
from benchlib.timing.processes.scratch import scratch_folder

if TYPE_CHECKING:
    from benchlib.pytest_plugin.recording import Recording

DEFAULT_MARGIN = 0.03  # for the words of a summary that is no gate
_DEFAULT_FOLDER = ".benchmarks"


class GateSession(LockstepSession):
    def __init__(self, config: pytest.Config) -> None:
        """Starts the revision's pytest, before this one imports anything of the working tree."""
        option, started = config.known_args_namespace, config.invocation_params
        self._against: str = option.benchmark_against
        self._margin: float | None = option.benchmark_fail_over
        self._timeout: float = option.benchmark_margin_timeout
        folder = expand_user(option.benchmark_out or _DEFAULT_FOLDER).absolute()
        self._summary_file = folder / "summary.md"
        self._invocation = Invocation(
            list(map(str, started.args)), started.dir, sys.path.copy(), dict(os.environ)
        )
        self._cleanup = contextlib.ExitStack()
        config.add_cleanup(self._cleanup.close)
        self._deselected: list[pytest.Item] = []
        self._problem = ""
        self._lines: list[str] = []
        with self._as_usage_error():
            if not (folder / "manifest.json").exists():  # an earlier verdict must not stay
                self._write_failure("pytest has stopped before it could judge the benchmarks.")
            super().__init__(git.find_repository(started.dir))
            self._commit = git.resolve(self.root, self._against)
            self._scratch = self._cleanup.enter_context(scratch_folder())
            self._revision = self._start_revision("revision", may_fork=True)

    @functools.cached_property
    def recording(self) -> "Recording":
        from benchlib.pytest_plugin.recording import Recording

        commits = {self._revision.checkout.name: self._commit[:12], CURRENT: git.working_commit()}
        return Recording(self.out, self.command, commits)

    def time(self, benchmark: Benchmark, workload: Workload, only_call_s: float | None) -> None:
        from benchlib.pytest_plugin import measuring

        name, revision = self.name_of(benchmark.node), self._revision
        arrival = revision.run_until_fixture(name) if name in revision.benchmarks else None
        try:
            if arrival is None or arrival.outcome != "arrived":
                failure = arrival.reason if arrival else ""
                measured = measuring.without_baseline(workload, failure, only_call_s)
            else:
                margin = DEFAULT_MARGIN if self._margin is None else self._margin
                pair = measuring.Pair(revision, workload, margin, self._timeout)
                has_changed = arrival.form != form_of_test(benchmark.node)
                measured = pair.measure(has_changed, lambda: self._is_repeatable(name))
        finally:
            revision.finish_test()
        self.recording.hold(benchmark, measured)

    def _is_repeatable(self, name: str) -> bool:
        """Whether a second run of the revision's test gives the outputs of the first."""
        from benchlib.pytest_plugin import measuring

        again = self._second_revision
        try:
            # If the test does not get there, nothing speaks against the mismatch.
            if name not in again.benchmarks or again.run_until_fixture(name).outcome != "arrived":
                return True
            return measuring.outputs_agree(self._revision, again)
        finally:
            again.finish_test()

    @functools.cached_property
    def _second_revision(self) -> Revision:
        """It has its own folder and hash seed, on which an output may depend."""
        return self._start_revision("revision-again", may_fork=False)

    def _start_revision(self, name: str, may_fork: bool) -> Revision:
        checkout = copy_revision(self.root, self._against, self._commit, self._scratch / name)
        revision = Revision(checkout, self._invocation, may_fork)
        self._cleanup.callback(revision.close)
        return revision

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._deselected += items

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """The shared benchmarks run first, so that both sides have the same past at each one."""
        with self._as_usage_error():
            theirs = self._revision.benchmarks
        session.items.sort(key=lambda item: self.name_of(item) not in theirs)
        ours = {self.name_of(i) for i in (*session.items, *self._deselected) if is_benchmark(i)}
        self._removed = [name for name in theirs if theirs[name] and name not in ours]

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        from benchlib.pytest_plugin.summary import Verdict

        if self._problem or session.config.option.collectonly:
            return
        is_complete = session.exitstatus != pytest.ExitCode.INTERRUPTED
        for name in self._removed if is_complete else ():
            self.recording.store_removed(name)
        self.recording.finish(is_complete)
        problem = "" if is_complete else "pytest was interrupted."
        if session.testsfailed:
            problem = "Some tests fail in the working tree, or can't be collected."
        margin = DEFAULT_MARGIN if self._margin is None else self._margin
        verdict = Verdict(self.recording.run(), margin, problem)
        write_atomically(self._summary_file, verdict.markdown(self._title))
        self._lines = [*verdict.text_lines(), f"The summary is in {self._summary_file}."]
        if self._margin is not None and not verdict.has_passed:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def summary_lines(self) -> list[str]:
        return self._lines

    @property
    def _title(self) -> str:
        return f"Benchmarks against {self._against}"

    @contextlib.contextmanager
    def _as_usage_error(self) -> Iterator[None]:
        """pytest shows such an error in one line, and exits with a failing status."""
        try:
            yield
        except InputError as error:
            self._problem = str(error)
            self._write_failure(self._problem)
            raise pytest.UsageError(self._problem) from None

    def _write_failure(self, reason: str) -> None:
        indented = "\n".join(f"    {line}" for line in reason.splitlines())
        text = f"### Benchmarks\n\n**Failed: nothing was judged.**\n\n{indented}\n"
        try:
            self._summary_file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._summary_file, text)
        except OSError as error:
            raise pytest.UsageError(
                f"Can't write {self._summary_file}: {error.strerror}."
            ) from None
