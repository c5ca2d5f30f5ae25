"""The templates that outlive a measurement. Linux only.

One base template imports torch, and lives as long as the caller. A fork of it, the library
template, also imports the installed libraries that the caller's code needs, such as transformers.
Neither ever imports the user's own code, which may be edited at any time.
"""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchlib.timing.machine import lock
from benchlib.timing.machine.quotas import default_threads, given_cores, usable_cores
from benchlib.timing.processes.handles import ProcessLost, TemplateProcess
from benchlib.timing.processes.interpreters import start_template
from benchlib.timing.processes.template import Template
from benchlib.timing.spec.environments import Environment
from benchlib.timing.spec.job import Surroundings

FORK_IS_SAFE = sys.platform == "linux"

# Libraries read variables with these prefixes as they load, so a change needs a new base template.
_READ_AT_START = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "ATEN_", "NPY_", "THP_"),
    *("MALLOC_", "GLIBC_", "LD_", "CUDA_", "NVIDIA_", "TORCH_", "PYTORCH_", "PYTHON"),
)


class BaseTemplate:
    """An interpreter that has imported torch and nothing of the user's."""

    def __init__(
        self,
        environment: Environment,
        running: TemplateProcess | None = None,
        parent_folder: Path | None = None,
    ) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="benchlib-", dir=parent_folder))
        self._environment = environment
        self._owner = os.getpid()
        self._inherited = _inherited_state()
        self.process = running or start_template(environment, self.scratch)
        self._library_template: TemplateProcess | None = None
        self._library_surroundings: Surroundings | None = None
        self._unfit_libraries: set[tuple[str, ...]] = set()
        atexit.register(self.close)

    def is_reusable(self) -> bool:
        is_ours = self._owner == os.getpid() and self.scratch.exists()
        is_busy = self.process.is_alive() and not self.process.is_idle  # after an interrupt
        return is_ours and not is_busy and self._inherited == _inherited_state()

    def fork_template(self) -> TemplateProcess:
        """If the process was killed, a new one takes over its folder, which holds the code."""
        with contextlib.suppress(ProcessLost):
            if self.process.is_alive():
                return self.process.fork_template()
        self._drop_libraries()
        self.process.close()
        self.process = start_template(self._environment, self.scratch)
        return self.process.fork_template()

    def with_libraries(
        self, libraries: Sequence[str], surroundings: Surroundings
    ) -> TemplateProcess | None:
        """The library template, once it has these too. None if it is not needed, or can't serve."""
        if not (libraries and self.process.is_alive()) or tuple(libraries) in self._unfit_libraries:
            return None
        with contextlib.suppress(ProcessLost):
            if not self.process.call(Template.lacks_any, libraries):
                return None
            old = self._library_template
            is_usable = old is not None and old.is_alive() and old.is_idle
            if not is_usable or surroundings != self._library_surroundings:
                self._drop_libraries()
            template = self._library_template = self._library_template or self.fork_template()
            self._library_surroundings = surroundings
            if not template.call(Template.lacks_any, libraries):
                return template
            only_libraries = template.call(Template.import_libraries, libraries, surroundings)
            if only_libraries and template.forks_can_compute():
                return template
        self._unfit_libraries.add(tuple(libraries))
        self._drop_libraries()
        return None

    def _drop_libraries(self) -> None:
        if self._library_template:
            self._library_template.close(descendants=True)
        self._library_template = None

    def close(self) -> None:
        if self._owner == os.getpid():  # a fork of the caller must leave it alone
            self.process.close(descendants=True)
            shutil.rmtree(self.scratch, ignore_errors=True)


def _inherited_state() -> tuple[dict[str, str], set[int]]:
    """What a new interpreter would inherit from the caller and could not change later."""
    variables = {k: v for k, v in os.environ.items() if k.startswith(_READ_AT_START)}
    return variables, given_cores()


def callers_surroundings(threads: int) -> Surroundings:
    environ = os.environ | {lock.HELD_VARIABLE: f"{lock.MACHINE} {lock.TIMING}"}
    return Surroundings(tuple(sys.path), str(Path.cwd()), environ, threads)


_shared_base: BaseTemplate | None = None
_shared_base_lock = threading.RLock()


def shared_base_template() -> BaseTemplate:
    """A new one starts in the background, and only its first command waits for that."""
    global _shared_base
    with _shared_base_lock:
        if _shared_base is None or not _shared_base.is_reusable():
            if _shared_base is not None:
                _shared_base.close()
            _shared_base = BaseTemplate(Environment())
        return _shared_base


def adopt_base(process: TemplateProcess, its_scratch: Path) -> None:
    """For a new caller: takes over a fork of another's base, which began with the same state."""
    global _shared_base
    _shared_base = BaseTemplate(Environment(), process, its_scratch)


def start_base_early() -> None:
    """Starts the base template without waiting for it.

    It then imports torch while the caller does something else.
    """
    if FORK_IS_SAFE:
        shared_base_template()


def import_early(libraries: Sequence[str]) -> None:
    """Gets the library template ready in the background, for a measurement that may come."""

    def run() -> None:
        # If this fails, so will the measurement, which can tell the user.
        with _shared_base_lock, contextlib.suppress(OSError):
            surroundings = callers_surroundings(default_threads(usable_cores()))
            shared_base_template().with_libraries(libraries, surroundings)

    if FORK_IS_SAFE:
        threading.Thread(target=run, daemon=True).start()


@contextlib.contextmanager
def scratch_folder(in_process: bool) -> Iterator[Path]:
    """A temporary folder for one measurement. Other threads' measurements wait meanwhile.

    It lies inside the base template's folder, which the template removes if the caller is killed.
    """
    with _shared_base_lock:
        parent = shared_base_template().scratch if FORK_IS_SAFE and not in_process else None
        with tempfile.TemporaryDirectory(prefix="benchlib-", dir=parent) as folder:
            yield Path(folder)
