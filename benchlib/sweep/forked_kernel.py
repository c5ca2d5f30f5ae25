"""Forks a sweep's Jupyter kernels from a template, which spares each one seconds of imports."""

import atexit
import contextlib
import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from ipykernel.kernelapp import launch_new_instance
from jupyter_client.provisioning import LocalProvisioner

from benchlib.api import measure
from benchlib.notebook import read_parameters
from benchlib.plots import overview
from benchlib.timing.machine.quotas import default_threads, usable_cores
from benchlib.timing.processes import templates
from benchlib.timing.processes.handles import ProcessLost, TemplateProcess
from benchlib.timing.processes.template import Template

_PRELOADED = (__name__, measure.__module__, read_parameters.__module__, overview.__name__)
# matplotlib reads this as it loads. ipykernel would set it, but too late.
_INLINE_PLOTS = {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}


class ForkingProvisioner(LocalProvisioner):
    """Starts an ordinary kernel instead if the template can't serve."""

    _forks: tuple[TemplateProcess, ...] = ()

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> Any:
        with contextlib.suppress(ProcessLost):
            base = templates.shared_base_template()
            if template := _kernel_template(base):
                self._forks = kernel, its_base = template.fork_template(), base.fork_template()
                arguments = cmd[cmd.index("-f") :]
                start = (arguments, kwargs["env"], os.getcwd(), its_base.pid, base.scratch)  # noqa: PTH109
                kernel.send((_become_kernel, start, {}), its_base.descriptor)
                self.process = _AsPopen(kernel)  # type: ignore[assignment]
                self.pid = self.pgid = kernel.pid  # type: ignore[assignment]
                return self.connection_info
        return await super().launch_kernel(cmd, **kwargs)

    async def cleanup(self, restart: bool = False) -> None:
        for fork in self._forks:
            fork.close(descendants=True)
        await super().cleanup(restart)


def _kernel_template(base: templates.BaseTemplate) -> TemplateProcess | None:
    callers = templates.callers_surroundings(default_threads(usable_cores()))
    has_own_folder = not getattr(sys.flags, "safe_path", False)  # which a kernel must not search
    surroundings = callers._replace(
        sys_path=callers.sys_path[has_own_folder:],
        cwd=str(base.scratch),
        environ=_INLINE_PLOTS | callers.environ,
    )
    # Checking the configs has shown whether any of them needs torchvision.
    return base.with_libraries([*_PRELOADED, *{"torchvision"} & sys.modules.keys()], surroundings)


class _AsPopen(psutil.Process):
    """What the provisioner asks of its process. The template reaps it, and nobody reads a code."""

    stdin = stdout = stderr = None

    def __init__(self, fork: TemplateProcess) -> None:
        super().__init__(fork.pid)
        self._fork = fork

    def poll(self) -> int | None:
        return None if self._fork.is_alive() else 0

    def wait(self, timeout: float | None = None) -> int:
        self._fork.close()
        return 0


def _become_kernel(
    server: Template,
    arguments: list[str],
    environ: dict[str, str],
    cwd: str,
    base_pid: int,
    scratch: Path,
) -> None:
    """Runs in the fork, and never returns. Its workers come from a base that has only torch."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environ)
    connection = Connection(server.receive_descriptor())
    templates.adopt_base(TemplateProcess(base_pid, connection, lambda: -signal.SIGKILL), scratch)
    sys.argv[1:] = arguments
    try:
        launch_new_instance()
    finally:
        atexit._run_exitfuncs()  # IPython's closes what the notebook has left open
        os._exit(0)
