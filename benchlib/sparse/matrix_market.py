"""Reads Matrix Market files. SciPy's reader would read "1,5" as 1, and ignore extra fields."""

import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from benchlib.sparse.text import Malformed, check_shape, number

# How many numbers make one value of each kind.
_FIELDS = {"real": 1, "double": 1, "integer": 1, "unsigned-integer": 1, "complex": 2, "pattern": 0}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")

Table = NDArray[Any]


def is_matrix_market(text: str) -> bool:
    return re.match(r"""[\s"]*%+\s*MatrixMarket""", text[:1000], re.IGNORECASE) is not None


def _split(line: str, expected: int) -> list[str]:
    fields = line.partition("%")[0].replace(";", " ").replace('"', " ").split()
    # A comma is a separator only if splitting at spaces gives the wrong number of fields.
    if len(fields) == expected and not any(field.endswith(",") for field in fields):
        return fields
    return " ".join(fields).replace(",", " ").split()


def _content(lines: io.StringIO, start: int, expected: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the fields of each line that is neither empty nor a comment."""
    for line_number, line in enumerate(lines, start):
        if not line.lstrip(' \t"').startswith(("%", "#")) and (fields := _split(line, expected)):
            yield line_number, fields


def parse(text: str) -> Any:
    banner = re.match(r"\s*(.*)", text)
    assert banner is not None
    words = re.split(r"""[\s,;"%]+""", banner[1].lower().strip(' \t",;%'))[1:]
    if len(words) != 4 or words[0] != "matrix" or words[1] not in ("coordinate", "array"):
        raise Malformed(
            "its first line must be %%MatrixMarket matrix coordinate|array FIELD SYMMETRY"
        )
    _, form, field, symmetry = words
    symmetry = symmetry.replace("_", "-")
    if field not in _FIELDS or symmetry not in _SYMMETRIES or (form, field) == ("array", "pattern"):
        raise Malformed(f"{form} {field} {symmetry} is not a Matrix Market format")
    index_fields = 2 if form == "coordinate" else 0  # the fields of an entry that give its position
    size_count = 3 if form == "coordinate" else 2
    lines = io.StringIO(text)
    size_line, sizes = next(_content(lines, 1, size_count), (0, []))
    if not size_line:
        raise Malformed("it ends before its sizes")
    if len(sizes) != size_count or not all(re.fullmatch(r"\d{1,18}", s) for s in sizes):
        wanted = "rows, columns and entries" if form == "coordinate" else "rows and columns"
        raise Malformed(f"line {size_line} must give the {wanted}")
    rows, columns, *declared = map(int, sizes)
    check_shape(rows, columns)
    if symmetry != "general" and rows != columns:
        raise Malformed(f"it is {symmetry}, but {rows}×{columns} is not square")

    table = _table(lines, size_line + 1, index_fields, field)
    skew = symmetry == "skew-symmetric"
    if declared:
        expected = declared[0]
    elif symmetry == "general":
        expected = rows * columns
    else:  # one triangle, without the diagonal if it is skew-symmetric
        expected = rows * (rows + 1) // 2 - (rows if skew else 0)
    if len(table) != expected:
        cut = ": it is truncated" if len(table) < expected else ""
        raise Malformed(f"it declares {expected:,} entries and holds {len(table):,}{cut}")
    if form == "coordinate":
        row, column = _positions(table, rows, columns)
    elif symmetry == "general":  # an array is stored column by column
        column, row = np.divmod(np.arange(expected), max(rows, 1))
    else:
        column, row = np.triu_indices(rows, k=1 if skew else 0)
    values = _values(table, index_fields, field)
    if symmetry != "general":
        row, column, values = _mirrored(row, column, values, symmetry, rows)
    return scipy.sparse.coo_array((values, (row, column)), shape=(rows, columns))


def _table(lines: io.StringIO, first: int, index_fields: int, field: str) -> Table:
    """Read the entries. NumPy reads a clean file, and any other is read line by line."""
    value_kind = np.int64 if "integer" in field else np.float64
    kinds = [np.int64] * index_fields + [value_kind] * _FIELDS[field]
    dtype = np.dtype([("", kind) for kind in kinds])
    start = lines.tell()
    try:
        with warnings.catch_warnings():
            # A file without entries is valid. An older NumPy only warns when it truncates 1.5 to 1.
            warnings.simplefilter("ignore", UserWarning)
            warnings.simplefilter("error", DeprecationWarning)
            return np.loadtxt(lines, dtype, comments="%", ndmin=1)
    except (ValueError, OverflowError, DeprecationWarning):
        lines.seek(start)
    entries = []
    for line, fields in _content(lines, first, len(kinds)):
        if len(fields) != len(kinds):
            raise Malformed(f"line {line} has {len(fields)} fields instead of {len(kinds)}")
        entries.append(tuple(_field(*pair, line) for pair in zip(fields, kinds, strict=True)))
    return np.array(entries, dtype)


def _field(text: str, kind: type, line: int) -> float:
    value = int(text) if re.fullmatch(r"[-+]?\d{1,30}", text) else number(text, line)
    if kind is np.int64 and not (abs(value) < 2**63 and value == int(value)):
        raise Malformed(f"line {line}: {text[:40]} is not a 64-bit integer")
    return value


def _positions(table: Table, rows: int, columns: int) -> tuple[Table, Table]:
    row, column = table["f0"], table["f1"]
    outside = np.flatnonzero((row < 1) | (row > rows) | (column < 1) | (column > columns))
    if len(outside):
        entry = outside[0]
        raise Malformed(
            f"entry {entry + 1:,} is at ({row[entry]}, {column[entry]}), outside {rows}×{columns}; "
            "rows and columns count from 1"
        )
    return row - 1, column - 1


def _values(table: Table, index_fields: int, field: str) -> Table:
    if field == "pattern":
        return np.ones(len(table))
    values = table[f"f{index_fields}"]
    if field == "complex":
        values = values.astype(np.complex128)
        values.imag = table[f"f{index_fields + 1}"]
    return np.ascontiguousarray(values)


def _mirrored(
    row: Table, column: Table, values: Table, symmetry: str, side: int
) -> tuple[Table, Table, Table]:
    """Return the rows, columns and values with the other triangle added."""
    upper, lower = row < column, row > column
    upper_transposed = column[upper] * side + row[upper]  # as flat indices
    if upper.any() and np.isin(upper_transposed, row[lower] * side + column[lower]).any():
        raise Malformed(f"it is {symmetry}, yet gives an entry on both sides of the diagonal")
    off_diagonal = upper | lower
    if symmetry == "skew-symmetric" and values[~off_diagonal].any():
        raise Malformed("it is skew-symmetric, yet has a non-zero on the diagonal")
    mirror = -values[off_diagonal] if symmetry == "skew-symmetric" else values[off_diagonal]
    return (
        np.concatenate([row, column[off_diagonal]]),
        np.concatenate([column, row[off_diagonal]]),
        np.concatenate([values, mirror.conj() if symmetry == "hermitian" else mirror]),
    )
