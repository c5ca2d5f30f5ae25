"""Checks a notebook's parameters before any timing, under plain papermill too."""

import ast
import os
import re
import shlex
import types
import typing
from collections.abc import Iterator, Mapping, MutableMapping
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from benchlib.spec.errors import InputError, suggestion
from benchlib.spec.paths import expanded
from benchlib.spec.settings import checked_settings, problem

_SETTINGS = ("device", "threads", "rounds", "seconds", "timeout", "seed")
_INJECTED = "# Parameters\n"  # how papermill's cell begins
ONLY = "BENCHLIB_ONLY"  # the patterns of `benchlib run --only`, one a line
_NOTHING = ("", "none", "null", "auto")


class Parameters:
    """Converts the notebook's variables, in place, to the types given as keywords.

    `list[T]` takes one value or several. The settings that every notebook has (`out`, `device`,
    `threads`, `rounds`, `seconds`, `timeout`, `seed` and `resume`) need no declaring.
    """

    def __init__(self, name: str, namespace: MutableMapping[str, Any], /, **kinds: Any) -> None:
        self._name = name
        self._namespace = namespace
        self._kinds = kinds
        known = [*kinds, *_SETTINGS, "out", "resume"]
        for given, meant in _misspelt(namespace.get("In", []), known).items():
            namespace[meant] = namespace[given]
        for parameter, kind in kinds.items():
            if parameter not in namespace:
                raise InputError(f"The parameters cell does not set {parameter!r}.")
            namespace[parameter] = convert(parameter, namespace[parameter], kind)
        namespace.update(self._checked_settings())

    @property
    def only_listing(self) -> bool:
        """True while the cases are checked or listed: a dear preparation can then be skipped."""
        return bool(self._namespace.get("_only_listing"))

    def settings(self) -> dict[str, Any]:
        """Keywords for `measure`. Unless `out` is set, every call names a new folder."""
        settings = self._checked_settings()
        resume = convert("resume", self._namespace.get("resume", False), bool)
        out = self._namespace.get("out")
        if isinstance(out, bool) or not isinstance(out, str | int | Path | None):
            raise InputError(f"Bad value {out!r} for 'out': Input should be a folder's path.")
        if out in (None, ""):
            out = None if resume else new_folder(self._name)
        if patterns := os.environ.get(ONLY):
            settings["only"] = patterns.splitlines()
        return {**settings, "resume": resume, "out": out if out is None else str(out)}

    def command(self) -> str:
        """The shell command that measures the same again."""
        words = ["papermill", f"notebooks/{self._name}.ipynb", "out.ipynb"]
        for name in dict.fromkeys([*self._kinds, *_SETTINGS]):
            value = self._namespace.get(name)
            if value is not None or name in self._kinds:
                words += ["-p", name, _as_argument(value)]
        patterns = os.environ.get(ONLY)
        return (f"{ONLY}={shlex.quote(patterns)} " if patterns else "") + shlex.join(words)

    def _checked_settings(self) -> dict[str, Any]:
        given = {name: self._namespace[name] for name in _SETTINGS if name in self._namespace}
        if "threads" in self._kinds and isinstance(given["threads"], list):
            del given["threads"]  # the notebook makes it an axis
        checked = checked_settings(**{k: v for k, v in given.items() if not _is_nothing(v)})
        return {name: getattr(checked, name) for name in given}


def new_folder(name: str = "") -> Path:
    """An unused name under `reports/`, which stands beside `notebooks/`."""
    here = Path.cwd()
    reports = (here.parent if here.name == "notebooks" else here) / "reports"
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}".rstrip("-")
    folder, copies = reports / stem, 1
    while folder.exists():
        copies += 1
        folder = reports / f"{stem}-{copies}"
    return folder


def _as_argument(value: Any) -> str:
    if not isinstance(value, list):
        return getattr(value, "__name__", None) or str(value).partition("\n")[0]
    items = [str(item) for item in value]
    return (
        repr(items) if not items or any(re.search(r"[\s,;]", i) for i in items) else ",".join(items)
    )


def _is_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _NOTHING)


def convert(name: str, value: Any, kind: Any) -> Any:
    """The value as that type, or an error that names the parameter."""
    options = (
        typing.get_args(kind)
        if typing.get_origin(kind) in (typing.Union, types.UnionType)
        else [kind]
    )
    if type(None) in options and _is_nothing(value):
        return None
    several = any(typing.get_origin(option) is list for option in options)
    if list[Path] in options:
        value = _paths(value)
    if several and not (value := _several(name, value)):
        raise InputError(f"{name!r} needs at least one value.")
    try:
        converted = TypeAdapter(kind).validate_python(
            value.strip() if isinstance(value, str) else value
        )
    except ValidationError as error:
        raise InputError(problem(name, error)) from None
    return list(dict.fromkeys(converted)) if several else converted


def _several(name: str, value: Any) -> list[Any]:
    """32, "1,32", "1; 32", "1 32" and "[1, 32]" all work. Quotes keep a value whole."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple | range) else [value]
    text = value.strip()
    if re.search(r"\d,0\d", text):
        raise InputError(
            f"Bad value {value!r} for {name!r}: a comma separates values. "
            "Write each number without separators."
        )
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    text = re.sub(r"(?<=\d)\s+([x×])\s+(?=\d)", r"\1", text)
    return ["".join(parts) for parts in re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,;]+)""", text)]


def _paths(value: Any) -> Any:
    """Only commas part paths, since they may hold blanks; and not if the whole is a file's name."""
    if isinstance(value, str):
        text = value.strip()
        if os.path.exists(text):  # noqa: PTH110  (Path.exists raises for a name that is too long)
            parts = [text]
        else:
            listed = text[1:-1] if text[:1] + text[-1:] == "[]" else text
            found = re.findall(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,;]+))""", listed)
            parts = ["".join(groups).strip() for groups in found]
        value = [part for part in parts if part]
    items = value if isinstance(value, list | tuple) else [value]
    return [expanded(i).absolute() if isinstance(i, str | Path) else i for i in items]


def by_name(paths: list[Path] | None) -> dict[str, Path]:
    """Each file under its name, or under its whole path where two names are the same."""
    names = [path.name for path in paths or ()]
    return {path.name if names.count(path.name) == 1 else str(path): path for path in paths or ()}


def assigned_names(source: str) -> Iterator[str]:
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return
    for statement in statements:
        targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
        yield from (target.id for target in targets if isinstance(target, ast.Name))


def spelling(given: str, known: Mapping[str, Any] | list[str]) -> str:
    """The parameter that this name means, whatever its letter case and hyphens."""
    if given in known:
        return given
    for name in known:
        if name.lower() == given.strip().lower().replace("-", "_"):
            return name
    raise InputError(f"There is no parameter {given!r}. {suggestion(given, known)}")


def _misspelt(cells: list[str], declared: list[str]) -> dict[str, str]:
    """papermill only warns of an unknown name, but its cell is in IPython's history."""
    injected = [i for i, cell in enumerate(cells) if cell.startswith(_INJECTED)]
    if not injected:
        return {}
    earlier = [name for cell in cells[: injected[-1]] for name in assigned_names(cell)]
    given = list(assigned_names(cells[injected[-1]]))
    # The notebook's own cell may bear that heading too; it is the one that sets every default.
    if set(earlier) & set(declared) <= set(given):
        return {}
    known = [*declared, *earlier]
    meant = {name: spelling(name, known) for name in given if name not in known}
    for name, right in meant.items():
        if right in given:
            raise InputError(f"The parameter {right!r} is given twice, once as {name!r}.")
    return meant
