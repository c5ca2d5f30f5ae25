"""Code that the matrix parsers share: reading numbers, and limiting a shape."""

import re

MAX_SIDE = 200_000_000  # a CSR matrix has a pointer for every row, full or empty


class Malformed(Exception):
    """A file can't be parsed. The message gives the cause, and the caller adds the file's name."""


def number(field: str, line: int) -> float:
    """Parse a number, which may have a decimal comma, Fortran's D exponent or a Unicode minus."""
    try:
        if "_" not in field:
            return float(field)
    except ValueError:
        pass
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", field):
        raise Malformed(f"line {line}: the comma in {field} may mark decimals or thousands")
    plain = re.sub(r"(?<=[\d.])[dD](?=[-+\d])", "e", field).replace("−", "-").replace(",", ".")
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", plain):
        raise Malformed(f"line {line}: {field[:40]!r} is not a number")
    return float(plain)


def check_shape(rows: int, columns: int) -> None:
    if max(rows, columns) > MAX_SIDE:
        raise Malformed(f"its shape {rows:,}×{columns:,} exceeds the limit of {MAX_SIDE:,} a side")
