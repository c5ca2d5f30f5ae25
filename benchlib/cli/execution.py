"""Runs one config through papermill, and writes its report."""

import contextlib
import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from traitlets import default

from benchlib import store
from benchlib.notebook.config import Config
from benchlib.report import page
from benchlib.runner import lock
from benchlib.spec.errors import InputError

NOTEBOOK, REPORT = "report.ipynb", "report.html"


@dataclass(frozen=True)
class Order:
    """A config, and where its run goes."""

    config: Config
    folder: Path
    resume: bool


class _OwnInterpreter(KernelSpecManager):
    """An installed `python3` kernelspec may point to any Python."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        held = {lock.HELD: f"{os.environ.get(lock.HELD, '')} {lock.OUTER}".strip()}
        return KernelSpec(argv=command, env=held, display_name="Python 3", language="python")


class _OwnKernel(AsyncKernelManager):
    @default("kernel_spec_manager")
    def _kernel_spec_manager_default(self) -> KernelSpecManager:
        return _OwnInterpreter()


def execute(order: Order) -> None:
    """A failing cell ends up in the report. Bad input raises, and leaves an old report as it is."""
    folder, draft = order.folder, order.folder / ".running.ipynb"
    with lock.holding(lock.OUTER):
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        store.write_whole(draft, order.config.notebook.read_text(encoding="utf-8-sig"))
        try:
            _papermill(order, draft)
        except papermill.PapermillExecutionError as error:
            if error.ename in (InputError.__name__, "NoMatch"):
                draft.unlink()
                with contextlib.suppress(OSError):
                    for path in made:
                        path.rmdir()
                raise InputError(f"{order.config.path}: {error.evalue}") from None
        except DeadKernelError:
            _note_death(draft)
        except OSError as error:
            raise InputError(
                f"Can't write to {folder}: {error.strerror or error}. "
                "The finished trials are kept; resume the run once that is mended."
            ) from None
        draft.replace(folder / NOTEBOOK)
        notebook = page.read_notebook(folder / NOTEBOOK)
        store.write_whole(folder / REPORT, page.render(notebook, order.config.notebook.parent))


def _papermill(order: Order, draft: Path) -> None:
    config = order.config
    parameters: dict[str, Any] = config.parameters | {"out": str(order.folder)}
    if order.resume:
        parameters["resume"] = True
    # Failures reach the report; these would add tracebacks of their own after Ctrl-C.
    for name in ("papermill", "asyncio", "traitlets"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    papermill.execute_notebook(
        draft, draft, parameters, kernel_name="python3", cwd=config.path.parent,
        progress_bar=False, stderr_file=sys.stderr, kernel_manager_class=_OwnKernel,
        extra_arguments=[
            "--log-level=CRITICAL",
            # As in JupyterLab, a notebook can import its neighbours.
            f"--InteractiveShellApp.exec_lines=__import__('sys').path.append("
            f"{str(config.notebook.parent)!r})",
        ],
    )  # fmt: skip


def _note_death(path: Path) -> None:
    """papermill would leave a notebook that looks as if it had ended well."""
    notebook = page.read_notebook(path)
    cause = "The kernel died. Finished trials are kept; continue with --resume."
    error = nbformat.v4.new_output("error", ename="DeadKernelError", evalue=cause, traceback=[])
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    started = [cell for cell in code if cell.metadata.get("papermill", {}).get("start_time")]
    (started or code)[-1].outputs.append(error)
    store.write_whole(path, nbformat.writes(notebook))
