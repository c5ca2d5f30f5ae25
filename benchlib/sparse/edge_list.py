"""Edge lists: a source, a target and perhaps a weight on each line."""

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

_NO_EDGE = re.compile(r"""(?im)^(?:[ \t"]*(?:#|%|//|sep=).*|[,;|"\t ]+$)""")
_ATTRIBUTES = re.compile(r"""(?m)"?\{(?:.*?['"]weight['"]+: *(?:[\w.]+\()?([^,})]+))?.*\}"? *$""")


def _without_comments(text: str) -> str:
    """Lines keep their numbers. networkx's dict of attributes becomes the weight in it."""
    if error := re.search(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)", text):
        line_number = text.count("\n", 0, error.start()) + 1
        raise Malformed(f"line {line_number} holds the spreadsheet error {error[0]}")
    text = _NO_EDGE.sub("", text)
    if "#" in text:
        text = re.sub(r"[ \t]#.*", "", text)
    return _ATTRIBUTES.sub(lambda found: found[1] or "1", text) if "{" in text else text


def _separator(text: str) -> str:
    """It is taken from the last line, which is an edge even if the first is a header."""
    last = re.sub(r'"[^"]*"', "x", text[text.rfind("\n") + 1 :].strip())
    if re.fullmatch(r"\d+\s+\d+\s+[-+]?\d+,\S+", last):  # a decimal comma
        return " "
    return next((mark for mark in ";|\t," if mark in last), " ")


def _table(text: str, separator: str) -> pd.DataFrame:
    """The fields as text, indexed by their lines' numbers."""
    first = text.lstrip()[:9999].partition("\n")[0]
    width = 2 + max(line.count(separator) for line in (first, text[text.rfind("\n") + 1 :]))
    try:
        table = pd.read_csv(
            io.BytesIO(text.encode()), sep=r"\s+" if separator == " " else separator, header=None,
            names=range(width + 1), dtype=object, keep_default_na=False, na_values=[""],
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
    """Raises if the first line could be either a header or an edge."""
    first, rest = list(filter(None, _fields(table, 0))), table[1:]
    if any(map(_NUMERIC.fullmatch, first)) or rest.isin(first).any(axis=None):
        return False
    names = (_SOURCES, _TARGETS, _NUMBERED)
    if sum(any(name.fullmatch(word) for name in names) for word in _words(first)) >= 2:
        return True
    if rest.empty or any(map(_NUMERIC.fullmatch, _fields(table, 1))):
        return not rest.empty
    raise Malformed(
        f"line {table.index[0]} may be a header or an edge. Begin it with #, or add a header such "
        "as source,target above it"
    )


def _header_and_edges(table: pd.DataFrame, separator: str) -> tuple[list[str] | None, pd.DataFrame]:
    """Leaves out the columns that only number the rows, and those that are empty."""
    first, rest = _fields(table, 0), table[1:]
    if rest.empty:
        return None, table
    is_running = _fields(table, 1)[0] == "1" and _fields(table, -1)[0] == str(len(rest))
    if is_running and len(first) > 2 and not first[-1] and not any(map(_NUMERIC.fullmatch, first)):
        first = ["", *first[:-1]]  # R's write.table gives the rows' numbers no name
    words = zip(table, _words(first), strict=True)
    kept = [column for column, word in words if not _ROW_NUMBERS.fullmatch(word)]
    header = [name for name, column in zip(first, table, strict=True) if column in kept]
    if len(kept) > 1 and kept[0] != table.columns[0]:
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
    return None if _words(header) == ["v1", "v2", "v3"] else header, rest[filled]


def _refuse_doubtful_first_line(table: pd.DataFrame, separator: str) -> None:
    first, ends = _fields(table, 0), table.iloc[1:, :2]
    what = ""
    if first == ["0", "1", "2"][: len(first)]:
        if separator == "," or not ends.isin(["0", "1"]).any(axis=None):
            what = "the header that pandas writes"
    elif first[0].isdigit() and first[-1] in (str(len(ends)), f"{len(ends) / 2:.12g}"):
        nodes = len(set().union(*(ends[column].unique() for column in ends)))
        what = "the numbers of nodes and edges" * (len(ends) > 1 and int(first[0][:30]) >= nodes)
    if what:
        raise Malformed(
            f"line {table.index[0]} may be an edge or {what}. Begin it with #, or add a header "
            "such as source,target above it"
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


def _distinct(column: pd.Series) -> tuple[Any, list[str], Any]:
    """Each field's place among the distinct texts, those texts, and the first line of each."""
    codes, names = column.factorize()
    lines = np.empty(len(names), np.int64)
    lines[codes[::-1]] = column.index[::-1]
    return codes, [name.strip() for name in names.tolist()], lines


def _numbering(ids: dict[str, int]) -> dict[str, int]:
    """Each id's row: in numerical order if all are integers, and else in alphabetical order.

    `ids` has a line on which each occurs.
    """
    values = {name: _integer(name) for name in ids}
    non_integers = [name for name, value in values.items() if value is None]
    if not non_integers:
        ranks = {
            value: rank for rank, value in enumerate(sorted({v or 0 for v in values.values()}))
        }
        return {name: ranks[value or 0] for name, value in values.items()}
    # Among numbers, a stray word or a fraction is more likely damage than a name.
    mostly_numbers = len(non_integers) < len(values) / 2
    for name in non_integers:
        if mostly_numbers or _BADLY_SPLIT.fullmatch(name):
            raise Malformed(f"line {ids[name]}: {name[:40]!r} is no node id")
    return {name: rank for rank, name in enumerate(sorted(values))}


def _require_fields(edges: pd.DataFrame, needed: list[int]) -> None:
    counts = edges.notna().sum(axis=1)
    if counts.min() < 2:
        raise Malformed(
            f"line {counts.idxmin()} has one field, and an edge needs two. Comments begin with #"
        )
    if (gaps := edges.iloc[:, needed].isna().any(axis=1)).any():
        short, full = gaps.idxmax(), counts.idxmax()
        raise Malformed(
            f"line {full} has {counts[full]} fields, and line {short} lacks one that is needed"
        )


def parse(text: str) -> Any:
    """Entry (i, j) is the edge from the i-th smallest id to the j-th."""
    # Systems differ in whether they write "é" as one character or as two.
    if not (text := _without_comments(unicodedata.normalize("NFC", text)).rstrip()):
        raise Malformed("it holds no edge")
    if (table := _table(text, separator := _separator(text))).empty:
        raise Malformed("it holds no edge")
    if len(table) == 1 and len(table.columns) > 1 and _has_header(table):
        raise Malformed("it holds a header and no edge")
    _require_fields(table, [])
    header, edges = _header_and_edges(table, separator)
    source, target, weight = _columns(header, _fields(edges, 0))
    _require_fields(edges, [source, target] if weight is None else [source, target, weight])
    sides = [_distinct(edges.iloc[:, column]) for column in (source, target)]
    rows = _numbering(
        {n: i for _, names, lines in sides for n, i in zip(names, lines, strict=True)}
    )
    ends = [np.array([rows[name] for name in names])[codes] for codes, names, _ in sides]
    weights = np.ones(len(edges))
    if weight is not None:
        codes, fields, lines = _distinct(edges.iloc[:, weight])
        weights = np.array(list(map(number, fields, lines)))[codes]
    side = max(rows.values()) + 1
    return scipy.sparse.coo_array((weights, tuple(ends)), shape=(side, side))
