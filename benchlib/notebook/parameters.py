"""Checks a notebook's parameters before any timing, and records the values that were measured."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

from benchlib.errors import InputError
from benchlib.files import expand_user, from_project, new_report_folder, without_home
from benchlib.machine.quotas import default_threads, usable_cores
from benchlib.notebook import cells
from benchlib.notebook.values import as_argument, convert, means_none
from benchlib.results.manifest import NotebookFolder
from benchlib.spec.cases import label
from benchlib.spec.settings import Settings, check_settings

# `benchlib run --only` puts its patterns into this environment variable, one on each line.
ONLY_VARIABLE = "BENCHLIB_ONLY"
# A dry run sets this variable in the notebook.
ONLY_LISTING = "_only_listing"
# This variable of the notebook holds the values of each call of `read_parameters` so far.
_READINGS = "_parameter_readings"

# These are passed to `measure` wherever the notebook sets them.
_COMMON_SETTINGS = ("device", "threads", "rounds", "seconds", "timeout", "seed")
# These are passed if the parameters cell sets them. Any other setting is passed only if it has no
# type there, since the notebook itself passes a parameter such as `memory: bool`.
_DECLARED_SETTINGS = ("precision", "clock", "fresh_processes", "explain")
_MEASURE_SETTINGS = [name for name in Settings.model_fields if name != "compare"]
_ALL_SETTINGS = (*_MEASURE_SETTINGS, "out", "resume")

Namespace = MutableMapping[str, Any]
Cases = Sequence[Mapping[str, Any]]


def read_parameters(name: str, namespace: Namespace) -> "NotebookParameters":
    """Convert each variable of the parameters cell, in place, to the type in its annotation.

    A line such as `batch: list[Count] = [1, 8]` declares a parameter. A line without a type must be
    one of the settings of `measure`. papermill only understands annotations made of names and
    brackets, so write `Optional[Count]`, and give a type such as `choice("a", "b")` a name.

    Args:
        name: The notebook's name, for its default folder and the command that repeats it.
        namespace: The notebook's `globals()`.

    Returns:
        An object whose `settings()` gives the keyword arguments for `measure`.
    """
    return NotebookParameters(name, namespace)


class NotebookParameters:
    """The checked parameters of a notebook."""

    def __init__(self, name: str, namespace: Namespace) -> None:
        self._name, self._namespace = name, namespace
        self._history: list[str] = namespace.get("In", [])
        self._readings: list[dict[str, Any]] = namespace.setdefault(_READINGS, [])
        self._read_declarations()
        known = [*self._types, *self._setting_names, "out", "resume"]
        for given, meant in cells.respelled_names(self._history, known).items():
            namespace[meant] = namespace[given]
        self._values = {parameter: self._present_value(parameter) for parameter in self._types}
        self._readings.append(self._values)
        namespace.update({name: _copied(value) for name, value in self._values.items()})
        namespace.update(self._checked_settings())

    @property
    def only_listing(self) -> bool:
        """True while the cases are only checked or listed, so slow preparations can be skipped."""
        return bool(self._namespace.get(ONLY_LISTING))

    def settings(self) -> dict[str, Any]:
        """Return the keyword arguments for `measure`.

        Unless `out` is set, each call names a new folder.
        """
        self._read_declarations()  # the cell may have been edited since
        settings = self._checked_settings()
        resume = convert("resume", self._namespace.get("resume", False), bool)
        out = self._namespace.get("out")
        if isinstance(out, bool) or not isinstance(out, str | int | Path | None):
            raise InputError(f"Bad value {out!r} for 'out': Input should be a folder's path.")
        if out in (None, ""):
            out = None if resume else new_report_folder(self._name)
        if patterns := os.environ.get(ONLY_VARIABLE):
            settings["only"] = patterns.splitlines()
        folder = None
        if out is not None:
            folder = NotebookFolder(out)
            folder.command_for = self.command
        return {**settings, "resume": resume, "out": folder}

    def command(self, cases: Cases = ()) -> str:
        """Return the shell command that measures these cases again."""
        words = ["papermill", f"notebooks/{self._name}.ipynb", "out.ipynb"]
        values = {name: self._measured_value(name, cases) for name in self._types}
        for name in self._setting_names:
            value = self._namespace.get(name)
            if name == "threads" and name in self._namespace and means_none(value):
                value = default_threads(usable_cores())  # another machine has another default
            if value is not None and not isinstance(value, list):
                values[name] = value
        for name, value in values.items():
            words += ["-p", name, without_home(from_project(as_argument(_absolute(value))))]
        variables = "PYTHONPATH=notebooks " if _has_imported_from_notebooks() else ""
        if patterns := os.environ.get(ONLY_VARIABLE):
            variables += f"{ONLY_VARIABLE}={shlex.quote(patterns)} "
        return variables + shlex.join(words)

    def _read_declarations(self) -> None:
        declared = cells.find_parameters_cell(self._history, _ALL_SETTINGS)
        if declared is None:  # as in a notebook that was exported as a script
            annotations = self._namespace.get("__annotations__", {})
            declared = dict.fromkeys(self._namespace.keys() & _DECLARED_SETTINGS) | annotations
        else:
            cells.refuse_unknown_names(declared, _ALL_SETTINGS)
            self._forget_removed_parameters(declared)
        self._types = {
            parameter: _evaluate(parameter, annotation, self._namespace)
            for parameter, annotation in declared.items()
            if annotation is not None
        }
        untyped = declared.keys() - self._types.keys()
        passed = {*_COMMON_SETTINGS, *(declared.keys() & _DECLARED_SETTINGS), *untyped}
        self._setting_names = [name for name in _MEASURE_SETTINGS if name in passed]

    def _forget_removed_parameters(self, declared: cells.Declarations) -> None:
        """Delete the variables of parameters that were removed from the cell, and raise an error.

        Otherwise the kernel would keep them, and their old values would be measured.
        """
        earlier = self._readings[-1] if self._readings else {}
        removed = [name for name in earlier if name not in declared and name in self._namespace]
        for name in removed:
            del self._namespace[name]
        if removed:
            added = [name for name in declared if declared[name] and name not in earlier]
            hint = f" It sets {added[0]!r} instead." if added else ""
            self._readings.append({name: earlier[name] for name in earlier if name not in removed})
            raise InputError(
                f"The parameters cell no longer sets {removed[0]!r}.{hint} If you have removed it "
                "on purpose, run this cell again."
            )

    def _present_value(self, name: str) -> Any:
        if name not in self._namespace:
            raise InputError(f"The parameter {name!r} has no value. Give it one in its cell.")
        return convert(name, self._namespace[name], self._types[name])

    def _measured_value(self, name: str, cases: Cases) -> Any:
        """Return the value of a parameter that `measure` has used.

        In a live notebook, a variable may have changed after the cases were made from it. So a list
        that matches one of the cases' axes takes precedence, even if it is an older value.
        """
        if name not in self._values or cells.uses_latest_value(self._history, name):
            value = self._present_value(name)
        else:
            value = self._values[name]
        axis_names = {axis for case in cases for axis in case}
        axes = [{str(case[axis]) for case in cases if axis in case} for axis in axis_names]
        older = [reading.get(name) for reading in reversed(self._readings)]
        for version in (value, self._namespace.get(name), *older):
            if isinstance(version, list) and {str(label(item)) for item in version} in axes:
                return version
        # If a list was changed in place, only the cases still hold the values that were used.
        is_edited = len(self._readings) > 1 or value != self._values.get(name)
        own_axis = [case[name] for case in cases if name in case]
        is_numeric = own_axis and all(isinstance(item, int | float) for item in own_axis)
        if is_edited and is_numeric and isinstance(value, list):
            return list(dict.fromkeys(own_axis))
        return value

    def _checked_settings(self) -> dict[str, Any]:
        given = {n: self._namespace[n] for n in self._setting_names if n in self._namespace}
        if "threads" in self._types and isinstance(given.get("threads"), list):
            del given["threads"]  # the notebook makes it an axis
        checked = check_settings(**{k: v for k, v in given.items() if not means_none(v)})
        return {name: getattr(checked, name) for name in given}


def _copied(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value


def _has_imported_from_notebooks() -> bool:
    """Return whether a module from the notebooks' folder has been imported.

    JupyterLab finds such modules by itself, but papermill needs PYTHONPATH.
    """
    modules = (module for name, module in sys.modules.copy().items() if "." not in name)
    files = (getattr(module, "__dict__", {}).get("__file__") or "" for module in modules)
    return any("notebooks" in Path(file).parts[-3:-1] for file in files)


def _absolute(value: Any) -> Any:
    """Make the paths in a value absolute.

    The printed command starts from the project's folder, and this notebook may run in another.
    """
    if isinstance(value, list):
        return list(map(_absolute, value))
    names_function = isinstance(value, str) and re.fullmatch(r".+\.py:[\w.]+", value)
    if isinstance(value, Path) or names_function:
        return os.path.abspath(expand_user(value))  # noqa: PTH100  (it must not follow links)
    return value


def _evaluate(parameter: str, annotation: Any, namespace: Namespace) -> Any:
    try:
        while isinstance(annotation, str):  # twice if it was written in quotes
            annotation = eval(annotation, dict(namespace))
    except (NameError, AttributeError) as error:
        raise InputError(f"The type of {parameter!r} is unknown: {error}.") from None
    return annotation
