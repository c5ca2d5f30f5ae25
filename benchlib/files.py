"""Helpers for paths, text encodings, atomic writes and file digests."""

import contextlib
import functools
import hashlib
import os
import re
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from benchlib.errors import InputError

_COARSEST_FILE_TIME_S = 2  # within this time, a file can change twice and keep its time stamp


def expand_user(path: str | os.PathLike[Any]) -> Path:
    """Expand a leading `~`. Unlike Path.expanduser, this accepts a name such as `~draft`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def reports_folder() -> Path:
    """Return the `reports/` folder, which is next to `notebooks/`."""
    here = Path.cwd()
    return (here.parent if here.name == "notebooks" else here) / "reports"


def from_project(text: str, start: Path | None = None) -> str:
    """Make the paths in a text relative to the project, the folder that contains `notebooks/`."""
    here = start or Path.cwd()
    root = next((f for f in (here, *here.parents) if (f / "notebooks").is_dir()), here)
    if root == root.parent:
        return text
    # On Windows, the separator may be either slash, or two backslashes in a repr.
    slash = r"(?:/|\\\\?)" if os.sep == "\\" else "/"
    prefix = slash.join(map(re.escape, [root.anchor.rstrip(os.sep), *root.parts[1:], ""]))
    return re.sub(rf"(?<![\w/.]){prefix}", "", text)


def without_home(text: str) -> str:
    """Replace the user's home folder with `~`, because runs and reports are shared with others."""
    home = expand_user("~")
    if not home.is_absolute() or home == home.parent:
        return text
    for spelling in (str(home), home.as_posix(), repr(str(home))[1:-1]):
        text = re.sub(rf"(?<![\w/.]){re.escape(spelling)}(?![\w.-])", "~", text)
    return text


def new_report_folder(name: str = "") -> Path:
    """Return an unused path under `reports/`, named after the date, the time and `name`."""
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}".rstrip("-")
    folder = reports_folder() / stem
    copies = 1
    while folder.exists():
        copies += 1
        folder = folder.with_name(f"{stem}-{copies}")
    return folder


def subrun_settings(settings: Mapping[str, Any], name: str, **changes: Any) -> dict[str, Any]:
    """Return the settings for an extra run, stored in the subfolder `name` of the main run.

    `changes` override the main run's settings, and its `only` filter is dropped.
    """
    kept = {key: value for key, value in settings.items() if key != "only"}
    return kept | {"out": expand_user(settings["out"]).absolute() / name} | changes


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, and normalise line endings and no-break spaces."""
    from bs4 import UnicodeDammit  # imported here, so that measuring does not need it

    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").rstrip("\x1a")


def write_atomically(path: Path, text: str) -> None:
    """Write a file so that a kill or a full disk leaves either the old content or the new."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise InputError(f"Can't write {path}: {error.strerror}.") from None


def content_digest(path: Path) -> str:
    """Return a digest of a file's bytes, or of the names in a folder or matching `folder/*.ext`.

    The result is empty if the path can't be read.
    """
    with contextlib.suppress(OSError, ValueError):
        if path.is_dir() or path.name.startswith("*"):
            entries = path.iterdir() if path.is_dir() else path.parent.glob(path.name)
            names = sorted({entry.name for entry in entries} - {"__pycache__"})
            return hashlib.sha256(os.fsencode("/".join(names))).hexdigest()[:16]
        if path.is_file():
            status = path.stat()
            is_settled = time.time() - status.st_ctime > _COARSEST_FILE_TIME_S
            digest = _file_digest if is_settled else _file_digest.__wrapped__
            return digest(path.absolute(), status.st_ino, status.st_ctime_ns, status.st_mtime_ns)
    return ""


@functools.lru_cache(maxsize=4096)
def _file_digest(path: Path, *version: int) -> str:
    """Return a digest of the file. It is cached, because many cases may read one large file.

    `version` serves only as part of the cache's key, so that a changed file is read again.
    """
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:16]
