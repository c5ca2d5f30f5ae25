"""The plug-in's options, including those that it accepts for pytest-benchmark's test suites."""

import argparse
import types
from typing import Any

import pytest

# pytest-benchmark's options for its own timer, table and storage.
_IGNORED_FLAGS = ("autosave", "disable-gc", "netrc", "quiet", "save-data", "verbose")
_IGNORED_WITH_VALUE = (
    *("calibration-precision", "columns", "confidence", "cprofile", "cprofile-loops"),
    *("cprofile-top", "group-by", "max-time", "min-rounds", "min-time", "name", "precision"),
    *("save", "sort", "storage", "time-unit", "timer", "warmup-iterations"),
)
_IGNORED_WITH_OPTIONAL_VALUE = ("compare", "cprofile-dump", "histogram", "warmup")
# CI jobs rely on these options, so they raise an error instead of being silently ignored.
_REPLACED = {"compare-fail": "--benchmark-against", "json": "--benchmark-out"}
_IGNORED_HOOKS = (
    *("scale_unit", "group_stats", "generate_json", "update_json", "compare_machine_info"),
    *("generate_machine_info", "update_machine_info", "generate_commit_info", "update_commit_info"),
)


def add_own_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("benchlib").addoption
    add(
        "--benchmark-against",
        metavar="REV",
        help="Also run the benchmarks of this git revision, and let the two sides take turns.",
    )
    add(
        "--benchmark-fail-over",
        metavar="PERCENT",
        type=_margin,
        help="Fail unless every benchmark is shown to be at most this much slower than in REV.",
    )
    add(
        "--benchmark-margin-timeout",
        metavar="SECONDS",
        type=_seconds,
        default=45.0,
        help="The time limit for deciding one benchmark against REV. Default: 45.",
    )
    add(
        "--benchmark-out",
        metavar="FOLDER",
        help="Store the run in this folder, for `benchlib show` and `benchlib diff`.",
    )


def add_shared_options(parser: pytest.Parser, plugins: pytest.PytestPluginManager) -> None:
    """Add the options and hooks that pytest-benchmark would add."""
    add = parser.getgroup("benchlib").addoption
    add("--benchmark-only", action="store_true", help="Skip the tests that are not benchmarks.")
    add("--benchmark-skip", action="store_true", help="Skip the benchmarks.")
    add("--benchmark-disable", action="store_true", help="Call each function once, untimed.")
    add("--benchmark-enable", action="store_true", help="Override --benchmark-disable.")
    for name in _IGNORED_FLAGS:
        add(f"--benchmark-{name}", action="store_true", help=argparse.SUPPRESS)
    for name in (*_IGNORED_WITH_VALUE, *_REPLACED):
        add(f"--benchmark-{name}", help=argparse.SUPPRESS)
    for name in _IGNORED_WITH_OPTIONAL_VALUE:
        add(f"--benchmark-{name}", nargs="?", help=argparse.SUPPRESS)
    hooks: Any = types.ModuleType("pytest_benchmark_hooks")
    vars(hooks).update({f"pytest_benchmark_{name}": _ignored_hook for name in _IGNORED_HOOKS})
    plugins.add_hookspecs(hooks)


def asks_for_benchlib(option: argparse.Namespace) -> bool:
    given = (option.benchmark_against, option.benchmark_fail_over, option.benchmark_out)
    return any(value is not None for value in given)


def check_options(option: argparse.Namespace) -> None:
    for name, replacement in _REPLACED.items():
        if getattr(option, f"benchmark_{name.replace('-', '_')}", None):
            raise pytest.UsageError(
                f"--benchmark-{name} belongs to pytest-benchmark. With benchlib, use {replacement}."
            )
    if option.benchmark_fail_over is not None and option.benchmark_against is None:
        raise pytest.UsageError("--benchmark-fail-over needs a revision: add --benchmark-against.")
    if option.benchmark_against == "":
        raise pytest.UsageError("--benchmark-against needs a revision, such as main.")
    if option.benchmark_only and is_disabled(option):
        raise pytest.UsageError("--benchmark-only and --benchmark-disable exclude each other.")


def is_disabled(option: argparse.Namespace) -> bool:
    """Return whether timing is disabled.

    Many projects disable benchmarks in their configuration, so an option that asks for a result
    overrides --benchmark-disable.
    """
    return option.benchmark_disable and not (option.benchmark_enable or asks_for_benchlib(option))


def _ignored_hook(
    config: Any,
    benchmarks: Any,
    benchmarksession: Any,
    compared_benchmark: Any,
    machine_info: Any,
    commit_info: Any,
    output_json: Any,
    include_data: Any,
    group_by: Any,
    unit: Any,
    best: Any,
    worst: Any,
    sort: Any,
) -> None:
    """Declare the parameters of pytest-benchmark's hooks.

    pytest refuses a conftest.py with hooks or hook parameters that no plug-in has declared.
    """


def _margin(text: str) -> float:
    percent = _number(text.strip().removesuffix("%"))
    if not 0 <= percent <= 10_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage, such as 3")
    return percent / 100


def _seconds(text: str) -> float:
    seconds = _number(text)
    if not 0 < seconds <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, such as 45")
    return seconds


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return float("nan")
