"""The manifest, which describes a run's settings, machine and cases."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from typing_extensions import NotRequired, TypedDict

from benchlib.spec.cases import Case


class SystemInfo(TypedDict):
    """The hardware and software on which the cases ran."""

    hardware: dict[str, Any]
    software: dict[str, Any]
    flags: dict[str, Any]  # torch's global switches
    variables: dict[str, Any]  # the environment variables that affect speed


class StoredSettings(TypedDict):
    """The settings that code reads from a stored run. A manifest holds all the others too."""

    compare: str | None
    threads: int | None  # None in an imported run
    check: bool
    precision: NotRequired[float | None]
    seconds: NotRequired[float]
    timeout: NotRequired[float]
    rounds: NotRequired[int | None]
    device: NotRequired[str]
    clock: NotRequired[str]
    backward: NotRequired[bool]
    explain: NotRequired[bool]
    in_process: NotRequired[bool]
    margin: NotRequired[float | None]


class Manifest(TypedDict):
    """The content of `manifest.json`."""

    format: int
    created: str
    git_commit: str | None
    imported_from: NotRequired[str]  # only in a run that another tool measured
    settings: StoredSettings
    environment: SystemInfo
    environments: NotRequired[dict[str, SystemInfo]]  # only if environments were compared
    own_code: NotRequired[list[str]]  # the environments that are expected to run different code
    command: NotRequired[str]  # the command that repeats the run, if a notebook measured it
    edited_modules: NotRequired[list[str]]  # modules whose files changed after they were imported
    # The total number of rounds; None until the run has finished.
    finished_rounds: NotRequired[int | None]
    warnings: NotRequired[list[str]]  # only in format 1
    fingerprints: dict[str, str]  # digests of the code and data, which a resumed run must match
    cases: list[Case]


class NotebookFolder(str):
    """An `out` path from a notebook. It also supplies the command that repeats the run."""

    command_for: Callable[[Sequence[Mapping[str, Any]]], str]  # takes the measured cases


def thread_count(axes: Case, settings: StoredSettings) -> int:
    """Return the number of threads that a case may use, or 0 if an imported run does not say."""
    return int(float(axes.get("threads") or settings["threads"] or 0))  # an axis may hold "4.0"


def flatten(system: SystemInfo) -> dict[str, Any]:
    return system["hardware"] | system["software"] | system["flags"] | system["variables"]


def conditions(manifest: Manifest) -> dict[str, Any]:
    """Return all the settings and system properties that can affect a time, as one flat dict."""
    flat = {**manifest["settings"], **flatten(manifest["environment"])}
    flat = {"clock": "wall", "cold_allocator": False, "backward": False} | flat  # for older runs
    # The first compared environment is `manifest["environment"]`, which is already included.
    for name, system in list(manifest.get("environments", {}).items())[1:]:
        flat |= {f"{key} in {name}": value for key, value in flatten(system).items()}
    return flat


def describe_changes(
    old: dict[str, Any], new: dict[str, Any], ignored: tuple[str, ...] = ()
) -> list[str]:
    """Return a phrase such as "torch (2.13 → 2.14)" for each value that differs."""
    return [
        f"{name} ({old.get(name)} → {new.get(name)})"
        for name in old | new
        if old.get(name) != new.get(name) and name not in ignored
    ]
