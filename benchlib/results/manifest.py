"""What a run says about itself: its settings, its machine and its cases."""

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
    """The settings that readers rely on. A manifest holds all the others too."""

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
    own_code: NotRequired[list[str]]  # the environments that should run other code than the rest
    command: NotRequired[str]  # the one that repeats the run, if a notebook has measured it
    edited_modules: NotRequired[list[str]]  # whose files were newer than the code that was timed
    finished_rounds: NotRequired[int | None]  # how many it had at its end; None until then
    warnings: NotRequired[list[str]]  # only in format 1
    fingerprints: dict[str, str]  # digests of the code and data, which a resumed run must match
    cases: list[Case]


class NotebookFolder(str):
    """`out` as a notebook passes it to `measure`, which stores the command that repeats the run."""

    command_for: Callable[[Sequence[Mapping[str, Any]]], str]  # takes the measured cases


def flatten(system: SystemInfo) -> dict[str, Any]:
    return system["hardware"] | system["software"] | system["flags"] | system["variables"]


def conditions(manifest: Manifest) -> dict[str, Any]:
    """All the settings and surroundings that can change a time, as one flat dict."""
    flat = {**manifest["settings"], **flatten(manifest["environment"])}
    flat = {"clock": "wall", "cold_allocator": False, "backward": False} | flat  # for older runs
    # The first of the compared environments is the one above.
    for name, system in list(manifest.get("environments", {}).items())[1:]:
        flat |= {f"{key} in {name}": value for key, value in flatten(system).items()}
    return flat


def describe_changes(
    old: dict[str, Any], new: dict[str, Any], ignored: tuple[str, ...] = ()
) -> list[str]:
    """A phrase such as "torch (2.13 → 2.14)" for each value that differs."""
    return [
        f"{name} ({old.get(name)} → {new.get(name)})"
        for name in old | new
        if old.get(name) != new.get(name) and name not in ignored
    ]
