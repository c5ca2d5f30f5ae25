"""Reads the `.smtx` files of the Deep Learning Matrix Collection (DLMC).

Such a file has three lines: `rows, columns, nonzeros`; the CSR row offsets; the column indices.
It has no values, so every entry is 1.
"""

import re
from typing import Any

import numpy as np
import scipy.sparse

from benchlib.sparse.text import Malformed, check_shape

_SEPARATORS = str.maketrans(",;", "  ")
_HEADER = re.compile(r"\s*(\d{1,18})[,;\s]+(\d{1,18})[,;\s]+(\d{1,18})[,;\s]*")


def looks_like_smtx(text: str) -> bool:
    """Return whether the text starts with an `.smtx` header and the matching row offsets."""
    lines = text.lstrip().split("\n", 2)
    header = _HEADER.fullmatch(lines[0])
    if not header or len(lines) < 2:
        return False
    offsets = lines[1].translate(_SEPARATORS).split()
    # A line of three or fewer numbers could also belong to an edge list.
    return len(offsets) > 3 and len(offsets) == int(header[1]) + 1 and offsets[0] == "0"


def parse(text: str) -> Any:
    lines = [line for line in text.split("\n") if line.translate(_SEPARATORS).strip()]
    header = _HEADER.fullmatch(lines[0]) if lines else None
    if not header:
        raise Malformed("its first line must have three numbers: rows, columns, nonzeros")
    rows, columns, nonzeros = map(int, header.groups())
    check_shape(rows, columns)
    if len(lines) != (3 if nonzeros else 2):
        raise Malformed(f"it has {len(lines)} lines, and an .smtx file has three")
    offsets = _integers(lines[1], rows + 1, "row offsets")
    indices = _integers(lines[2] if nonzeros else "", nonzeros, "column indices")
    if offsets[0] != 0 or offsets[-1] != nonzeros or (np.diff(offsets) < 0).any():
        raise Malformed(f"its row offsets must rise from 0 to {nonzeros:,}")
    if ((indices < 0) | (indices >= columns)).any():
        raise Malformed(f"a column index lies outside its {columns:,} columns")
    return scipy.sparse.csr_array((np.ones(nonzeros), indices, offsets), shape=(rows, columns))


def _integers(line: str, expected: int, what: str) -> Any:
    try:
        values = np.array(line.translate(_SEPARATORS).split(), dtype=np.int64)
    except (ValueError, OverflowError):
        raise Malformed(f"its {what} must be whole numbers") from None
    if len(values) != expected:
        raise Malformed(f"it has {len(values):,} {what}, and its first line implies {expected:,}")
    return values
