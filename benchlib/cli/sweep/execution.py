"""Runs one config through papermill, and writes its report."""

import contextlib
import logging
import os
import re
import sys
import tempfile
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from traitlets import default

from benchlib import progress
from benchlib.cli.sweep.config import Config
from benchlib.errors import InputError
from benchlib.files import from_project, without_home, write_atomically
from benchlib.machine import lock
from benchlib.report import page
from benchlib.report.parameters import forget_folders
from benchlib.spec.patterns import NoMatch
from benchlib.timing import supervision

NOTEBOOK = "report.ipynb"
REPORT = "report.html"
_IMAGES = ("image/", page.NARROW_IMAGE)
_SETS_VARIABLES = re.compile(r"\benviron\b|putenv|dotenv|%(set_)?env\b")


@dataclass(frozen=True)
class ConfigRun:
    """A config, and the folder for its run."""

    config: Config
    folder: Path
    resume: bool


class _OwnInterpreter(KernelSpecManager):
    """Starts kernels with this Python. An installed `python3` kernelspec may point to another."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        variables = {
            # This process holds the machine's lock, so the kernel must not wait for it.
            lock.HELD_VARIABLE: f"{os.environ.get(lock.HELD_VARIABLE, '')} {lock.MACHINE}".strip(),
            progress.OUTLET_VARIABLE: progress.own_outlet(),
        }
        return KernelSpec(argv=command, env=variables, display_name="Python 3", language="python")


class _OwnKernel(AsyncKernelManager):
    def __init__(self, **options: Any) -> None:
        if sys.platform == "linux":
            # A TCP port is chosen before the kernel binds it, and another program may take it in
            # between. An abstract Unix socket with a unique name avoids that race.
            options |= {"transport": "ipc", "ip": f"@benchlib-{uuid.uuid4().hex}"}
        super().__init__(**options)

    @default("kernel_spec_manager")
    def _kernel_spec_manager_default(self) -> KernelSpecManager:
        return _OwnInterpreter()


class _ForkedKernel(_OwnKernel):
    def __init__(self, **options: Any) -> None:
        from benchlib.cli.sweep.forked_kernel import ForkingProvisioner  # it loads torch

        super().__init__(**options)
        self.provisioner = ForkingProvisioner(kernel_spec=self.kernel_spec, parent=self)


def execute(run: ConfigRun, is_one_of_several: bool = False) -> None:
    """Run the config's notebook, and write its report.

    The error of a failing cell is shown in the report. Bad input raises `InputError`, and leaves an
    existing report unchanged.
    """
    folder = run.folder
    draft = folder / ".running.ipynb"
    with lock.holding(lock.MACHINE):
        new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
        _copy_notebook(run, draft)
        forks = is_one_of_several and sys.platform == "linux" and not _may_set_variables(draft)
        try:
            _supervise(run, draft, _ForkedKernel if forks else _OwnKernel)
        except papermill.PapermillExecutionError as error:
            if error.ename in (InputError.__name__, NoMatch.__name__):
                draft.unlink()
                with contextlib.suppress(OSError):
                    for path in new_folders:
                        path.rmdir()
                raise InputError(f"{run.config.path}: {error.evalue}") from None
        except DeadKernelError:
            _record_dead_kernel(draft)
        except OSError as error:
            raise InputError(
                f"Can't write to {folder}: {error.strerror or error}. "
                "The finished trials are kept. Fix the problem, and continue with --resume."
            ) from None
        notebook = _without_paths(page.read_notebook(draft), run)
        write_atomically(folder / NOTEBOOK, nbformat.writes(notebook))
        draft.unlink()
        write_atomically(folder / REPORT, page.render(notebook, run.config.notebook.parent))


def _copy_notebook(run: ConfigRun, draft: Path) -> None:
    write_atomically(draft, run.config.notebook.read_text(encoding="utf-8-sig"))


def _supervise(run: ConfigRun, draft: Path, kernel: type[_OwnKernel]) -> None:
    """Run the notebook. If a case kills the kernel, record the failure and resume in a new one."""
    with tempfile.TemporaryDirectory(prefix="benchlib-") as folder:
        os.environ[supervision.FOLDER_VARIABLE] = folder
        try:
            while True:
                try:
                    return _papermill(run, draft, kernel)
                except DeadKernelError:
                    if not supervision.blame_running_case(Path(folder)):
                        raise
                run = replace(run, resume=True)
                _copy_notebook(run, draft)
        finally:
            del os.environ[supervision.FOLDER_VARIABLE]


def _may_set_variables(notebook: Path) -> bool:
    """Return whether the notebook's code may set environment variables.

    A forked kernel has already imported torch, which would then not see them.
    """
    code = [cell.source for cell in page.read_notebook(notebook).cells if cell.cell_type == "code"]
    return any(map(_SETS_VARIABLES.search, code))


def _without_paths(notebook: nbformat.NotebookNode, run: ConfigRun) -> nbformat.NotebookNode:
    """Return the notebook without its author's local paths, because reports are shared."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: v if k.startswith(_IMAGES) else cleaned(v) for k, v in value.items()}
        if isinstance(value, list):
            return list(map(cleaned, value))
        if not isinstance(value, str):
            return value
        text = value.replace(str(run.folder), run.folder.name)
        return without_home(from_project(text, run.config.path.parent))

    forget_folders(notebook)
    return nbformat.from_dict(cleaned(notebook))


def _papermill(run: ConfigRun, draft: Path, kernel: type[_OwnKernel]) -> None:
    config = run.config
    parameters: dict[str, Any] = config.parameters | {"out": str(run.folder)}
    if run.resume:
        parameters["resume"] = True
    # Failures are shown in the report. These loggers would add their own tracebacks after Ctrl-C.
    for name in ("papermill", "asyncio", "traitlets"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    path = str(draft).replace("{", "{{").replace("}", "}}")  # papermill fills in a path's braces
    papermill.execute_notebook(
        path, path, parameters, kernel_name="python3", language="python", cwd=config.path.parent,
        progress_bar=False, stderr_file=sys.stderr, kernel_manager_class=kernel,
        autosave_cell_every=0,  # save only between cells, when nothing is being timed
        extra_arguments=[
            "--log-level=CRITICAL",
            # As in JupyterLab, a notebook can import the modules in its own folder.
            f"--InteractiveShellApp.exec_lines=__import__('sys').path.append("
            f"{str(config.notebook.parent)!r})",
        ],
    )  # fmt: skip


def _record_dead_kernel(path: Path) -> None:
    """Add an error output to the running cell. papermill leaves no sign that the kernel died."""
    notebook = page.read_notebook(path)
    cause = "The kernel died. Finished trials are kept; continue with --resume."
    error = nbformat.v4.new_output("error", ename="DeadKernelError", evalue=cause, traceback=[])
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    started = [cell for cell in code if cell.metadata.get("papermill", {}).get("start_time")]
    (started or code)[-1].outputs.append(error)
    write_atomically(path, nbformat.writes(notebook))
