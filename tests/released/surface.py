"""Describes the public surface as JSON. For a new release, run it in that release's checkout:

python tests/released/surface.py > tests/released/COMMIT/surface.json
"""

import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import nbformat
import torch

import benchlib
from benchlib import cli

MODULES = ["", "arrays", "backends", "binary", "calibration", "flops", "models", "notebook"]
MODULES += ["own_model", "plots", "sparse", "spiking"]
# The notebooks use these, though no `__all__` lists them.
FURTHER_NAMES = {
    "binary.mnist": ["load", "train", "Digits"],
    "notebook.costs": ["cost_sentences", "usual_threads", "with_tails"],
    "notebook.crossover": ["costs", "findings", "support", "table"],
    "notebook.profiling": ["take_profile", "Profile"],
    "notebook.tuning": ["tune", "Tuning"],
}
# Users get these from benchlib and never construct them.
RETURNED_ONLY = {"Run", "Packed", "Digits", "Profile", "Tuning"}


def signature(function):
    """Each parameter's name, kind and default. Annotations are free to change."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return value.__name__ if callable(value) else repr(value)

    parameters = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name} {default(p.default)}" for p in parameters]


def members(cls):
    """The public methods and attributes that benchlib gives a class."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("benchlib"):
            found |= {
                name: signature(value) if inspect.isfunction(value) else None
                for name, value in vars(base).items()
                if not name.startswith("_")
            }
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return found | {field.name: None for field in fields if not field.name.startswith("_")}


def describe(path):
    value = pkgutil.resolve_name(path)
    if inspect.isfunction(value):
        return {path: signature(value)}
    if not inspect.isclass(value):
        return {path: list(map(str, value)) if isinstance(value, tuple) else None}
    is_constructed = value.__name__ not in RETURNED_ONLY and not issubclass(value, Exception)
    found = {path: signature(value) if is_constructed else None}
    return found | {f"{path}.{name}": facts for name, facts in members(value).items()}


def python_names():
    modules = {f"benchlib.{name}".rstrip("."): None for name in MODULES}
    modules |= {f"benchlib.{name}": names for name, names in FURTHER_NAMES.items()}
    found = {}
    for module, names in modules.items():
        for name in names or pkgutil.resolve_name(module).__all__:
            found |= describe(f"{module}:{name}")
    return found


def commands():
    return {
        name: [
            f"{flag} {option.nargs} {' '.join(getattr(option.type, 'choices', ()))}".strip()
            for option in command.params
            for flag in option.opts
        ]
        for name, command in cli.commands.commands.items()
    }


def notebook_parameters(root):
    found = {}
    for path in sorted(root.glob("notebooks/*.ipynb")):
        cells = nbformat.read(path, as_version=4).cells
        (cell,) = [cell for cell in cells if "parameters" in cell.metadata.get("tags", ())]
        defaults = {}
        exec(cell.source, defaults)
        found[path.stem] = {
            name: repr(value)
            for name, value in defaults.items()
            if not name.startswith("_") and name != "annotations"
        }
    return found


def measured():
    """The settings, attributes and columns of a run that fills every kind of column."""

    def setup(variant):
        x = torch.ones(4)
        step = torch.compile(torch.neg, backend="eager") if variant == "b" else torch.neg
        phases = {"first": lambda: step(x)}
        return benchlib.Workload(phases=phases, flops=1, bytes=1, items=1, traffic=1)

    options = {"rounds": 2, "seconds": 0.004, "threads": 1, "progress": False}
    cases = benchlib.grid(variant=["a", "b"])
    run = benchlib.measure(setup, cases, compare="variant", memory=True, ceilings=True, **options)
    return {
        "settings": list(run.manifest["settings"]),
        "manifest": list(run.manifest),
        "ceilings": list(members(type(run.ceilings[1]))),
        "comparison": list(members(type(benchlib.compare(int, int, **options)))),
        # Only a compiled variant that is clearly faster has this column.
        "table": [name for name in run.table() if name != "break_even_calls"],
        "samples": list(run.samples()),
    }


if __name__ == "__main__":
    surface = {
        "python": python_names(),
        "commands": commands(),
        "notebooks": notebook_parameters(Path.cwd()),
        "measured": measured(),
    }
    print(json.dumps(surface, indent=1, ensure_ascii=False))
