"""`pytest --benchmark-against REV`: the working tree's side, which directs the comparison."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from benchlib.errors import InputError
from benchlib.files import expand_user, write_atomically
from benchlib.pytest_plugin.directed import Invocation, Orders
from benchlib.pytest_plugin.fixture import Benchmark
from benchlib.pytest_plugin.lockstep import LockstepSession, form_of_test
from benchlib.pytest_plugin.other_pytest import OtherPytest
from benchlib.pytest_plugin.session import is_benchmark
from benchlib.revisions import git
from benchlib.revisions.own_copies import copy_revision
from benchlib.spec.environments import CURRENT
from benchlib.spec.job import Checkout
from benchlib.spec.workload import Workload
from benchlib.timing.processes.scratch import scratch_folder

if TYPE_CHECKING:
    from benchlib.pytest_plugin.recording import Recording

DEFAULT_MARGIN = 0.03  # used only to word the verdicts, when --benchmark-fail-over is not given
_DEFAULT_FOLDER = ".benchmarks"


class GateSession(LockstepSession):
    def __init__(self, config: pytest.Config) -> None:
        """Start the revision's pytest, before this one imports anything from the working tree."""
        option = config.known_args_namespace
        params = config.invocation_params
        self._against: str = option.benchmark_against
        self._may_fail = option.benchmark_fail_over is not None
        self._margin: float = option.benchmark_fail_over if self._may_fail else DEFAULT_MARGIN
        self._timeout: float = option.benchmark_margin_timeout
        folder = expand_user(option.benchmark_out or _DEFAULT_FOLDER).absolute()
        self._summary_file = folder / "summary.md"
        self._invocation = Invocation(
            list(map(str, params.args)), params.dir, sys.path.copy(), dict(os.environ)
        )
        self._cleanup = contextlib.ExitStack()
        config.add_cleanup(self._cleanup.close)
        self._deselected: list[pytest.Item] = []
        self._numbers = itertools.count()  # for the names of scratch files
        self._removed: list[str] = []  # the benchmarks that only the revision has
        self._problem = ""  # why nothing could be judged
        self._lines: list[str] = []
        self._is_folder_taken = (folder / "manifest.json").exists()
        with self._as_usage_error():
            # This replaces a stale summary, which might otherwise be read as this run's verdict.
            self._write_failure("pytest stopped before it could judge the benchmarks.")
            super().__init__(git.find_repository(params.dir))
            self._commit = git.resolve(self.root, self._against)
            self._scratch = self._cleanup.enter_context(scratch_folder())
            self._cleanup_of_processes = self._cleanup.enter_context(contextlib.ExitStack())
            self._checkout = self._copy_revision()
            self._revision = self._start(self._checkout, is_first=True)

    @functools.cached_property
    def recording(self) -> "Recording":
        from benchlib.pytest_plugin.recording import Recording

        commits = {self._checkout.name: self._commit[:12], CURRENT: git.working_commit()}
        return Recording(self.out, self.command, commits, self._margin)

    def time(self, benchmark: Benchmark, workload: Workload, only_call_s: float | None) -> None:
        """Time both sides. `only_call_s` is the time of a call that must not be repeated."""
        from benchlib.pytest_plugin import comparing, measuring, recording

        name = self.name_of(benchmark.node)
        revision = self._revision
        try:
            arrival = revision.run_until_fixture(name)
            if arrival.outcome == "arrived":
                gate = comparing.GateSettings(self._margin, self._timeout)
                has_changed = arrival.form != form_of_test(benchmark.node)
                is_repeatable = functools.partial(self._is_repeatable, name)
                measured = comparing.in_running_processes(
                    revision, workload, gate, has_changed, is_repeatable
                )
            else:
                measured = measuring.without_baseline(workload, arrival.reason, only_call_s)
        finally:
            revision.finish_test()
        self.measured[benchmark] = measured
        benchmark.stats = recording.stats_of(measured, measuring.CANDIDATE)

    def end_benchmark(self, benchmark: Benchmark) -> None:
        """Store the benchmark, or leave it in `self.measured` if it must be measured again."""
        from benchlib.pytest_plugin.comparing import is_close_call

        measured = self.measured.get(benchmark)
        if measured and not is_close_call(measured, self._margin):
            super().end_benchmark(benchmark)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Iterator[None]:
        """After the last test, measure the undecided benchmarks again in new processes."""
        outcome: Any = yield
        if outcome.excinfo is None and self.measured:
            try:
                with self._as_usage_error():
                    self._decide_close_calls(session.config)
            except BaseException as error:
                outcome.force_exception(error)

    def _decide_close_calls(self, config: pytest.Config) -> None:
        from benchlib.pytest_plugin import comparing

        self._cleanup_of_processes.close()  # they may hold memory, ports or a GPU
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            count = len(self.measured)
            terminal.write(f" [{count} to be measured again, in new processes]", flush=True)
        by_name = {self.name_of(each.node): each for each in self.measured}
        results = comparing.in_new_processes(
            {name: self.measured[benchmark] for name, benchmark in by_name.items()},
            comparing.GateSettings(self._margin, self._timeout),
            lambda: [self._start(self._checkout), self._start(None)],
        )
        self.measured.update(zip(by_name.values(), results, strict=True))

    def _is_repeatable(self, name: str) -> bool:
        """Return whether a second run of the revision's test gives the same outputs."""
        from benchlib.pytest_plugin import comparing

        again = self._second_revision
        try:
            # If the second run does not reach the fixture, the mismatch stands.
            has_arrived = again.run_until_fixture(name).outcome == "arrived"
            return not has_arrived or comparing.outputs_agree(self._revision, again)
        finally:
            again.finish_test()

    @functools.cached_property
    def _second_revision(self) -> OtherPytest:
        """A second pytest for the revision.

        It has its own folder and hash seed, because an output may depend on them.
        """
        return self._start(self._copy_revision())

    def _copy_revision(self) -> Checkout:
        folder = self._scratch / f"revision-{next(self._numbers)}"
        return copy_revision(self.root, self._against, self._commit, folder)

    def _start(self, checkout: Checkout | None, is_first: bool = False) -> OtherPytest:
        """Start a pytest in the checkout, or in the working tree if `checkout` is None."""
        scratch = self._scratch / f"pytest-{next(self._numbers)}"
        process = OtherPytest(Orders(self._invocation, self.root, checkout, scratch), is_first)
        self._cleanup_of_processes.callback(process.close)
        return process

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._deselected += items

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Order the tests, and find the benchmarks that the working tree has removed.

        Benchmarks that exist on both sides go first, so that the same tests precede them on each.
        """
        with self._as_usage_error():
            theirs = self._revision.benchmarks
        session.items.sort(key=lambda item: self.name_of(item) not in theirs)
        ours = {self.name_of(i) for i in (*session.items, *self._deselected) if is_benchmark(i)}
        self._removed = [name for name, selected in theirs.items() if selected and name not in ours]

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        from benchlib.pytest_plugin.summary import Verdict

        if self._problem or session.config.option.collectonly:
            return
        is_complete = session.exitstatus != pytest.ExitCode.INTERRUPTED
        for benchmark, measured in self.measured.items():
            self.recording.store(benchmark, measured)
        if is_complete:
            for name in self._removed:
                self.recording.store_removed(name)
        self.recording.finish(is_complete)
        problem = "" if is_complete else "pytest was interrupted."
        if session.testsfailed:
            problem = "Some tests fail in the working tree, or can't be collected."
        verdict = Verdict(self.recording.run(), self._margin, problem)
        write_atomically(self._summary_file, verdict.markdown(self._title))
        self._lines = [*verdict.text_lines(), f"The summary is in {self._summary_file}."]
        if self._may_fail and not verdict.has_passed:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
            # pytest's last line would otherwise say only that the tests have passed.
            if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
                terminal.stats["gate failed"] = [verdict]

    def summary_lines(self) -> list[str]:
        return self._lines

    @property
    def _title(self) -> str:
        return f"Benchmarks against {self._against}"

    @contextlib.contextmanager
    def _as_usage_error(self) -> Iterator[None]:
        """Turn an `InputError` into a usage error, which pytest shows in one line."""
        try:
            yield
        except InputError as error:
            self._problem = str(error)
            self._write_failure(self._problem)
            raise pytest.UsageError(self._problem) from None

    def _write_failure(self, reason: str) -> None:
        if self._is_folder_taken:  # the summary belongs to a stored run
            return
        indented = "\n".join(f"    {line}" for line in reason.splitlines())
        text = f"### Benchmarks\n\n**Failed: nothing was judged.**\n\n{indented}\n"
        try:
            self._summary_file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._summary_file, text)
        except OSError as error:
            raise pytest.UsageError(
                f"Can't write {self._summary_file}: {error.strerror}."
            ) from None
