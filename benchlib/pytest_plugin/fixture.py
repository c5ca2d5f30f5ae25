"""The `benchmark` fixture, with the interface of pytest-benchmark's."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest

from benchlib.spec.workload import WithTeardown, Workload

# The last argument is the time of the only call, if the workload must not be called again.
Timer = Callable[["Benchmark", Workload, float | None], None]


class Stats:
    """The times of a benchmark, in seconds.

    As in pytest-benchmark, `stats.mean`, `stats["mean"]` and `stats.stats.mean` all work.
    """

    def __init__(self, mean: float, samples: Sequence[float]) -> None:
        self.stats = self
        self.data = list(samples)
        self.rounds = len(samples)
        self.mean = mean
        self.ops = 1 / mean
        self.total = sum(samples)
        self.min = min(samples)
        self.median = statistics.median(samples)
        self.max = max(samples)
        self.stddev = statistics.stdev(samples) if len(samples) > 1 else 0.0

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)


class Benchmark:
    """The value of the `benchmark` fixture.

    It calls a function once for the test, and then times it.
    """

    def __init__(self, node: pytest.Item, timer: Timer | None) -> None:
        """If `timer` is None, the fixture is disabled and only calls the function."""
        marker = node.get_closest_marker("benchmark")
        callspec = getattr(node, "callspec", None)
        if marker and marker.args:
            raise ValueError("The benchmark marker takes keywords only, such as group='sorting'.")
        self.node = node
        self.name = node.name
        self.fullname = node.nodeid
        self.group = marker.kwargs.get("group") if marker else None
        self.param: str | None = getattr(callspec, "id", None)
        self.params: dict[str, Any] | None = getattr(callspec, "params", None)
        self.extra_info: dict[str, Any] = {}
        self.stats: Stats | None = None
        self.enabled = timer is not None
        self.disabled = timer is None
        self._timer = timer
        self._is_used = False

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Time `function(*args, **kwargs)`, and return its result."""
        __tracebackhide__ = True
        self._use()
        call = functools.partial(function, *args, **kwargs) if args or kwargs else function
        result = call()
        if self._timer:
            self._timer(self, Workload(call), None)
        return result

    def pedantic(
        self,
        target: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        setup: Callable[[], Any] | None = None,
        teardown: Callable[..., Any] | None = None,
        rounds: int = 1,
        warmup_rounds: int = 0,
        iterations: int = 1,
    ) -> Any:
        """Time `target`, with an untimed `setup` before each call and `teardown` after it.

        benchlib chooses the number of calls, unless the test asks for a single call without
        `setup`.
        """
        __tracebackhide__ = True
        self._use()
        for name, count, least in [
            ("rounds", rounds, 1),
            ("iterations", iterations, 1),
            ("warmup_rounds", warmup_rounds, 0),
        ]:
            if not isinstance(count, int) or count < least:
                raise ValueError(f"`{name}` must be an integer of at least {least}, not {count!r}.")
        if setup and iterations > 1:
            raise ValueError("`setup` runs before each call, so `iterations` must be 1.")

        steps = _Steps(target, args, kwargs or {}, setup, teardown)
        steps.set_up()
        start = time.perf_counter()
        result = steps.call()
        call_s = time.perf_counter() - start
        steps.tear_down()
        if self._timer:
            is_single_call = setup is None and rounds * iterations + warmup_rounds == 1
            self._timer(self, steps.workload(), call_s if is_single_call else None)
        return result

    def _use(self) -> None:
        if self._is_used:
            raise RuntimeError("A test can use the benchmark fixture only once. Parametrize it.")
        self._is_used = True


class _Steps:
    """The three steps of one call of `pedantic`."""

    def __init__(
        self,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        setup: Callable[[], Any] | None,
        teardown: Callable[..., Any] | None,
    ) -> None:
        self._target, self._setup, self._teardown = target, setup, teardown
        self._args, self._kwargs = args, kwargs
        self._has_own_arguments = bool(args or kwargs)

    def set_up(self) -> None:
        if self._setup and (arguments := self._setup()):
            if self._has_own_arguments:
                raise TypeError("`setup` returns the arguments, so leave out `args` and `kwargs`.")
            self._args, self._kwargs = arguments

    def call(self) -> Any:
        return self._target(*self._args, **self._kwargs)

    def tear_down(self) -> None:
        if self._teardown:
            self._teardown(*self._args, **self._kwargs)

    def workload(self) -> Workload:
        if self._setup or self._teardown:
            return WithTeardown(self.call, reset=self.set_up, teardown=self.tear_down)
        return Workload(functools.partial(self._target, *self._args, **self._kwargs))
