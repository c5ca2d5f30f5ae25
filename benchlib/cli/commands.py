"""The `benchlib` command. Each subcommand imports what it needs, so that `--help` is quick."""

import contextlib
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from benchlib._version import __version__
from benchlib.errors import InputError
from benchlib.spec.cases import describe

if TYPE_CHECKING:
    from benchlib.run import Run

PATH = click.Path(path_type=Path)


def _format_option(*extra_formats: str) -> Callable[..., Any]:
    formats = ["table", "csv", "json", "markdown", *extra_formats]
    styles = click.Choice(formats, case_sensitive=False)
    return click.option("--format", "style", type=styles, default="table", show_default=True)


def _percentage(text: str) -> float:
    return float(text.strip().removesuffix("%").replace(",", "."))


def _as_percent(text: str) -> str:
    """Return the number with a percent sign. Without one, `measure` would read 0.5 as 50%."""
    return f"{_percentage(text)}%"


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="benchlib")
def commands() -> None:
    """PyTorch benchmarks that can be trusted.

    The exit status is 0 on success, 1 if a case or the --fail-over check failed, and 2 for bad
    input.
    """


@commands.command()
@click.argument("configs", metavar="CONFIG...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=PATH, help="Folder for the reports. [default: a new one in reports/]")
@click.option(
    "-p", "overrides", nargs=2, multiple=True, metavar="NAME VALUE", help="Override a parameter."
)
@click.option(
    "--notebook",
    type=PATH,
    help="The notebook to run. [default: notebooks/NAME.ipynb for configs in params/NAME/]",
)
@click.option("--resume", is_flag=True, help="Continue the runs in --out.")
@click.option("--dry-run", is_flag=True, help="Check the configs and list their cases.")
@click.option(
    "--only",
    multiple=True,
    metavar="PATTERN",
    help="Measure only the cases that match a pattern such as 'model=resnet*,batch=32'.",
)
@click.option("--against", metavar="REV", help="Compare the working tree with this git revision.")
@click.option(
    "--fail-over",
    type=_percentage,
    metavar="PERCENT",
    help="With --against: exit with 1 unless every case is shown to be at most this much slower.",
)
@click.option(
    "--margin-timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="With --fail-over: the time limit for deciding each case. [default: 45]",
)
@click.option("--slurm", is_flag=True, help="Send each config to an exclusive Slurm node.")
@click.option("--partition", help="With --slurm: the partition. [default: the cluster's default]")
@click.option("--gpus", type=click.IntRange(0), help="With --slurm: the number of GPUs per job.")
@click.option(
    "--time-limit",
    help="With --slurm: each job's time limit, such as 90m or 8h. [default: the partition's limit]",
)
def run(
    configs: tuple[Path, ...],
    out: Path | None,
    overrides: tuple[tuple[str, str], ...],
    notebook: Path | None,
    resume: bool,
    dry_run: bool,
    only: tuple[str, ...],
    against: str | None,
    fail_over: float | None,
    margin_timeout: float | None,
    slurm: bool,
    partition: str | None,
    gpus: int | None,
    time_limit: str | None,
) -> None:
    """Run each config's notebook, and write its HTML report."""
    from benchlib.cli.sweep import orchestration
    from benchlib.cli.sweep.against import SUMMARY, as_comparison, summarise
    from benchlib.cli.sweep.config import find_configs, load_config
    from benchlib.cli.sweep.slurm import Cluster, parse_minutes
    from benchlib.files import new_report_folder
    from benchlib.notebook.parameters import ONLY_VARIABLE
    from benchlib.units import counted

    if not slurm and (partition, gpus, time_limit) != (None, None, None):
        raise InputError("--partition, --gpus and --time-limit need --slurm.")
    if fail_over is not None and against is None:
        raise InputError("--fail-over needs --against. For two stored runs, use benchlib diff.")
    if margin_timeout is not None and fail_over is None:
        raise InputError("--margin-timeout needs --fail-over.")
    limit = None if time_limit is None else parse_minutes(time_limit)
    loaded = [load_config(path, notebook, list(overrides)) for path in find_configs(list(configs))]
    have_own_folders = all(config.parameters.get("out") for config in loaded)
    if resume and out is None and not have_own_folders:
        raise InputError("--resume needs --out, the folder of the runs to continue.")
    if only:
        # An empty pattern becomes a space, so that it is still a line of the variable.
        os.environ[ONLY_VARIABLE] = "\n".join(pattern or " " for pattern in only)
    listed = orchestration.list_cases(loaded, bool(only)) if only or dry_run else None
    selected = loaded if listed is None else [config for config, _ in listed]
    if against is not None:
        against = against.removeprefix("git:")
        selected = [
            as_comparison(config, against, fail_over, margin_timeout) for config in selected
        ]
    root = (out or new_report_folder()).absolute()
    runs = orchestration.plan(selected, root, use_own_out=out is None, resume=resume)
    if dry_run:
        for config, cases in listed or ():
            click.echo(f"{config.name}: {counted(len(cases), 'case')}")
            click.echo("".join(f"  {describe(case)}\n" for case in cases), nl=False)
        return
    cluster = Cluster(root / "slurm", partition, gpus, limit)
    executor = cluster.run if slurm else orchestration.run_here
    try:
        status = orchestration.run_sweep(runs, root, executor)
    except KeyboardInterrupt:
        # --out would override the configs' own folders.
        flags = "--resume" if have_own_folders else shlex.join(["--out", str(root), "--resume"])
        click.echo(f"\nStopped. Finished trials are kept; to continue, add: {flags}", err=True)
        sys.exit(130)
    if against is not None:
        has_passed = summarise(runs, root, against, fail_over)
        click.echo(root / SUMMARY)
        if status == 0 and fail_over is not None and not has_passed:
            status = 1
    sys.exit(status)


@commands.command()
@click.argument("notebook", type=PATH)
@click.option(
    "-o", "--output", type=PATH, help="The HTML file. [default: the notebook's name, with .html]"
)
def export(notebook: Path, output: Path | None) -> None:
    """Write an executed notebook as one HTML file that needs no network."""
    from benchlib.files import write_atomically
    from benchlib.report import page

    executed = page.read_notebook(notebook)
    if not any(cell.get("outputs") for cell in executed.cells):
        raise InputError(f"{notebook} has no outputs. Run it first, with papermill or JupyterLab.")
    output = output or notebook.with_suffix(".html")
    if output.suffix.lower() == ".ipynb" or output.resolve() == notebook.resolve():
        raise InputError(
            f"The HTML page would overwrite the notebook {output}. "
            "Give -o a name that ends in .html."
        )
    write_atomically(output, page.render(executed, notebook.parent))
    click.echo(output.absolute())


@commands.command()
@click.argument("folder", metavar="RUN", type=PATH)
@_format_option("latex")
@click.option("--method", is_flag=True, help="Describe how the run was measured instead.")
def show(folder: Path, style: str, method: bool) -> None:
    """Print a stored run's table, without measuring."""
    from benchlib.report import latex
    from benchlib.run import load

    stored = load(folder)
    if stored.unfinished and not method:
        click.echo(stored.unfinished, err=True)
    if method:
        click.echo(latex.escape(stored.method()) if style == "latex" else stored.method())
    else:
        _print_table(stored, style)


def _print_table(run: "Run", style: str) -> None:
    from benchlib.report import latex, tables

    if style == "latex":
        click.echo(latex.as_latex(run))
    elif style == "csv":
        click.echo(tables.as_csv(run.table()).encode(), nl=False)
    elif style == "json":
        click.echo(tables.as_json(run.table()))
    else:
        write = tables.as_text if style == "table" else tables.as_markdown
        click.echo(write(tables.readable(run)))


@commands.command()
@click.argument("reference")
@click.argument("candidates", metavar="CANDIDATE...", nargs=-1, required=True)
@click.option(
    "--inputs",
    metavar="FILE.py:NAME",
    help="A function that generates the arguments, or a list of inputs.",
)
@_format_option("latex")
@click.option("--seconds", type=float, help="How long to time each file, in total.")
@click.option("--rounds", type=int, help="The number of rounds for each file.")
@click.option(
    "--precision",
    type=_as_percent,
    metavar="PERCENT",
    help="Add rounds until each speed-up is known to within this, such as 1%.",
)
@click.option(
    "--margin",
    type=_as_percent,
    metavar="PERCENT",
    help="Fail unless each candidate is shown to be at most this much slower, such as 3%.",
)
@click.option(
    "--margin-timeout",
    type=float,
    metavar="SECONDS",
    help="With --margin: the time limit for deciding the comparison. [default: 45]",
)
@click.option("--threads", type=int, help="The number of threads for torch, BLAS and numba.")
@click.option("--device", help="cpu, cuda, cuda:N or mps. Models and inputs are moved there.")
@click.option("--clock", help="'wall' for elapsed time, or on CUDA 'device' for the GPU's time.")
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="The time limit for one step of a case, such as its set-up. [default: 600]",
)
@click.option("--seed", type=int, help="The random seed. [default: 0]")
@click.option("--rtol", type=float, help="The relative tolerance for comparing outputs.")
@click.option("--atol", type=float, help="The absolute tolerance for comparing outputs.")
@click.option("--check/--no-check", default=None, help="Whether to compare the outputs.")
@click.option("--backward", is_flag=True, help="Also time and check the backward pass.")
@click.option("--memory", is_flag=True, help="Also measure peak memory.")
@click.option(
    "--explain",
    is_flag=True,
    help="Also print the operators that explain a difference, on standard error.",
)
@click.option("--apart", is_flag=True, help="Give each file its own process.")
@click.option("--fresh-processes", is_flag=True, help="Start a new process for every round.")
@click.option("--cold-cache", is_flag=True, help="Empty the GPU's L2 cache before each call.")
@click.option("--cold-compile", is_flag=True, help="Give each file an empty torch.compile cache.")
@click.option("--out", type=PATH, help="Folder to store the run in.")
def compare(
    reference: str,
    candidates: tuple[str, ...],
    inputs: str | None,
    style: str,
    rtol: float | None,
    atol: float | None,
    **options: Any,
) -> None:
    """Time files against a reference, and check their outputs.

    Each argument is FILE.py:FUNCTION, or a file in KernelBench's convention: the reference defines
    Model, get_inputs and get_init_inputs, and a candidate defines ModelNew.
    """
    with _output_to_standard_error():
        from benchlib.cli.file_comparison import compare_files
        from benchlib.report import explanation
        from benchlib.report.margin import Gate

        settings = {name: value for name, value in options.items() if value is not None}
        run = compare_files([reference, *candidates], inputs, rtol, atol, **settings)
    _print_table(run, style)
    margin = run.manifest["settings"].get("margin")
    gate = None if margin is None else Gate.of(run, margin)
    for line in explanation.sentences(run):
        click.echo(line, err=True)
    has_failed = any(result.status != "ok" for result in run.results)
    if gate is not None:
        click.echo(gate.headline(), err=True)
        has_failed = has_failed or not gate.has_passed
    sys.exit(1 if has_failed else 0)


@contextlib.contextmanager
def _output_to_standard_error() -> Iterator[None]:
    """Redirect standard output to standard error, including the output of native code."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@commands.command()
@click.argument("old", type=PATH)
@click.argument("new", type=PATH)
@click.option(
    "--fail-over",
    type=_percentage,
    metavar="PERCENT",
    help="Exit with 1 if a case may be this much slower, fails only in NEW, or is unfinished.",
)
@click.option(
    "--strict/--no-strict",
    default=None,
    help="Whether a case that could not be judged fails too. With --fail-over, it does by default.",
)
@_format_option()
def diff(old: Path, new: Path, fail_over: float | None, strict: bool | None, style: str) -> None:
    """Compare two stored runs, or two folders that `run` wrote."""
    from benchlib.report.diff import render, unjudged_sentence
    from benchlib.results import diff as diffs
    from benchlib.results.store import paused_gc

    with paused_gc():
        percent = diffs.DEFAULT_PERCENT if fail_over is None else fail_over
        result = diffs.diff(diffs.load_sweep(old), diffs.load_sweep(new), percent)
        click.echo(render(result, style).encode(errors="replace"), nl=style != "csv")
    if style in ("csv", "json"):
        click.echo(unjudged_sentence(result), err=True)
    is_gate = strict or fail_over is not None
    allows_unjudged = strict is False  # None means that neither flag was given
    has_failed = result.failed or not (result.is_fully_judged or allows_unjudged)
    sys.exit(1 if is_gate and has_failed else 0)


@commands.command("import")
@click.argument("path", type=PATH)
@click.option("--out", type=PATH, required=True, help="Folder for the run.")
def import_(path: Path, out: Path) -> None:
    """Turn a cnn-benchmarks result file, or a folder of them, into a run."""
    from benchlib.studies.compare.importing import import_results

    files, cases = import_results(path, out)
    click.echo(f"Files read: {files:,}. Cases: {cases:,}.", err=True)
    click.echo(out.absolute())


@commands.command()
@click.argument("folder", metavar="DIR", type=PATH)
def init(folder: Path) -> None:
    """Copy the notebooks and configs into a folder. Existing files are kept."""
    from benchlib.shipped import copy_starter

    written, kept = copy_starter(folder)
    for path in kept:
        click.echo(f"Kept {path}")
    click.echo(f"Wrote {len(written)} files to {folder}. In that folder, try:")
    click.echo("  benchlib run params/template/quick.yaml")


def main() -> None:
    # jsonschema would spend 3 s loading this optional checker, for a format that no notebook uses.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    try:
        commands(prog_name="benchlib")
    except InputError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2)
