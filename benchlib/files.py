"""Paths, text and safe writing: what every part of benchlib needs for its files."""

import contextlib
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from benchlib.errors import InputError


def expand_user(path: str | os.PathLike[Any]) -> Path:
    """Replaces a leading `~`. Path.expanduser would raise for a name such as `~draft`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def reports_folder() -> Path:
    """`reports/`, which stands beside `notebooks/`."""
    here = Path.cwd()
    return (here.parent if here.name == "notebooks" else here) / "reports"


def from_project(text: str, start: Path | None = None) -> str:
    """Writes the paths in a text as from the folder that has `notebooks/`, where they lie in it."""
    here = start or Path.cwd()
    root = next((f for f in (here, *here.parents) if (f / "notebooks").is_dir()), here)
    return text if root == root.parent else re.sub(rf"(?<![\w/.]){re.escape(f'{root}/')}", "", text)


def new_report_folder(name: str = "") -> Path:
    """An unused name under `reports/`, made of the date, the time and `name`."""
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}".rstrip("-")
    folder, copies = reports_folder() / stem, 1
    while folder.exists():
        copies += 1
        folder = folder.with_name(f"{stem}-{copies}")
    return folder


def decode_text(data: bytes) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows-1252, with plain spaces and line feeds."""
    from bs4 import UnicodeDammit  # imported here, so that the workers don't need it

    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").rstrip("\x1a")


def write_atomically(path: Path, text: str) -> None:
    """A kill or a full disk leaves the old file or the new one, and never a part of it."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise InputError(f"Can't write {path}: {error.strerror}.") from None
