"""Edge lists: a source, a target and perhaps a weight on each line."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from benchlib.sparse.text import Malformed, number

# What headers call each column, in lower case and without punctuation.
_SOURCES = re.compile(r"(source|src|from|start|origin|citing|row)(node)?(id)?")
_TARGETS = re.compile(r"(target|tgt|dst|dest|destination|to|end|cited|col|column)(node)?(id)?")
_NUMBERED = re.compile(r"(node|vertex|id|user|paper)(id)?[12ab]")
_WEIGHTS = re.compile(r"(edge)?(weight|w|wt|value|val|count|cost|length|distance|rating|score)")
_IGNORED = re.compile(r"(edge)?(id|index|key|label|type|year|date|time|timestamp|ts|)")
# A wrong separator leaves fields like these: a fraction, two numbers, or a number with a bracket.
_BADLY_SPLIT = re.compile(r"|[-+]?\d+[.,]\d+|\d+[\s,;:]+\d+([\s,;].*)?|[(\[{]+\d+|\d+[)\]}]+")
_INTEGER = re.compile(r"[-+]?\d{1,30}(\.0{1,2})?")
_NUMERIC = re.compile(r"[-+−]?[\d.,' ]*\d([eE][-+]?\d+)?")

Line = tuple[int, list[str]]  # its number in the file, and its fields


def _lines(text: str) -> Iterator[Line]:
    if error := re.search(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)", text):
        line_number = text.count("\n", 0, error.start()) + 1
        raise Malformed(f"line {line_number} holds the spreadsheet error {error[0]}")
    numbered = [
        (line_number, line)
        for line_number, line in enumerate(map(str.strip, text.split("\n")), 1)
        if line.strip(',;|"\t ')
        and not line.lstrip('"').lower().startswith(("#", "%", "//", "sep="))
    ]
    if not numbered:
        raise Malformed("it holds no edge")
    # The separator is taken from the last line, which is an edge even if the first is a header.
    last = re.sub(r'"[^"]*"|\s#.*', "x", numbered[-1][1])
    separator = next((mark for mark in ";|\t," if mark in last), " ")
    if separator == "," and re.fullmatch(r"\d+\s+\d+\s+[-+]?\d+,\S+", last):
        separator = " "
    for line_number, line in numbered:
        if "#" in line:
            line = re.sub(r"\s+#.*", "", line)
        if '"' in line:
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        elif separator == " " or (separator == "\t" and "\t" not in line):
            fields = line.split()
        else:
            fields = line.split(separator)
        fields = [field.strip() for field in fields]
        while not fields[-1]:
            fields.pop()
        yield line_number, fields


def _words(fields: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", field).lower() for field in fields]


def _has_header(lines: list[Line]) -> bool:
    """Raises if the first line could be either a header or an edge."""
    (line_number, first), rest = lines[0], lines[1:]
    names = (_SOURCES, _TARGETS, _NUMBERED)
    if any(map(_NUMERIC.fullmatch, first)) or any(f in first for _, fields in rest for f in fields):
        return False
    if sum(any(name.fullmatch(word) for name in names) for word in _words(first)) >= 2:
        return True
    if not rest or any(map(_NUMERIC.fullmatch, rest[0][1])):
        return bool(rest)
    raise Malformed(
        f"line {line_number} may be a header or an edge. Begin it with #, or add a header such as "
        "source,target above it"
    )


def _columns(header: list[str] | None, edge: list[str]) -> tuple[int, int, int | None]:
    """Where the source, the target and the weight stand."""
    width = len(edge)
    if header is None:
        if width > 3:
            raise Malformed(f"it has {width} columns. Add a header that names source and target")
        return 0, 1, 2 if width == 3 else None
    source, target, weight = (
        next((i for i, word in enumerate(_words(header)) if name.fullmatch(word)), None)
        for name in (_SOURCES, _TARGETS, _WEIGHTS)
    )
    if source is not None and target is not None:
        others = [i for i in range(width) if i not in (source, target)]
        numeric = [i for i in others if _NUMERIC.fullmatch(edge[i])]
        unknown = [i for i in numeric if not _IGNORED.fullmatch(_words(header)[i])]
        if weight is None and len(unknown) > 1:
            raise Malformed(f"of its columns {', '.join(header)}, name the one to use weight")
        return source, target, unknown[0] if weight is None and unknown else weight
    unnamed = [i for i in range(width) if i != weight]
    if len(unnamed) != 2:
        raise Malformed(f"of its columns {', '.join(header)}, name one source and one target")
    return unnamed[0], unnamed[1], weight


def _integer(name: str) -> int | None:
    """Also reads 5.0e+00, as numpy.savetxt writes it, unless digits may have been rounded away."""
    if _INTEGER.fullmatch(name):
        return int(name.partition(".")[0])
    if re.fullmatch(r"-?\d\.?\d*[eE]\+?\d\d?", name) and (value := float(name)).is_integer():
        return int(value) if abs(value) < (1e15 if len(name) > 19 else 1e11) else None
    return None


def _numbering(ids: list[str], lines: list[Line]) -> dict[str, int]:
    """Each id's row: in numerical order if all are integers, and else in alphabetical order."""
    values = {name: _integer(name) for name in set(ids)}
    non_integers = {name for name, value in values.items() if value is None}
    if not non_integers:
        ranks = {
            value: rank
            for rank, value in enumerate(sorted({value or 0 for value in values.values()}))
        }
        return {name: ranks[value or 0] for name, value in values.items()}
    # Among numbers, a stray word or a fraction is more likely damage than a name.
    mostly_numbers = len(non_integers) < len(values) / 2
    for index, name in enumerate(ids):
        if name in non_integers and (mostly_numbers or _BADLY_SPLIT.fullmatch(name)):
            raise Malformed(f"line {lines[index % len(lines)][0]}: {name[:40]!r} is no node id")
    return {name: rank for rank, name in enumerate(sorted(values))}


def parse(text: str) -> Any:
    """Entry (i, j) is the edge from the i-th smallest id to the j-th."""
    try:
        # Systems differ in whether they write "é" as one character or as two.
        lines = list(_lines(unicodedata.normalize("NFC", text)))
    except (csv.Error, IndexError):
        raise Malformed("it has a line that is neither an edge nor a comment") from None
    header = lines[0][1] if len(lines[0][1]) > 1 and _has_header(lines) else None
    width = len(lines[0][1])
    for line_number, fields in lines:
        if len(fields) < 2:
            raise Malformed(
                f"line {line_number} has one field, and an edge needs two. Comments begin with #"
            )
        if len(fields) != width:
            raise Malformed(
                f"line {line_number} has {len(fields)} fields, and line {lines[0][0]} has {width}"
            )
    if not (edges := lines if header is None else lines[1:]):
        raise Malformed("it holds a header and no edge")
    source, target, weight = _columns(header, edges[0][1])
    ids = [fields[column] for column in (source, target) for _, fields in edges]
    rows = _numbering(ids, edges)
    ends = np.array([rows[name] for name in ids]).reshape(2, -1)
    weights = [
        1.0 if weight is None else number(fields[weight], line_number)
        for line_number, fields in edges
    ]
    side = int(ends.max()) + 1
    return scipy.sparse.coo_array((weights, tuple(ends)), shape=(side, side))
