"""Runs a notebook's opening cells in this process, to learn what it would measure."""

import contextlib
import io
import linecache
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from IPython.core.inputtransformer2 import TransformerManager

import benchlib
from benchlib.notebook.config import Config, load_config
from benchlib.report.page import read_notebook
from benchlib.runner.shipping import is_library
from benchlib.spec.cases import labelled
from benchlib.spec.errors import InputError
from benchlib.spec.paths import expanded
from benchlib.spec.patterns import matching


@dataclass(frozen=True)
class Benchmark:
    """The arguments of a notebook's first call to `measure`."""

    setup: Any
    cases: Any
    settings: dict[str, Any]


class _Reached(BaseException):
    """Not an Exception, which the notebook might catch."""


def _stop(setup: Any, cases: Any = ({},), **settings: Any) -> None:
    raise _Reached(Benchmark(setup, cases, settings))


@contextlib.contextmanager
def _in_place_of_a_kernel(config: Config) -> Iterator[None]:
    here = Path.cwd()
    folders = dict.fromkeys(map(str, (config.path.parent, config.notebook.parent)))
    sys.path += [folder for folder in folders if folder not in sys.path]
    try:
        os.chdir(config.path.parent)
        with mock.patch("benchlib.api.measure", _stop), contextlib.redirect_stdout(io.StringIO()):
            yield
    except InputError as error:
        raise type(error)(f"{config.path}: {error}") from None
    finally:
        os.chdir(here)


def _run(config: Config, cells: list[Any], listing: bool) -> None:
    # Magics and shell lines need a kernel, and are passed over.
    namespace: dict[str, Any] = {
        "__name__": "__main__",
        "get_ipython": mock.Mock(),
        "display": mock.Mock(),
    }
    namespace["_only_listing"] = listing
    with _in_place_of_a_kernel(config):
        for number, cell in enumerate(cells, 1):
            name = f"<{config.notebook.name}, code cell {number}>"
            source = TransformerManager().transform_cell(cell.source)
            linecache.cache[name] = (0, None, source.splitlines(keepends=True), name)
            exec(compile(source, name, "exec"), namespace)
            if "parameters" in cell.metadata.tags:
                namespace |= config.parameters


def _code_cells(config: Config) -> list[Any]:
    return [cell for cell in read_notebook(config.notebook).cells if cell.cell_type == "code"]


@contextlib.contextmanager
def forgetting_imports() -> Iterator[None]:
    """Two configs may each have a `model.py` of their own."""
    path, known = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        added = tuple(os.path.join(folder, "") for folder in sys.path if folder not in path)  # noqa: PTH118
        sys.path[:] = path
        for name in sys.modules.keys() - known:
            if not is_library(name) and str(getattr(sys.modules[name], "__file__", "")).startswith(
                added
            ):
                del sys.modules[name]


def check_values(config: Config) -> None:
    """Up to the last cell that is tagged `check` or calls `Parameters`."""
    cells = _code_cells(config)
    checking = [
        i for i, c in enumerate(cells) if "Parameters(" in c.source or "check" in c.metadata.tags
    ]
    try:
        with forgetting_imports():
            _run(config, cells[: max(checking, default=-1) + 1], listing=True)
    except InputError:
        raise
    except (Exception, _Reached):
        return  # it may need a kernel; the notebook's own run will tell


def rehearse(config: Config, listing: bool) -> Benchmark | None:
    """None if the notebook measures nothing. With `listing`, it may skip dear preparations."""
    cells = _code_cells(config)
    try:
        if any("measure" in cell.source for cell in cells):
            _run(config, cells, listing)
    except _Reached as reached:
        return reached.args[0]
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{config.notebook} fails before it measures. {cause}") from None
    return None


def benchmark_of(
    config: str | os.PathLike[str], only: str | None = None, **overrides: Any
) -> Benchmark:
    """What that config's notebook would measure with those parameters, where it fits `only`."""
    loaded = load_config(expanded(config).absolute(), None, [])
    loaded.parameters.update(overrides)
    if (found := rehearse(loaded, listing=False)) is None:
        raise InputError(f"{loaded.notebook} never calls {benchlib.__name__}.measure.")
    cases = list(found.cases)
    kept = matching(labelled(cases), [only], None) if only else range(len(cases))
    return Benchmark(found.setup, [cases[index] for index in kept], found.settings)
