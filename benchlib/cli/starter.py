"""Copies the notebooks and their configs out of the package."""

import shutil
from pathlib import Path

from benchlib.spec.errors import InputError

_PACKAGE = Path(__file__).parents[1]


def copy_starter(target: Path) -> tuple[list[Path], list[Path]]:
    """The files that were written, and those that were already there and stay as they are."""
    # A wheel carries them inside the package; in a checkout they stand beside it.
    source = _PACKAGE / "starter" if (_PACKAGE / "starter").is_dir() else _PACKAGE.parent
    written, kept = [], []
    for file in sorted([*source.glob("notebooks/*.ipynb"), *source.glob("params/*/*.y*ml")]):
        copy = target / file.relative_to(source)
        if copy.exists() or copy.is_symlink():
            kept.append(copy)
            continue
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        except OSError as error:
            raise InputError(f"Can't write {copy}: {error.strerror}.") from None
        written.append(copy)
    return written, kept
