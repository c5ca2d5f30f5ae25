"""The commands. Each imports what it needs, so that `--help` is quick."""

import shlex
import sys
from pathlib import Path

import click

import benchlib
from benchlib.spec.errors import InputError

PATH = click.Path(path_type=Path)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(benchlib.__version__, prog_name="benchlib")
def commands() -> None:
    """PyTorch benchmarks that can be trusted.

    Exit status: 0 done, 1 a case failed, 2 bad input.
    """


@commands.command()
@click.argument("configs", metavar="CONFIG...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=PATH, help="Folder for the reports. [default: a new one in reports/]")
@click.option(
    "-p", "overrides", nargs=2, multiple=True, metavar="NAME VALUE", help="Override a parameter."
)
@click.option("--notebook", type=PATH, help="[default: notebooks/NAME.ipynb for params/NAME/]")
@click.option("--resume", is_flag=True, help="Continue the runs in --out.")
def run(
    configs: tuple[Path, ...],
    out: Path | None,
    overrides: tuple[tuple[str, str], ...],
    notebook: Path | None,
    resume: bool,
) -> None:
    """Run each config's notebook, and write its HTML report."""
    from benchlib.cli.config import expand, load_config
    from benchlib.cli.sweep import run_sweep
    from benchlib.notebook.parameters import new_folder

    loaded = [load_config(path, notebook, list(overrides)) for path in expand(list(configs))]
    if resume and out is None and not all(config.parameters.get("out") for config in loaded):
        raise InputError("--resume needs --out, the folder of the runs to continue.")
    root = (out or new_folder()).absolute()
    try:
        passed = run_sweep(loaded, root, own_folders=out is None, resume=resume)
    except KeyboardInterrupt:
        flags = shlex.join(["--out", str(root), "--resume"])
        click.echo(f"\nStopped. Finished trials are kept; to continue, add: {flags}", err=True)
        sys.exit(130)
    sys.exit(0 if passed else 1)


@commands.command()
@click.argument("notebook", type=PATH)
@click.option("-o", "--output", type=PATH, help="[default: the notebook's name, with .html]")
def export(notebook: Path, output: Path | None) -> None:
    """Write an executed notebook as one HTML file that needs no network."""
    from benchlib.report import page
    from benchlib.store import write_whole

    executed = page.read_notebook(notebook)
    if not any(cell.get("outputs") for cell in executed.cells):
        raise InputError(f"{notebook} has no outputs. Run it first, with papermill or JupyterLab.")
    output = output or notebook.with_suffix(".html")
    if output.suffix.lower() == ".ipynb" or output.resolve() == notebook.resolve():
        raise InputError(f"The page would replace the notebook {output}. Give -o an .html name.")
    write_whole(output, page.render(executed, notebook.parent))
    click.echo(output.absolute())


@commands.command()
@click.argument("folder", metavar="RUN", type=PATH)
@click.option(
    "--format",
    "style",
    type=click.Choice(["table", "csv", "json", "markdown"], case_sensitive=False),
    default="table",
    show_default=True,
)
def show(folder: Path, style: str) -> None:
    """Print a stored run's table, without measuring."""
    from benchlib.report import tables

    stored = benchlib.load(folder)
    if style == "csv":
        click.echo(tables.as_csv(stored.table()).encode(), nl=False)
    elif style == "json":
        click.echo(tables.as_json(stored.table()))
    else:
        write = tables.as_text if style == "table" else tables.as_markdown
        click.echo(write(tables.readable(stored)))


@commands.command()
@click.argument("folder", metavar="DIR", type=PATH)
def init(folder: Path) -> None:
    """Copy the notebooks and configs into a folder. Overwrites nothing."""
    from benchlib.cli.starter import copy_starter

    written, kept = copy_starter(folder)
    for path in kept:
        click.echo(f"Kept {path}")
    click.echo(f"Wrote {len(written)} files to {folder}. There, try:")
    click.echo("  benchlib run params/convnets/quick.yaml")


def main() -> None:
    try:
        commands(prog_name="benchlib")
    except InputError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2)
