"""Reads config files. A config is a flat YAML file of parameters for one notebook."""

import datetime
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml

from benchlib.errors import InputError
from benchlib.files import decode_text, expand_user
from benchlib.notebook.cells import declarations, match_name
from benchlib.report.page import read_notebook

MAX_BYTES = 1 << 20  # a real config has a few lines
_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Config:
    path: Path
    notebook: Path
    parameters: dict[str, Any]
    given_name: str = ""

    @property
    def name(self) -> str:
        return self.given_name or f"{self.notebook.stem}/{self.path.stem}"


def find_configs(paths: list[Path]) -> list[Path]:
    """Return the absolute paths of the configs, replacing each folder by the configs in it."""
    files = []
    for path in paths:
        files += _configs_in(path) if path.is_dir() else [path]
    return list(dict.fromkeys(file.absolute() for file in files))


def _configs_in(folder: Path) -> list[Path]:
    """Return the YAML files, except hidden ones such as JupyterLab's in `.ipynb_checkpoints`."""
    configs = []
    for file in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if file.suffix.lower() in _SUFFIXES and not is_hidden:
            configs.append(file)
    if not configs:
        raise InputError(f"{folder} holds no .yaml file.")
    return configs


def load_config(path: Path, notebook: Path | None, overrides: list[tuple[str, str]]) -> Config:
    """Load a config, and match its names to the notebook's parameters.

    If `notebook` is None, the name of the config's folder selects it. `overrides` are the `-p`
    arguments.
    """
    values = read_values(path)
    notebook = (notebook or _notebook_of(path)).absolute()
    cells = [c for c in read_notebook(notebook).cells if "parameters" in c.metadata.tags]
    known = [name for cell in cells for name in declarations(cell.source)]
    if "out" not in known:
        raise InputError(f"{notebook} needs a cell tagged 'parameters' that sets `out`.")
    try:
        parameters = {match_name(name, known): value for name, value in values.items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if len(parameters) < len(values):
        raise InputError(f"{path} gives one parameter twice, in different spellings.")
    parameters |= {match_name(name, known): _argument(name, text) for name, text in overrides}
    return Config(path, notebook, parameters)


def _notebook_of(config: Path) -> Path:
    name = f"{config.resolve().parent.name}.ipynb"
    for root in (*config.resolve().parents, Path.cwd()):
        if (root / "notebooks" / name).is_file():
            return root / "notebooks" / name
    raise InputError(
        f"{config} belongs to no notebook: there is no notebooks/{name}. "
        "Move it to params/NOTEBOOK/, or pass --notebook."
    )


def _argument(name: str, text: str) -> Any:
    """Convert a `-p` value as papermill would."""
    if text in ("True", "False", "None"):
        return {"True": True, "False": False, "None": None}[text]
    if name.lower() == "out":
        return str(Path(text).absolute())
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    # The notebook runs in its config's folder, but the user typed paths relative to their own.
    return re.sub(r"[^,]+", lambda part: _absolute(part[0]), text)


def _absolute(text: str) -> str:
    """Return the text as an absolute path if it names a file, and otherwise unchanged."""
    if named := re.fullmatch(r"(.+\.py)(:[\w.]+)", text.strip()):
        return f"{expand_user(named[1]).absolute()}{named[2]}"
    try:
        is_path = bool(re.search(r"[./]", text)) and Path(text.strip()).exists()
    except (OSError, ValueError):
        is_path = False
    return str(Path(text.strip()).absolute()) if is_path else text


def read_values(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than a config's limit of 1 MiB.")
    # Editors put tabs where YAML forbids them.
    text = decode_text(data).expandtabs(4)
    try:
        _check_flat(text)
        values = yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise InputError(f"{where}: {cause}.") from None
    if not isinstance(values, dict):
        raise InputError(
            f"{path} must hold lines such as `batch: 32`, with a space after the colon."
        )
    return {str(k): str(v) if isinstance(v, datetime.date) else v for k, v in values.items()}


def _check_flat(text: str) -> None:
    """Raise an error if the config is nested, repeats a key, or has a number that YAML misreads.

    This reads YAML's event stream, so that deep nesting is refused before anything is built.
    """
    depth = 0  # 1 inside the top mapping, and 2 inside a list
    top_level_nodes = 0
    keys: set[str] = set()
    key = ""
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if not isinstance(event, yaml.NodeEvent):
            continue
        is_key = depth == 1 and top_level_nodes % 2 == 0  # keys and values alternate
        if depth == 1:
            top_level_nodes += 1
        if isinstance(event, yaml.ScalarEvent):
            is_unquoted = event.style is None
            if is_unquoted and re.fullmatch(r"0\d+", event.value):
                _refuse(event, f"YAML would read {event.value} as octal; drop the leading zeros")
            if is_unquoted and re.fullmatch(r"[-+]?\d[\d_]*(:[0-5]?\d)+(\.[\d_]*)?", event.value):
                _refuse(event, f"YAML would read {event.value} for {key!r} in base 60; use a list")
            if is_key:
                key = event.value
                if key in keys:
                    _refuse(event, f"{key!r} is given twice")
                keys.add(key)
        elif depth > 1 or (depth == 1 and isinstance(event, yaml.MappingStartEvent)):
            _refuse(event, "a config must be flat, so each value is a scalar or a list of scalars")
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1


def _refuse(event: Any, problem: str) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
