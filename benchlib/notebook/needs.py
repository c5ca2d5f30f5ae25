"""What a notebook needs from outside, with an error of one line if it is not there."""

import importlib
import warnings
from pathlib import Path
from types import ModuleType

from benchlib.errors import InputError
from benchlib.files import decode_text, expand_user

MAX_TEXT_BYTES = 64 << 20  # a million prompts fit into this


def require(package: str) -> ModuleType:
    """Imports an optional package."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's, without ipywidgets
            return importlib.import_module(package)
    except ImportError:
        raise InputError(f"This notebook needs {package}. Run: pip install {package}") from None


def read_lines(path: Path) -> list[str]:
    """The lines of a text file that are not empty."""
    try:
        with expand_user(path).open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} exceeds the limit of {MAX_TEXT_BYTES >> 20} MiB.")
    if "\0" in (text := decode_text(data)):
        raise InputError(f"{path} is no text file.")
    if not (lines := [line.strip() for line in text.split("\n") if line.strip()]):
        raise InputError(f"{path} is empty.")
    return lines
