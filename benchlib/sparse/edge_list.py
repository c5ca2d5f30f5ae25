"""Reads edge lists, which have a source, a target and optionally a weight on each line."""

import io
import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from benchlib.sparse.text import Malformed, number

# What headers call each column, in lower case and without punctuation.
_SOURCES = re.compile(r"(source|src|from|start|origin|citing|row)(node)?(id)?")
_TARGETS = re.compile(r"(target|tgt|dst|dest|destination|to|end|cited|col|column)(node)?(id)?")
_NUMBERED = re.compile(r"(node|vertex|id|user|paper)(id)?[12ab]")
_WEIGHTS = re.compile(r"(edge)?(weight|w|wt|value|val|count|cost|length|distance|rating|score)")
_IGNORED = re.compile(r"(edge)?(id|index|key|label|type|year|date|time|timestamp|ts|)")
_ROW_NUMBERS = re.compile(r"(unnamed\d+)?")  # as pandas and R name them
# A wrong separator leaves fields like these: a fraction, two numbers, or a number with a bracket.
_BADLY_SPLIT = re.compile(r"|[-+]?\d+[.,]\d+|\d+[\s,;:]+\d+([\s,;].*)?|[(\[{]+\d+|\d+[)\]}]+")
_INTEGER = re.compile(r"[-+]?\d{1,30}(\.0{1,2})?")
_NUMERIC = re.compile(r"[-+−]?[\d.,' ]*\d([eE][-+]?\d+)?")

# A comment, Excel's "sep=" line, or a line with nothing but separators.
_NO_EDGE = re.compile(r"""(?im)^(?:[ \t"]*(?:#|%|//|sep=).*|[,;|"\t ]+$)""")
# The dict that networkx writes after an edge, such as {'weight': 2.5}. The group is the weight.
_ATTRIBUTES = re.compile(r"""(?m)"?\{(?:.*?['"]weight['"]+: *(?:[\w.]+\()?([^,})]+))?.*\}"? *$""")


def _without_comments(text: str) -> str:
    """Blank out comments, and replace networkx's attributes by their weight. No line is removed."""
    if error := re.search(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)", text):
        line_number = text.count("\n", 0, error.start()) + 1
        raise Malformed(f"line {line_number} holds the spreadsheet error {error[0]}")
    text = _NO_EDGE.sub("", text)
    if "#" in text:
        text = re.sub(r"[ \t]#.*", "", text)
    return _ATTRIBUTES.sub(lambda found: found[1] or "1", text) if "{" in text else text


def _separator(text: str) -> str:
    """Return the separator of the last line, which is an edge even if the first is a header."""
    last = re.sub(r'"[^"]*"', "x", text[text.rfind("\n") + 1 :].strip())
    if re.fullmatch(r"\d+\s+\d+\s+[-+]?\d+,\S+", last):  # a decimal comma
        return " "
    return next((mark for mark in ";|\t," if mark in last), " ")


def _table(text: str, separator: str) -> pd.DataFrame:
    """Return the fields as strings, indexed by line number."""
    first = text.lstrip()[:9999].partition("\n")[0]
    last = text[text.rfind("\n") + 1 :]
    # There is one field more than there are separators. Two spare columns allow for longer lines.
    width = max(first.count(separator), last.count(separator)) + 1 + 2
    try:
        table = pd.read_csv(
            io.BytesIO(text.encode()), sep=r"\s+" if separator == " " else separator, header=None,
            names=range(width), dtype=object, keep_default_na=False, na_values=[""],
            skip_blank_lines=False, skipinitialspace=True,
        )  # fmt: skip
    except pd.errors.ParserError as error:
        if "out of memory" in str(error):
            raise MemoryError from None
        raise Malformed(f"its lines don't form a table ({str(error).strip()})") from None
    table.index = pd.RangeIndex(1, len(table) + 1)
    return table.dropna(how="all").dropna(axis=1, how="all")


def _fields(table: pd.DataFrame, row: int) -> list[str]:
    return ["" if pd.isna(field) else field.strip() for field in table.iloc[row]]


def _words(fields: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", field).lower() for field in fields]


def _has_header(table: pd.DataFrame) -> bool:
    """Return whether the first line is a header. Raise an error if it could also be an edge."""
    first = list(filter(None, _fields(table, 0)))
    rest = table[1:]
    if any(map(_NUMERIC.fullmatch, first)) or rest.isin(first).any(axis=None):
        return False
    patterns = (_SOURCES, _TARGETS, _NUMBERED)
    node_columns = [word for word in _words(first) if any(p.fullmatch(word) for p in patterns)]
    if len(node_columns) >= 2:
        return True
    if rest.empty:
        return False
    if any(map(_NUMERIC.fullmatch, _fields(table, 1))):
        return True
    raise Malformed(
        f"line {table.index[0]} may be a header or an edge. Begin it with #, or add a header such "
        "as source,target above it"
    )


def _header_and_edges(table: pd.DataFrame, separator: str) -> tuple[list[str] | None, pd.DataFrame]:
    """Return the header, or None if there is none, and the edges.

    Columns that only number the rows, and empty columns, are left out.
    """
    first, rest = _fields(table, 0), table[1:]
    if rest.empty:
        return None, table
    counts_rows = _fields(table, 1)[0] == "1" and _fields(table, -1)[0] == str(len(rest))
    if counts_rows and len(first) > 2 and not first[-1] and not any(map(_NUMERIC.fullmatch, first)):
        first = ["", *first[:-1]]  # R's write.table has no header for the row numbers
    words = zip(table, _words(first), strict=True)
    kept = [column for column, word in words if not _ROW_NUMBERS.fullmatch(word)]
    header = [name for name, column in zip(first, table, strict=True) if column in kept]
    has_row_numbers = len(kept) > 1 and kept[0] != table.columns[0]
    if has_row_numbers:
        # pandas and R write these default names, which say nothing about the columns.
        if header == ["0", "1", "2"][: len(header)] or _words(header)[:2] == ["v1", "v2"]:
            return None, rest[kept]
        if any(map(_NUMERIC.fullmatch, header)):
            raise Malformed(
                f"its header, line {table.index[0]}, holds numbers, and may once have been an "
                "edge. Save it with a header such as source,target"
            )
    elif not _has_header(table):
        _refuse_doubtful_first_line(table, separator)
        return None, table
    filled = [column for column in kept if rest[column].notna().any()]
    header = [name for name, column in zip(header, kept, strict=True) if column in filled]
    if _words(header) == ["v1", "v2", "v3"]:  # R's default names
        return None, rest[filled]
    return header, rest[filled]


def _refuse_doubtful_first_line(table: pd.DataFrame, separator: str) -> None:
    """Raise an error if the first line looks like an edge, but may well be something else."""
    first = _fields(table, 0)
    ends = table.iloc[1:, :2]  # the source and target on each later line
    edge_counts = (str(len(ends)), f"{len(ends) / 2:.12g}")  # an edge may be listed both ways
    what = ""
    if first == ["0", "1", "2"][: len(first)]:
        if separator == "," or not ends.isin(["0", "1"]).any(axis=None):
            what = "the header that pandas writes"
    elif first[0].isdigit() and first[-1] in edge_counts:
        nodes = len(set().union(*(ends[column].unique() for column in ends)))
        if len(ends) > 1 and int(first[0][:30]) >= nodes:
            what = "the numbers of nodes and edges"
    if what:
        raise Malformed(
            f"line {table.index[0]} may be an edge or {what}. Begin it with #, or add a header "
            "such as source,target above it"
        )


def _columns(header: list[str] | None, edge: list[str]) -> tuple[int, int, int | None]:
    """Return the indices of the source, target and weight columns."""
    width = len(edge)
    if header is None:
        if width > 3:
            raise Malformed(f"it has {width} columns. Add a header that names source and target")
        return (0, 1, 2) if width == 3 else (0, 1, None)
    words = _words(header)

    def find(pattern: re.Pattern[str]) -> int | None:
        return next((i for i, word in enumerate(words) if pattern.fullmatch(word)), None)

    source, target, weight = find(_SOURCES), find(_TARGETS), find(_WEIGHTS)
    if source is not None and target is not None:
        others = [i for i in range(width) if i not in (source, target)]
        numeric = [i for i in others if _NUMERIC.fullmatch(edge[i])]
        unknown = [i for i in numeric if not _IGNORED.fullmatch(words[i])]
        if weight is None and len(unknown) > 1:
            raise Malformed(
                f"it is unclear which of its columns {', '.join(header)} is the weight. "
                "Name that column weight"
            )
        if weight is None and unknown:
            weight = unknown[0]
        return source, target, weight
    unnamed = [i for i in range(width) if i != weight]
    if len(unnamed) != 2:
        raise Malformed(
            f"it is unclear which of its columns {', '.join(header)} hold the nodes. "
            "Name one column source and one target"
        )
    return unnamed[0], unnamed[1], weight


def _integer(name: str) -> int | None:
    """Return the integer that the text spells, or None.

    This also reads 5.0e+00, as numpy.savetxt writes it, unless digits may have been rounded away.
    """
    if _INTEGER.fullmatch(name):
        return int(name.partition(".")[0])
    if re.fullmatch(r"-?\d\.?\d*[eE]\+?\d\d?", name) and (value := float(name)).is_integer():
        # savetxt writes all the digits of a double. Excel rounds numbers from 1e11 on.
        has_all_digits = len(name) > 19
        limit = 1e15 if has_all_digits else 1e11
        return int(value) if abs(value) < limit else None
    return None


def _distinct(column: pd.Series) -> tuple[Any, list[str], Any]:
    """Return each field's index among the distinct texts, those texts, and their first lines."""
    codes, names = column.factorize()
    lines = np.empty(len(names), np.int64)
    lines[codes[::-1]] = column.index[::-1]  # in reverse, so that the first line is written last
    return codes, [name.strip() for name in names.tolist()], lines


def _numbering(ids: dict[str, int]) -> dict[str, int]:
    """Return the matrix row of each node id.

    The ids are in numerical order if all are integers, and otherwise in alphabetical order. `ids`
    maps each id to a line on which it occurs.
    """
    integers = {name: value for name in ids if (value := _integer(name)) is not None}
    non_integers = [name for name in ids if name not in integers]
    if not non_integers:
        ranks = {value: rank for rank, value in enumerate(sorted(set(integers.values())))}
        return {name: ranks[value] for name, value in integers.items()}
    # Among numbers, a stray word or a fraction is more likely damage than a name.
    mostly_numbers = len(non_integers) < len(integers)
    for name in non_integers:
        if mostly_numbers or _BADLY_SPLIT.fullmatch(name):
            raise Malformed(f"line {ids[name]}: {name[:40]!r} is not a node id")
    return {name: rank for rank, name in enumerate(sorted(ids))}


def _require_fields(edges: pd.DataFrame, needed: list[int]) -> None:
    counts = edges.notna().sum(axis=1)
    if counts.min() < 2:
        raise Malformed(
            f"line {counts.idxmin()} has one field, and an edge needs two. Comments begin with #"
        )
    gaps = edges.iloc[:, needed].isna().any(axis=1)
    if gaps.any():
        short, full = gaps.idxmax(), counts.idxmax()
        raise Malformed(
            f"line {full} has {counts[full]} fields, and line {short} lacks one that is needed"
        )


def parse(text: str) -> Any:
    """Return the adjacency matrix.

    Entry (i, j) is the edge from the i-th smallest id to the j-th.
    """
    # Systems differ in whether they write "é" as one character or as two.
    text = _without_comments(unicodedata.normalize("NFC", text)).rstrip()
    if not text:
        raise Malformed("it holds no edge")
    separator = _separator(text)
    table = _table(text, separator)
    if table.empty:
        raise Malformed("it holds no edge")
    if len(table) == 1 and len(table.columns) > 1 and _has_header(table):
        raise Malformed("it holds a header and no edge")
    _require_fields(table, [])
    header, edges = _header_and_edges(table, separator)
    source, target, weight = _columns(header, _fields(edges, 0))
    _require_fields(edges, [source, target] if weight is None else [source, target, weight])
    sides = [_distinct(edges.iloc[:, column]) for column in (source, target)]
    line_of_id: dict[str, int] = {}
    for _, names, lines in sides:
        line_of_id.update(zip(names, lines, strict=True))
    rows = _numbering(line_of_id)
    ends = [np.array([rows[name] for name in names])[codes] for codes, names, _ in sides]
    weights = np.ones(len(edges))
    if weight is not None:
        codes, fields, lines = _distinct(edges.iloc[:, weight])
        weights = np.array(list(map(number, fields, lines)))[codes]
    side = max(rows.values()) + 1
    return scipy.sparse.coo_array((weights, tuple(ends)), shape=(side, side))
