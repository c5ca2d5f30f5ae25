"""The notebooks and configs that come with the package."""

import shutil
from pathlib import Path

from benchlib.errors import InputError

_PACKAGE = Path(__file__).parent


def starter_folder() -> Path:
    """Return the folder that holds the shipped `notebooks/` and `params/`.

    In a wheel, it is inside the package. In a checkout, it is the repository's root.
    """
    return _PACKAGE / "starter" if (_PACKAGE / "starter").is_dir() else _PACKAGE.parent


def shipped(name: str) -> Path:
    """Return the user's copy of a file such as "params/lstm/quick.yaml", or else the package's."""
    copies = (root / name for root in (Path.cwd(), *Path.cwd().parents))
    return next((path for path in copies if path.exists()), starter_folder() / name)


def copy_starter(target: Path) -> tuple[list[Path], list[Path]]:
    """Copy the shipped notebooks and configs into `target`, without overwriting any file.

    Return the files that were written, and the files that already existed.
    """
    source = starter_folder()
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
