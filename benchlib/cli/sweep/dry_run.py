"""Runs a notebook's first cells in this process, to check a config or learn what it measures."""

import contextlib
import io
import linecache
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager
from nbformat import NotebookNode

from benchlib.cli.sweep.config import Config, load_config
from benchlib.errors import InputError
from benchlib.files import expand_user
from benchlib.machine.libraries import is_library
from benchlib.notebook.parameters import ONLY_LISTING
from benchlib.replacing import replaced
from benchlib.report.page import read_notebook
from benchlib.spec.cases import label_cases
from benchlib.spec.patterns import select_cases


@dataclass(frozen=True)
class Benchmark:
    """The arguments of a notebook's first call to `measure`."""

    setup: Any
    cases: Any
    settings: dict[str, Any]


class _MeasureReached(BaseException):
    """Stops the notebook at `measure`. It is not an `Exception`, which the notebook might catch."""

    def __init__(self, benchmark: Benchmark) -> None:
        self.benchmark = benchmark


class _Nothing:
    """A stand-in that has every attribute and ignores every call."""

    def __getattr__(self, name: str) -> "_Nothing":
        return self

    def __call__(self, *arguments: Any, **keywords: Any) -> "_Nothing":
        return self


def check_values(config: Config) -> None:
    """Run the notebook up to the last cell that reads its parameters or is tagged `check`."""
    cells = _code_cells(config)
    checking = [
        index
        for index, cell in enumerate(cells)
        if "read_parameters(" in cell.source or "check" in cell.metadata.tags
    ]
    try:
        with forgetting_imports():
            _run_cells(config, cells[: max(checking, default=-1) + 1], only_listing=True)
    except InputError:
        raise
    except (Exception, _MeasureReached):
        return  # the cell may need a real kernel, and the notebook's own run will show any fault


def dry_run(config: Config, only_listing: bool) -> Benchmark | None:
    """Return what the notebook would measure, or None if it never calls `measure`.

    With `only_listing`, the notebook may skip slow preparations. Errors name the config's file.
    """
    cells = _code_cells(config)
    try:
        if any("measure" in cell.source for cell in cells):
            _run_cells(config, cells, only_listing)
    except _MeasureReached as reached:
        return reached.benchmark
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(
            f"{config.path}: {config.notebook} fails before it measures. {cause}"
        ) from error
    return None


def benchmark_of(
    config: str | os.PathLike[str], only: str | None = None, **overrides: Any
) -> Benchmark:
    """Return what a config's notebook would measure with these parameters.

    If `only` is given, just the cases that match this pattern are kept.
    """
    loaded = load_config(expand_user(config).absolute(), None, [])
    loaded.parameters.update(overrides)
    if (benchmark := dry_run(loaded, only_listing=False)) is None:
        raise InputError(f"{loaded.notebook} never calls benchlib.measure.")
    cases = list(benchmark.cases)
    if only:
        cases = [cases[index] for index in select_cases(label_cases(cases), [only], None)]
    return Benchmark(benchmark.setup, cases, benchmark.settings)


@contextlib.contextmanager
def forgetting_imports() -> Iterator[None]:
    """Unload the user's modules on exit, because two configs may each have their own `model.py`."""
    path = list(sys.path)
    known = set(sys.modules)
    try:
        yield
    finally:
        added = tuple(os.path.join(folder, "") for folder in sys.path if folder not in path)  # noqa: PTH118
        sys.path[:] = path
        for name in sys.modules.keys() - known:
            file = str(getattr(sys.modules[name], "__file__", ""))
            if file.startswith(added) and not is_library(name):
                del sys.modules[name]


def _code_cells(config: Config) -> list[NotebookNode]:
    return [cell for cell in read_notebook(config.notebook).cells if cell.cell_type == "code"]


def _run_cells(config: Config, cells: list[NotebookNode], only_listing: bool) -> None:
    history: list[str] = []
    namespace: dict[str, Any] = {"__name__": "__main__", "In": history, ONLY_LISTING: only_listing}
    # Magics and shell lines need a kernel, so these stand-ins make them do nothing.
    namespace |= {"get_ipython": _Nothing(), "display": _Nothing()}
    with _like_a_kernel(config):
        for number, cell in enumerate(cells, 1):
            name = f"<{config.notebook.name}, code cell {number}>"
            source = TransformerManager().transform_cell(cell.source)
            history.append(source)
            linecache.cache[name] = (0, None, source.splitlines(keepends=True), name)
            exec(compile(source, name, "exec"), namespace)
            if "parameters" in cell.metadata.tags:
                namespace |= config.parameters


@contextlib.contextmanager
def _like_a_kernel(config: Config) -> Iterator[None]:
    """Use the folder and search path of a real kernel, and make `measure` stop the notebook."""
    from benchlib import api  # it loads torch, which is not needed for a sweep of one config

    def stop(setup: Any, cases: Any = ({},), **settings: Any) -> None:
        raise _MeasureReached(Benchmark(setup, cases, settings))

    here = Path.cwd()
    folders = dict.fromkeys(map(str, (config.path.parent, config.notebook.parent)))
    sys.path += [folder for folder in folders if folder not in sys.path]
    try:
        os.chdir(config.path.parent)
        with replaced(api, "measure", stop), contextlib.redirect_stdout(io.StringIO()):
            yield
    except InputError as error:
        raise type(error)(f"{config.path}: {error}") from error
    finally:
        os.chdir(here)
