"""What the caller tells its workers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


@dataclass(frozen=True)
class Checkout:
    """A copy of a git revision's files."""

    name: str  # such as "git:main"
    repository: Path  # the working tree, whose files the copy stands in for
    commit: str
    folder: Path


class Surroundings(NamedTuple):
    """What a module can find as it is imported."""

    sys_path: tuple[str, ...]
    cwd: str
    environ: dict[str, str]
    threads: int
    # In another Python environment, `sys_path` is added to that one's own search path.
    keeps_own_path: bool = False


@dataclass(frozen=True)
class Job:
    """What is the same for every worker of one measurement."""

    code: Path  # a file with the pickled set-ups and their source lines
    data: Path  # a file with the memory of their tensors and arrays, if they have any
    imports: tuple[str, ...]  # modules to import before the workers are forked
    libraries: tuple[str, ...]  # those of them that may stay imported for later measurements
    surroundings: Surroundings
    flags: bytes  # the caller's torch modes and switches, pickled
    device: str
    cold_cache: bool
    cold_compile: bool
    seed: int
    on_device_clock: bool = False
    compares_environments: bool = False
    module_files: dict[str, str] = field(default_factory=dict)  # for modules off the search path
    checkouts: dict[str, Checkout] = field(default_factory=dict)  # by revision
    checkout: Checkout | None = None  # the one from which these workers import


@dataclass(frozen=True)
class Task:
    """One case, as a worker needs it."""

    case: int
    benchmark: str  # the name of its set-up
    arguments: bytes  # the set-up's keyword arguments, pickled
