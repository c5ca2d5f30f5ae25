"""The description of a measurement that the caller sends to the sides."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchlib.spec.environments import Environment


class ProcessConfig(NamedTuple):
    """What a case needs of the process in which it runs."""

    threads: int
    environment: Environment = Environment()


@dataclass(frozen=True)
class Checkout:
    """A copy of a git revision's files."""

    name: str  # such as "git:main"
    repository: Path  # the working tree that the copy replaces in imports
    commit: str
    folder: Path
    missing: dict[str, str] = field(default_factory=dict)  # why a file was not copied, by its path


class Surroundings(NamedTuple):
    """The state of the process that a module can see while it is imported."""

    sys_path: tuple[str, ...]
    cwd: str
    environ: dict[str, str]
    threads: int
    # In another Python environment, `sys_path` is added to that one's own search path.
    keeps_own_path: bool = False


@dataclass(frozen=True)
class Job:
    """The settings that are the same for every side of one measurement."""

    scratch: Path  # a folder that lasts as long as the measurement
    surroundings: Surroundings
    device: str
    cold_cache: bool
    cold_compile: bool
    seed: int
    timeout: float
    inputs_seed: int
    backward: bool = False
    cold_allocator: bool = False
    on_device_clock: bool = False
    compares_environments: bool = False
    has_peer_process: bool = False  # whether the other variants run in another caller's process
    records_imports: bool = False  # whether a process records the files it opens, from its start
    records_sources: bool = False  # whether pilots record the files they open, for a later resume
    resets_compiler: bool = False  # whether a shared process drops each case's compiled code
    flags: bytes = b""  # for a new Python: the caller's torch modes and switches, pickled
    checkouts: dict[str, Checkout] = field(default_factory=dict)  # by revision
    checkout: Checkout | None = None  # the one from which these sides import
