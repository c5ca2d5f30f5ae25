"""Checks a notebook's parameters before any timing, under plain papermill too."""

import os
import re
import shlex
import sys
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

from benchlib.errors import InputError
from benchlib.files import expand_user, from_project, new_report_folder
from benchlib.machine.quotas import default_threads, usable_cores
from benchlib.notebook import staleness
from benchlib.notebook.cells import find_parameters_cell, refuse_misspelt_names, respelled_names
from benchlib.notebook.values import as_argument, convert, means_none
from benchlib.results.manifest import NotebookFolder
from benchlib.spec.settings import NOTEBOOK_PRECISION, check_settings

# `benchlib run --only` puts its patterns into this environment variable, one on each line.
ONLY_VARIABLE = "BENCHLIB_ONLY"
# A dry run sets this variable in the notebook.
ONLY_LISTING = "_only_listing"

_COMMON_SETTINGS = ("device", "threads", "rounds", "seconds", "timeout", "seed")
# A notebook that uses `Parameters` may pass these itself, or mean something else by their names.
_OPTIONAL_SETTINGS = ("precision", "clock", "fresh_processes", "explain")
_ALL_SETTINGS = (*_COMMON_SETTINGS, *_OPTIONAL_SETTINGS, "out", "resume")
_SHARE = re.compile(r"\s*([\d.,]+\s*%|0?[.,]\d+)\s*")  # such as 1% or 0.01

Namespace = MutableMapping[str, Any]


class Parameters:
    """Converts the notebook's variables, in place, to the types that are given as keywords.

    `list[T]` takes one value or several. The settings that every notebook has (`out`, `device`,
    `threads`, `rounds`, `seconds`, `timeout`, `seed` and `resume`) need no type.
    `read_parameters` does the same, and takes the types from annotations.
    """

    _setting_names: tuple[str, ...] = _COMMON_SETTINGS

    def __init__(self, name: str, namespace: Namespace, /, **kinds: Any) -> None:
        self._name = name
        self._namespace = namespace
        self._kinds = kinds
        known = [*kinds, *self._setting_names, "out", "resume"]
        for given, meant in respelled_names(namespace.get("In", []), known).items():
            namespace[meant] = namespace[given]
        for parameter, kind in kinds.items():
            if parameter not in namespace:
                raise InputError(f"The parameters cell does not set {parameter!r}.")
            namespace[parameter] = convert(parameter, namespace[parameter], kind)
        namespace.update(self._check_settings())
        self._cells_run = len(namespace.get("In", []))
        self._checked = {name: as_argument(namespace[name]) for name in kinds}
        staleness.watch(namespace, known)
        self.last_command = ""

    @property
    def only_listing(self) -> bool:
        """True while the cases are only checked or listed, so slow preparations can be skipped."""
        return bool(self._namespace.get(ONLY_LISTING))

    def settings(self) -> dict[str, Any]:
        """Keywords for `measure`. Unless `out` is set, every call names a new folder."""
        self._refuse_stale_values()
        settings = self._check_settings()
        resume = convert("resume", self._namespace.get("resume", False), bool)
        out = self._namespace.get("out")
        if isinstance(out, bool) or not isinstance(out, str | int | Path | None):
            raise InputError(f"Bad value {out!r} for 'out': Input should be a folder's path.")
        if out in (None, ""):
            out = None if resume else new_report_folder(self._name)
        if patterns := os.environ.get(ONLY_VARIABLE):
            settings["only"] = patterns.splitlines()
        # In a user's notebook, `precision` may also mean a dtype, such as "bf16" or 16.
        precision = self._namespace.get("precision")
        if "precision" not in settings and _SHARE.fullmatch(str(precision)):
            settings[NOTEBOOK_PRECISION] = precision
        folder = None if out is None else NotebookFolder(out)
        if folder is not None:
            folder.command = self.last_command = self.command()
        return {**settings, "resume": resume, "out": folder}

    def command(self) -> str:
        """The shell command that measures the same again."""
        words = ["papermill", f"notebooks/{self._name}.ipynb", "out.ipynb"]
        for name in dict.fromkeys([*self._kinds, *self._setting_names]):
            value = self._namespace.get(name)
            if name == "threads" and name in self._namespace and means_none(value):
                value = default_threads(usable_cores())  # which another machine would not know
            if value is not None or name in self._kinds:
                words += ["-p", name, from_project(as_argument(_absolute(value)))]
        variables = "PYTHONPATH=notebooks " * _has_imported_a_neighbour()
        if patterns := os.environ.get(ONLY_VARIABLE):
            variables += f"{ONLY_VARIABLE}={shlex.quote(patterns)} "
        return variables + shlex.join(words)

    def _refuse_stale_values(self) -> None:
        """The cells between have then worked with values that were not converted or checked."""
        if not (declared := find_parameters_cell(self._namespace.get("In", [])[self._cells_run :])):
            return
        refuse_misspelt_names(declared, _ALL_SETTINGS)
        for name, before in self._checked.items():
            if as_argument(convert(name, self._namespace[name], self._kinds[name])) != before:
                raise InputError(
                    f"{name!r} has changed since it was checked. Run the cells again, from the "
                    "one after the parameters."
                )

    def _check_settings(self) -> dict[str, Any]:
        given = {n: self._namespace[n] for n in self._setting_names if n in self._namespace}
        if "threads" in self._kinds and isinstance(given["threads"], list):
            del given["threads"]  # the notebook makes it an axis
        checked = check_settings(**{k: v for k, v in given.items() if not means_none(v)})
        return {name: getattr(checked, name) for name in given}


class _DeclaredParameters(Parameters):
    """Also passes those of the optional settings that the parameters cell declares."""

    def __init__(
        self, name: str, namespace: Namespace, optional: list[str], /, **kinds: Any
    ) -> None:
        self._setting_names = (*_COMMON_SETTINGS, *optional)
        super().__init__(name, namespace, **kinds)


def read_parameters(name: str, namespace: Namespace) -> Parameters:
    """Converts each variable of the parameters cell, in place, to the type in its annotation.

    A line such as `batch: list[Count] = [1, 8]` declares a parameter. The settings that `measure`
    takes need no annotation. papermill only understands annotations made of names and brackets, so
    write `Optional[Count]`, and give a type such as `choice("a", "b")` a name.

    Args:
        name: The notebook's name, for its default folder and the command that repeats it.
        namespace: The notebook's `globals()`.
    """
    declared = find_parameters_cell(namespace.get("In", []))
    if declared is None:  # the notebook was exported as a script, which has no cells
        declared = dict.fromkeys(namespace) | namespace.get("__annotations__", {})
    else:
        refuse_misspelt_names(declared, _ALL_SETTINGS)
    kinds = {
        parameter: _evaluate(parameter, annotation, namespace)
        for parameter, annotation in declared.items()
        if annotation is not None
    }
    optional = [setting for setting in _OPTIONAL_SETTINGS if setting in declared]
    return _DeclaredParameters(name, namespace, optional, **kinds)


def _has_imported_a_neighbour() -> bool:
    """JupyterLab finds a module beside the notebook, and papermill does not."""
    modules = (module for name, module in sys.modules.copy().items() if "." not in name)
    files = (getattr(module, "__dict__", {}).get("__file__") or "" for module in modules)
    return any("notebooks" in Path(file).parts[-3:-1] for file in files)


def _absolute(value: Any) -> Any:
    """The command starts from the project's folder, and this notebook may run in another."""
    if isinstance(value, list):
        return list(map(_absolute, value))
    if isinstance(value, Path) or (
        isinstance(value, str) and re.fullmatch(r".+\.py:[\w.]+", value)
    ):
        return os.path.abspath(expand_user(value))  # noqa: PTH100  (it must not follow links)
    return value


def _evaluate(parameter: str, annotation: Any, namespace: Namespace) -> Any:
    try:
        while isinstance(annotation, str):  # twice if it was written in quotes
            annotation = eval(annotation, dict(namespace))
    except (NameError, AttributeError) as error:
        raise InputError(f"The type of {parameter!r} is unknown: {error}.") from None
    return annotation
