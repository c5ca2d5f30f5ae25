"""Converts a parameter's value from how people type it, and back into a command's argument."""

import os
import re
import types
import typing
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from benchlib.errors import InputError
from benchlib.files import expand_user
from benchlib.spec.settings import bad_value


def means_none(value: Any) -> bool:
    words = ("", "none", "null", "auto")
    return value is None or (isinstance(value, str) and value.strip().lower() in words)


def convert(name: str, value: Any, kind: Any) -> Any:
    """Convert a value to that type. `list[T]` takes one value or several, and drops repeats."""
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    options = typing.get_args(kind) if is_union else [kind]
    if type(None) in options and means_none(value):
        return None
    is_list = any(typing.get_origin(option) is list for option in options)
    if list[Path] in options:
        value = _split_paths(value)
    if is_list:
        value = _split_values(name, value)
        if not value:
            raise InputError(f"{name!r} needs at least one value.")
    try:
        converted = TypeAdapter(kind).validate_python(
            value.strip() if isinstance(value, str) else value
        )
    except ValidationError as error:
        raise bad_value(name, error) from None
    if not is_list:
        return converted
    # A set could not hold items that are lists or dicts.
    return [item for index, item in enumerate(converted) if item not in converted[:index]]


def _split_values(name: str, value: Any) -> list[Any]:
    """Return the values in 32, "1,32", "1; 32", "1 32" or "[1, 32]". Quotes keep a value whole."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple | range) else [value]
    text = value.strip()
    if re.search(r"\d,0\d", text):  # such as 1,024
        raise InputError(
            f"Bad value {value!r} for {name!r}: a comma separates values. "
            "Write each number without separators."
        )
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    text = re.sub(r"(?<=\d)\s+([x×])\s+(?=\d)", r"\1", text)  # 240 x 320 is one value
    values: list[str] = []
    # An unquoted part ends at a comma, a semicolon or the next quoted value.
    pattern = r"""'([^']*)'|"([^"]*)"|([^\s,;][^,;]*?(?=\s+['"]|[,;]|$))"""
    for single, double, unquoted in re.findall(pattern, text):
        values += _split_at_blanks(unquoted.strip()) if unquoted else [single or double]
    return values


def _split_at_blanks(text: str) -> list[str]:
    """Split the text at spaces, unless it is one path such as "my models/net.py:build"."""
    words = text.split()
    if len(words) > 1 and text.count(".py:") == 1 and ".py:" in words[-1]:
        long_path, short_path = text.rpartition(":")[0], words[-1].rpartition(":")[0]
        is_one_path = _exists(long_path) or not _exists(short_path)
    else:
        is_one_path = len(words) > 1 and _exists(text)
    return [text] if is_one_path else words


def _exists(path: str) -> bool:
    return os.path.exists(expand_user(path))  # noqa: PTH110  (Path.exists raises for a long name)


def _split_paths(value: Any) -> list[Any]:
    """Return the absolute paths in a value.

    Commas and semicolons separate paths, unless the whole text is the name of a file.
    """
    if isinstance(value, str):
        text = value.strip()
        if _exists(text):
            parts = [text]
        else:
            listed = text[1:-1] if text.startswith("[") and text.endswith("]") else text
            matches = re.findall(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,;]+))""", listed)
            parts = ["".join(groups).strip() for groups in matches]
        value = [part for part in parts if part]
    items = value if isinstance(value, list | tuple) else [value]
    return [expand_user(i).absolute() if isinstance(i, str | Path) else i for i in items]


def as_argument(value: Any) -> str:
    """Return text that `convert` reads back as the same value."""
    if not isinstance(value, list):
        return getattr(value, "__name__", None) or str(value).partition("\n")[0]
    items = [as_argument(item) if callable(item) else str(item) for item in value]
    needs_quotes = not items or any(re.search(r"[\s,;]", item) for item in items)
    return repr(items) if needs_quotes else ",".join(items)


def by_name(paths: list[Path] | None) -> dict[str, Path]:
    """Return the paths keyed by file name, or by the whole path where two files share a name."""
    names = [path.name for path in paths or ()]
    return {path.name if names.count(path.name) == 1 else str(path): path for path in paths or ()}
