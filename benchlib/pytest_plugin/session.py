"""A plain pytest run, which times each benchmark alone. A comparison's sessions extend it.

Nothing here imports torch before a benchmark is timed.
"""

import contextlib
import functools
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from benchlib.files import expand_user
from benchlib.pytest_plugin import options
from benchlib.pytest_plugin.fixture import Benchmark
from benchlib.spec.workload import Workload

if TYPE_CHECKING:
    from benchlib.pytest_plugin.measuring import Measured
    from benchlib.pytest_plugin.recording import Recording


def is_benchmark(item: pytest.Item) -> bool:
    return "benchmark" in getattr(item, "fixturenames", ())


class Session:
    def __init__(self) -> None:
        self.fixtures = _Fixtures(self)
        self.measured: dict[Benchmark, Measured] = {}  # results that are not stored yet
        self._was_left_untimed = False

    @functools.cached_property
    def recording(self) -> "Recording":
        from benchlib.pytest_plugin.recording import Recording

        return Recording(self.out, self.command, {})

    @property
    def _has_recording(self) -> bool:
        return "recording" in vars(self)  # reading the property would create it, and import torch

    def time(self, benchmark: Benchmark, workload: Workload, only_call_s: float | None) -> None:
        from benchlib.pytest_plugin import measuring, recording

        self.measured[benchmark] = measured = measuring.alone(workload, only_call_s)
        benchmark.stats = recording.stats_of(measured, case=0)

    def end_benchmark(self, benchmark: Benchmark) -> None:
        """Store a benchmark when its test ends.

        The test may set `group` and `extra_info` after its call.
        """
        if benchmark in self.measured:
            self.recording.store(benchmark, self.measured.pop(benchmark))

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "benchmark(group=NAME): the settings of a benchmark")
        options.check_options(config.option)
        self.command = shlex.join(["pytest", *map(str, config.invocation_params.args)])
        self.out: Path | None = None
        if out := config.option.benchmark_out:
            self.out = expand_user(out).absolute()
            if self.out.is_file() or (self.out / "manifest.json").exists():
                raise pytest.UsageError(
                    f"--benchmark-out: {out} is taken by a file or an earlier run. "
                    "Choose another folder."
                )

    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        option = config.option
        is_wanted = option.benchmark_only or options.asks_for_benchlib(option)
        for item in items:
            if is_benchmark(item) and option.benchmark_skip and not is_wanted:
                item.add_marker(pytest.mark.skip(reason="--benchmark-skip is given"))
            elif option.benchmark_only and not is_benchmark(item):
                item.add_marker(pytest.mark.skip(reason="--benchmark-only is given"))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Iterator[None]:
        """Mark an xdist worker's reports, so that the main process knows what was not timed."""
        outcome: Any = yield
        if is_benchmark(item) and _is_xdist_worker(item.config):
            outcome.get_result().is_untimed = not options.is_disabled(item.config.option)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._was_left_untimed |= report.when == "call" and getattr(report, "is_untimed", False)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._has_recording:
            self.recording.finish(is_complete=session.exitstatus != pytest.ExitCode.INTERRUPTED)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if lines := self.summary_lines():
            terminalreporter.section("benchlib")
            for line in lines:
                terminalreporter.line(line)

    def summary_lines(self) -> list[str]:
        if self._was_left_untimed:
            return ["Under xdist, benchmarks are not timed. Add -n 0 or --benchmark-only."]
        if not self._has_recording:
            return []
        from benchlib.pytest_plugin.summary import times_as_text

        lines = times_as_text(self.recording.run())
        return [*lines, f"The run is stored in {self.out}."] if self.out else lines


class _Fixtures:
    """Provides the `benchmark` fixture.

    It is registered after any other plug-in with a fixture of that name, and so takes precedence.
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    @pytest.fixture
    def benchmark(self, request: pytest.FixtureRequest) -> Iterator[Benchmark]:
        """`benchmark(function, *args, **kwargs)` times the call, and returns its result."""
        is_disabled = options.is_disabled(request.config.option) or _is_xdist_worker(request.config)
        benchmark = Benchmark(request.node, None if is_disabled else self._time)
        yield benchmark
        self._session.end_benchmark(benchmark)

    def _time(self, benchmark: Benchmark, workload: Workload, only_call_s: float | None) -> None:
        with _without_tracing():
            self._session.time(benchmark, workload, only_call_s)


def _is_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


@contextlib.contextmanager
def _without_tracing() -> Iterator[None]:
    """Turn off tracing, so that a coverage tool is not included in the times."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)
