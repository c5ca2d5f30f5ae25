"""Config files: flat YAML of parameters, each belonging to one notebook."""

import datetime
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from benchlib.notebook.parameters import assigned_names, spelling
from benchlib.report.page import read_notebook
from benchlib.spec.encoding import decoded
from benchlib.spec.errors import InputError
from benchlib.spec.paths import expanded

MAX_BYTES = 1 << 20
_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Config:
    path: Path
    notebook: Path
    parameters: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.notebook.stem}/{self.path.stem}"


def expand(paths: list[Path]) -> list[Path]:
    """A folder stands for the configs in it."""
    files = []
    for path in paths:
        inside = sorted(p for p in path.rglob("*") if p.suffix.lower() in _SUFFIXES)
        if path.is_dir() and not inside:
            raise InputError(f"{path} holds no .yaml file.")
        files += inside if path.is_dir() else [path]
    return list(dict.fromkeys(file.absolute() for file in files))


def load_config(path: Path, notebook: Path | None, overrides: list[tuple[str, str]]) -> Config:
    values = read_values(path)
    notebook = (notebook or _notebook_of(path)).absolute()
    cells = [c for c in read_notebook(notebook).cells if "parameters" in c.metadata.tags]
    known = [name for cell in cells for name in assigned_names(cell.source)]
    if "out" not in known:
        raise InputError(f"{notebook} needs a cell tagged 'parameters' that sets `out`.")
    try:
        parameters = {spelling(name, known): value for name, value in values.items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if len(parameters) < len(values):
        raise InputError(f"{path} gives one parameter twice, in different spellings.")
    parameters |= {spelling(name, known): _argument(name, text) for name, text in overrides}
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
    """A `-p` value, typed as papermill types it."""
    if text in ("True", "False", "None"):
        return {"True": True, "False": False, "None": None}[text]
    if name == "out":
        return str(Path(text).absolute())
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    # The notebook runs in its config's folder, but a typed path starts from here.
    return re.sub(r"[^,]+", lambda part: _absolute(part[0]), text)


def _absolute(text: str) -> str:
    if named := re.fullmatch(r"(.+\.py)(:[\w.]+)", text.strip()):
        return f"{expanded(named[1]).absolute()}{named[2]}"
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
    # YAML forbids tabs where editors put them.
    text = decoded(data).expandtabs(4)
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
    """Reads the event stream, so that deep nesting is refused before anything is built."""
    depth, entries, names = 0, 0, set()
    for event in yaml.parse(text, yaml.SafeLoader):
        problem = None
        if isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.NodeEvent):
            if depth == 1:
                entries += 1
                if entries % 2 and isinstance(event, yaml.ScalarEvent):
                    problem = f"{event.value!r} is given twice" if event.value in names else None
                    names.add(event.value)
            opens = isinstance(event, yaml.CollectionStartEvent)
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            if (depth > 1 and not isinstance(event, yaml.ScalarEvent)) or (depth and is_mapping):
                problem = "a config is flat: each value is a scalar or a list of scalars"
            bare = isinstance(event, yaml.ScalarEvent) and event.style is None and event.value
            if bare and re.fullmatch(r"0\d+", bare):
                problem = f"YAML would read {bare} as octal; drop the leading zeros"
            depth += opens
        if problem:
            mark: Any = event.start_mark
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
