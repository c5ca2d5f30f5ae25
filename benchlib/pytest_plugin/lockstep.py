"""The behaviour that both pytest processes of a comparison share."""

import inspect
from pathlib import Path
from typing import Any

import pytest

from benchlib.machine.libraries import is_users_file
from benchlib.pytest_plugin.session import Session
from benchlib.revisions.source_code import written_form


class LockstepSession(Session):
    """A session that seeds the random generators before each test file's import and each test."""

    def __init__(self, root: Path) -> None:
        """`root` is the top folder of this side's files."""
        super().__init__()
        self.root = root

    def name_of(self, item: pytest.Item) -> str:
        """Return a test's name relative to `root`.

        Unlike pytest's own id, the name does not depend on pytest's rootdir.
        """
        name = f"{item.path.resolve().as_posix()}::{item.nodeid.partition('::')[2]}"
        return name.replace(f"{self.root.as_posix()}/", "")

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            _seed()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        _seed()


def form_of_test(item: Any) -> set[str]:
    """Return the syntax of a test, of its fixtures, and of the helpers in their files."""
    definitions = item._fixtureinfo.name2fixturedefs.values()
    functions = [item.function, *(each.func for overrides in definitions for each in overrides)]
    codes = (getattr(inspect.unwrap(function), "__code__", None) for function in functions)
    own = (code for code in codes if code and is_users_file(code.co_filename))
    return {part for code in own for part in written_form(code)}


def _seed() -> None:
    # A conftest.py may set variables that torch reads as it loads, so this import comes late.
    from benchlib.machine.global_state import seed_everything

    seed_everything(0)
