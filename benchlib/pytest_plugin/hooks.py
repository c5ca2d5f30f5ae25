"""pytest's entry point. It decides who provides the `benchmark` fixture, and in which mode."""

import copy
import types
from collections.abc import Iterator

import pytest

from benchlib.pytest_plugin import options
from benchlib.pytest_plugin.session import Session

_PYTEST_BENCHMARK = "benchmark"  # the name of that plug-in


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_own_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> None:
    """Register benchlib's session and fixture, unless another plug-in provides the fixture.

    pytest calls this hook after it has loaded all installed plug-ins, and before any conftest.py.
    """
    plugins = early_config.pluginmanager
    option = early_config.known_args_namespace
    modules = (each for each in plugins.get_plugins() if isinstance(each, types.ModuleType))
    has_other_fixture = any("benchmark" in vars(module) for module in modules)
    if has_other_fixture and not options.asks_for_benchlib(option):
        return
    if plugins.has_plugin(_PYTEST_BENCHMARK):
        plugins.set_blocked(_PYTEST_BENCHMARK)  # its options are still accepted
    else:
        options.add_shared_options(parser, plugins)
        # pytest's first parse took the values of those options for paths, so parse again.
        parsed = parser.parse_known_args(args, copy.copy(early_config.option))
        option.file_or_dir = parsed.file_or_dir

    # A pytest that benchlib has started is given its session as a plug-in.
    given = early_config.invocation_params.plugins or ()
    session = next((each for each in given if isinstance(each, Session)), None)
    if session is None and option.benchmark_against and not (option.help or option.version):
        from benchlib.pytest_plugin.gate import GateSession

        session = GateSession(early_config)
    session = session or Session()
    if not plugins.is_registered(session):
        plugins.register(session)
    plugins.register(session.fixtures)


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Iterator[None]:
    """Turn xdist off in a run that asks for timings, because parallel tests disturb each other."""
    option = config.option
    is_ours = any(isinstance(each, Session) for each in config.pluginmanager.get_plugins())
    if is_ours and (option.benchmark_only or options.asks_for_benchlib(option)):
        option.numprocesses = 0
    yield
