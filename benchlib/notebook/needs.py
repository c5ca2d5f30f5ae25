"""Reads a text file that a notebook needs, with a one-line error if that fails."""

from pathlib import Path

from benchlib.errors import InputError
from benchlib.files import decode_text, expand_user

MAX_TEXT_BYTES = 64 << 20  # a million prompts fit into this


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of a text file, without surrounding whitespace."""
    try:
        with expand_user(path).open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} exceeds the limit of {MAX_TEXT_BYTES >> 20} MiB.")
    text = decode_text(data)
    if "\0" in text:
        raise InputError(f"{path} is not a text file.")
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty.")
    return lines
