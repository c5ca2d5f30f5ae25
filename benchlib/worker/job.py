"""What every worker of one measurement is told."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    code: Path  # the pickled set-ups, with their source lines
    imports: tuple[str, ...]
    sys_path: tuple[str, ...]
    cwd: str
    environ: dict[str, str]
    flags: dict[str, Any]
    threads: int
    device: str
    cold_cache: bool
    cold_compile: bool
    seed: int
    keeps_own_path: bool = False  # another environment: `sys_path` only adds the user's folders


@dataclass(frozen=True)
class Task:
    """One case, as a worker needs it."""

    case: int
    benchmark: str
    arguments: bytes
