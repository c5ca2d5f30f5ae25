"""Runs a config's notebook once in each compared revision, until the notebook calls `measure`.

Each revision thus builds its own models, values and functions, and gets none from the working tree.
"""

import dataclasses
import functools
import pickle
from typing import Any

from benchlib.cli.sweep.config import Config
from benchlib.cli.sweep.dry_run import Benchmark, dry_run
from benchlib.errors import InputError
from benchlib.revisions.imports import NotInRevision, own_path
from benchlib.spec.cases import case_identity, describe
from benchlib.timing.request import Request, check_request


def on_each_side(config: Config, benchmark: Benchmark) -> Benchmark:
    """Return the same benchmark with set-ups that run the config's notebook in each revision."""
    request = check_request(benchmark.setup, benchmark.cases)
    setups = {name: _OwnSetup(pickle.dumps(config), name, request) for name in request.setups}
    return Benchmark(setups, request.labels, benchmark.settings)


class _OwnSetup:
    """A set-up that, when it is unpickled, runs the notebook again to get the real set-up."""

    def __init__(self, pickled_config: bytes, name: str, request: Request | None = None) -> None:
        self._pickled_config, self._name = pickled_config, name
        self._request = request or _own_request(pickled_config)

    def __reduce__(self) -> tuple[Any, ...]:
        return _OwnSetup, (self._pickled_config, self._name)  # without the working tree's request

    def for_fingerprint(self) -> Any:
        return self._request.setups[self._name], self._request.arguments

    def __call__(self, threads: Any = None, **labels: Any) -> Any:
        # `measure` passes the `threads` axis only to a set-up that has a parameter of that name.
        case: dict[str, Any] = {"benchmark": self._name, **labels}
        if threads is not None:
            case["threads"] = threads
        keys = list(map(case_identity, self._request.labels))  # `==` would take 1 for 1.0 or True
        if case_identity(case) not in keys:
            raise NotInRevision(f"This side's notebook has no case ({describe(case)}).")
        arguments = self._request.arguments[keys.index(case_identity(case))]
        return self._request.setups[self._name](**arguments)


@functools.cache
def _own_request(pickled_config: bytes) -> Request:
    """Run this revision's copy of the notebook, and return what it asks to measure.

    The result is cached, so a template process does this once for all its forks. If the revision
    does not have the notebook, the working tree's is used.
    """
    config: Config = pickle.loads(pickled_config)
    if (notebook := own_path(config.notebook)).is_file():
        config = dataclasses.replace(config, notebook=notebook)
    if (benchmark := dry_run(config, only_listing=False)) is None:
        raise InputError(f"{config.notebook.name} never calls benchlib.measure.")
    return check_request(benchmark.setup, benchmark.cases)
