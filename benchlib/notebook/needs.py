"""Reads a text file that a notebook needs, with an error of one line if it is not there."""

from pathlib import Path

from benchlib.errors import InputError
from benchlib.files import decode_text, expand_user

MAX_TEXT_BYTES = 64 << 20  # a million prompts fit into this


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
