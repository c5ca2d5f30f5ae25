"""Forks a sweep's Jupyter kernels from a template process, to save seconds of imports each.

That is about 6 s for each config, or a fifth of the time that `make report` would take.
"""

import atexit
import contextlib
import functools
import os
import sys
import tempfile
from typing import Any

import psutil
from ipykernel.kernelapp import launch_new_instance
from jupyter_client.provisioning import LocalProvisioner

from benchlib.api import measure
from benchlib.machine.quotas import default_threads, usable_cores
from benchlib.notebook import read_parameters
from benchlib.plots import overview
from benchlib.spec.failures import CaseFailed
from benchlib.timing.measurement import run_measurement
from benchlib.timing.placement import callers_surroundings
from benchlib.timing.processes.base_template import shared_base_template
from benchlib.timing.processes.forking import CannotFork
from benchlib.timing.processes.template import Template, TemplateProcess

_PRELOADED = (  # the modules that a typical notebook imports
    __name__,
    measure.__module__,
    run_measurement.__module__,
    read_parameters.__module__,
    overview.__name__,
)
# matplotlib reads this as it loads. ipykernel would set it, but too late.
_INLINE_PLOTS = {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}


class ForkingProvisioner(LocalProvisioner):
    """Forks a kernel from the template process, or starts an ordinary one if that fails."""

    _kernel: TemplateProcess | None = None

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> Any:
        with contextlib.suppress(CaseFailed, CannotFork):
            if template := _kernel_template():
                self._kernel = template.fork_template()
                arguments = cmd[cmd.index("-f") :]
                self._kernel.send(_become_kernel, arguments, kwargs["env"], os.getcwd())  # noqa: PTH109
                self.process = _AsPopen(self._kernel)  # type: ignore[assignment]
                self.pid = self.pgid = self._kernel.pid  # type: ignore[assignment]
                return self.connection_info
        return await super().launch_kernel(cmd, **kwargs)

    async def cleanup(self, restart: bool = False) -> None:
        if self._kernel:
            self._kernel.close(descendants=True)
        await super().cleanup(restart)


@functools.cache
def _kernel_template() -> TemplateProcess | None:
    """Start the process that kernels are forked from, or return None if its imports fail.

    The process ends when the base template does.
    """
    callers = callers_surroundings(default_threads(usable_cores()))
    # Python puts the command's own folder first on the path, and a kernel must not search there.
    has_own_folder = not getattr(sys.flags, "safe_path", False)
    surroundings = callers._replace(
        sys_path=callers.sys_path[1:] if has_own_folder else callers.sys_path,
        cwd=tempfile.gettempdir(),
        environ=_INLINE_PLOTS | callers.environ,
    )
    modules = list(_PRELOADED)
    # Checking the configs has already imported torchvision, if any of them needs it.
    if "torchvision" in sys.modules:
        modules.append("torchvision")
    template = shared_base_template().fork_template()
    template.call(Template.enter, surroundings)
    return template if template.call(Template.preload, modules) else None


class _AsPopen(psutil.Process):
    """Gives a forked kernel the part of `Popen`'s interface that the provisioner uses.

    The template process reaps the kernel. Nothing reads the exit code, so it is always 0.
    """

    stdin = stdout = stderr = None

    def __init__(self, fork: TemplateProcess) -> None:
        super().__init__(fork.pid)
        self._fork = fork

    def poll(self) -> int | None:
        return None if self._fork.is_alive() else 0

    def wait(self, timeout: float | None = None) -> int:
        self._fork.close()
        return 0


def _become_kernel(_: Template, arguments: list[str], environ: dict[str, str], cwd: str) -> None:
    """Turn the forked process into a Jupyter kernel. This function never returns."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environ)
    sys.argv[1:] = arguments
    try:
        launch_new_instance()
    finally:
        atexit._run_exitfuncs()  # IPython's exit handler closes files that the notebook left open
        os._exit(0)
