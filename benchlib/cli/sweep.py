"""Runs configs through papermill, and gathers their reports under one index."""

import contextlib
import logging
import os
import sys
from collections import Counter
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
from benchlib.analysis.run import load
from benchlib.cli.config import Config, check_values
from benchlib.report import page, summary
from benchlib.spec.errors import InputError
from benchlib.spec.records import FAILURES

NOTEBOOK, REPORT = "report.ipynb", "report.html"


class _OwnInterpreter(KernelSpecManager):
    """An installed `python3` kernelspec may point to any Python."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=command, display_name="Python 3", language="python")


class _OwnKernel(AsyncKernelManager):
    @default("kernel_spec_manager")
    def _kernel_spec_manager_default(self) -> KernelSpecManager:
        return _OwnInterpreter()


@dataclass(frozen=True)
class Entry:
    """One line of the index."""

    name: str
    link: str
    failed: bool
    cases: str
    headline: str


def run_sweep(configs: list[Config], root: Path, own_folders: bool, resume: bool) -> bool:
    """True if nothing failed. With `own_folders`, a config's `out` beats its place in `root`."""
    folders = [_folder(config, root, own_folders) for config in configs]
    for folder, count in Counter(folders).items():
        if count > 1:
            raise InputError(f"{count} configs would write to {folder}. Rename one.")
    for config, folder in zip(configs, folders, strict=True):
        if not (resume or config.parameters.get("resume")):
            store.check_vacant(folder)
    # The first checks its own values as it starts; a later one's mistake must not wait for hours.
    for config in configs[1:]:
        check_values(config)
    passed = True
    for number, (config, folder) in enumerate(zip(configs, folders, strict=True), 1):
        print(f"[{number}/{len(configs)}] {config.name}", file=sys.stderr)
        _execute(config, folder, resume)
        entry = _write_index(root, folders[:number])[folder]
        print(f"{entry.cases} {entry.headline}".strip(), file=sys.stderr)
        print(folder / REPORT, flush=True)
        passed &= not entry.failed
    print(root / "index.html")
    return passed


def _folder(config: Config, root: Path, own_folders: bool) -> Path:
    if own_folders and (out := config.parameters.get("out")):
        return config.path.parent / Path(str(out)).expanduser()
    return root / config.name


def _execute(config: Config, folder: Path, resume: bool) -> None:
    parameters: dict[str, Any] = config.parameters | {"out": str(folder)}
    if resume:
        parameters["resume"] = True
    # A refused resume must not replace the report that is there.
    draft = folder / ".running.ipynb"
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    store.write_whole(draft, config.notebook.read_text(encoding="utf-8-sig"))
    # Failures reach the report; these would add tracebacks of their own after Ctrl-C.
    for name in ("papermill", "asyncio", "traitlets"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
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
    except papermill.PapermillExecutionError as error:
        if error.ename == InputError.__name__:
            draft.unlink()
            with contextlib.suppress(OSError):
                for path in made:
                    path.rmdir()
            raise InputError(f"{config.path}: {error.evalue}") from None
    except DeadKernelError:
        _note_death(draft)
    draft.replace(folder / NOTEBOOK)
    notebook = page.read_notebook(folder / NOTEBOOK)
    store.write_whole(folder / REPORT, page.render(notebook, config.notebook.parent))


def _note_death(path: Path) -> None:
    """papermill would leave a notebook that looks as if it had ended well."""
    notebook = page.read_notebook(path)
    cause = "The kernel died. Finished trials are kept; continue with --resume."
    error = nbformat.v4.new_output("error", ename="DeadKernelError", evalue=cause, traceback=[])
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    started = [cell for cell in code if cell.metadata.get("papermill", {}).get("start_time")]
    (started or code)[-1].outputs.append(error)
    store.write_whole(path, nbformat.writes(notebook))


def _entry(folder: Path, root: Path) -> Entry:
    cells = page.read_notebook(folder / NOTEBOOK).cells
    outputs = (output for cell in cells for output in cell.get("outputs", ()))
    failed = any(output.output_type == "error" for output in outputs)
    cases = ""
    if (folder / store.MANIFEST).exists():
        table = load(folder).table()
        failed |= bool(table["status"].isin([*FAILURES, "pending"]).any())
        cases = summary.tally(table)
    name = Path(os.path.relpath(folder, root)).as_posix()
    headline = page.headline((folder / REPORT).read_text(encoding="utf-8"))
    return Entry(name, f"{name}/{REPORT}", failed, cases, headline.partition("\n")[0])


def _write_index(root: Path, folders: list[Path]) -> dict[Path, Entry]:
    """Lists those folders, and the reports that earlier commands left under `root`."""
    earlier = sorted(report.parent for report in root.glob(f"*/*/{REPORT}"))
    entries = {folder: _entry(folder, root) for folder in dict.fromkeys([*earlier, *folders])}
    template = page.TEMPLATES.get_template("index.html")
    text = template.render(title="benchlib reports", entries=entries.values())
    store.write_whole(root / "index.html", text)
    return entries
