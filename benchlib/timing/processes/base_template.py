"""A new Python that has imported torch, and from which a measurement's templates are forked.

It is used for the settings that require new interpreters, and for the kernels of a sweep. Linux
only.
"""

import atexit
import contextlib
import os
import threading

from benchlib.machine.quotas import given_cores
from benchlib.spec.environments import Environment
from benchlib.spec.failures import CaseFailed
from benchlib.timing.processes.interpreters import start_template
from benchlib.timing.processes.scratch import scratch_folder
from benchlib.timing.processes.template import TemplateProcess

# Libraries read variables with these prefixes as they load, so a change needs a new base template.
_READ_AT_START = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "ATEN_", "NPY_", "THP_"),
    *("MALLOC_", "GLIBC_", "LD_", "CUDA_", "NVIDIA_", "TORCH_", "PYTORCH_", "PYTHON"),
)


class BaseTemplate:
    """A base template's process. It starts in the background, and commands wait for it."""

    def __init__(self, environment: Environment) -> None:
        self._cleanup = contextlib.ExitStack()
        self._log = self._cleanup.enter_context(scratch_folder()) / "log"
        self._environment = environment
        self._owner = os.getpid()
        self._inherited = _inherited_state()
        self.process = start_template(environment, self._log)
        atexit.register(self.close)

    def is_reusable(self) -> bool:
        is_ours = self._owner == os.getpid() and self._log.parent.exists()
        is_busy = self.process.is_alive() and not self.process.is_idle  # after an interrupt
        return is_ours and not is_busy and self._inherited == _inherited_state()

    def fork_template(self) -> TemplateProcess:
        """Fork a template. If the base process was killed, start a new one first."""
        with contextlib.suppress(CaseFailed):
            if self.process.is_alive():
                return self.process.fork_template()
        self.process.close()
        self.process = start_template(self._environment, self._log)
        return self.process.fork_template()

    def close(self) -> None:
        if self._owner == os.getpid():  # a fork of the caller must not close it
            self.process.close(descendants=True)
            self._cleanup.close()


def _inherited_state() -> tuple[dict[str, str], set[int]]:
    """Return what a new interpreter would inherit from the caller and could not change later."""
    variables = {k: v for k, v in os.environ.items() if k.startswith(_READ_AT_START)}
    return variables, given_cores()


_shared_base: BaseTemplate | None = None
_shared_base_lock = threading.Lock()


def shared_base_template() -> BaseTemplate:
    """Return the base template of the caller's environment, which later measurements reuse."""
    global _shared_base
    with _shared_base_lock:
        if _shared_base is None or not _shared_base.is_reusable():
            if _shared_base is not None:
                _shared_base.close()
            _shared_base = BaseTemplate(Environment())
        return _shared_base
