"""A run as a booktabs table, with as many digits as each interval supports."""

import math
import re
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal

import pandas as pd

from benchlib import units
from benchlib.report.columns import with_derived_figures
from benchlib.report.summary import varying_axes
from benchlib.report.tables import one_line
from benchlib.results.run_data import RunData

_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # At the start of a row, LaTeX would read these as an option of the preceding \\.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}
_TIME_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, r"\textmu{}s"), (1e-9, "ns"))
_MAX_DIGITS = 5  # even if all rounds agree exactly


def escape(text: object) -> str:
    escaped = "".join(_ESCAPES.get(character, character) for character in one_line(str(text)))
    return re.sub(r"-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def rounded(value: float, low: float, high: float, is_ratio: bool = False) -> tuple[str, str]:
    """Format a value and its interval, which is rounded outwards. At least two digits remain.

    The last digit shown is at the position of the half-width's first digit, or of its second digit
    if the first is 1 or 2.
    """
    magnitude = math.floor(math.log10(value))
    place = magnitude - 1  # the power of ten of the last digit
    if not math.isnan(low):
        half_width = max((high - low) / 2, 1e-300)
        wanted = math.floor(math.log10(half_width / 3))  # dividing by 3 adds that second digit
        place = min(place, max(wanted, magnitude + 1 - _MAX_DIGITS))
        if is_ratio and not low <= 1 <= high:
            # Rounding must not move an end onto 1, because that would contradict the verdict.
            gap = min(abs(low - 1), abs(high - 1))
            place = min(place, math.floor(math.log10(gap)))

    def digits(number: float, rounding: str, place: int) -> str:
        return f"{Decimal(f'{number:.12g}').quantize(Decimal(1).scaleb(place), rounding):f}"

    text = digits(value, ROUND_HALF_EVEN, place)
    if math.isnan(low):
        return text, ""
    # A tiny lower end gets more decimals, so that it is not 0. A huge upper end gets fewer.
    first = digits(low, ROUND_FLOOR, min(place, math.floor(math.log10(low))))
    last = digits(high, ROUND_CEILING, max(place, math.floor(math.log10(high)) - _MAX_DIGITS))
    return text, f"[{first}, {last}]"


def _time(row: pd.Series) -> list[str]:
    if pd.isna(row["mean_s"]):
        return [escape(row["status"]), ""]
    factor, unit = next((step for step in _TIME_UNITS if row["mean_s"] >= step[0]), _TIME_UNITS[-1])
    value, interval = rounded(*(row[name] / factor for name in ("mean_s", "low_s", "high_s")))
    return [rf"{value}\,{unit}", interval]


def _speedup(row: pd.Series) -> list[str]:
    if pd.isna(row["speedup"]):
        return ["", "", "inconclusive" if row["verdict"] == "inconclusive" else ""]
    if pd.isna(row["verdict"]):
        return ["1", "", "baseline"]
    value, interval = rounded(
        row["speedup"], row["speedup_low"], row["speedup_high"], is_ratio=True
    )
    return [rf"{value}$\times$", interval, row["verdict"]]


def _memory(row: pd.Series) -> str:
    total = row["peak_memory_bytes"]
    return "" if pd.isna(total) else units.size(total).replace(" ", r"\,")


def as_latex(run: RunData) -> str:
    """Return the run as a LaTeX `tabular`, which needs the package booktabs."""
    table = with_derived_figures(run.table())
    axes = varying_axes(run, table)
    is_compared = "speedup" in table
    has_memory = "peak_memory_bytes" in table and table["peak_memory_bytes"].notna().any()
    header = [*map(escape, axes), "Time", r"95\% interval"]
    layout = "l" * len(axes) + "rl"
    if is_compared:
        header += ["Speed-up", r"95\% interval", "Verdict"]
        layout += "rll"
    if has_memory:
        header.append("Peak memory")
        layout += "r"
    rows = [
        [
            *("" if pd.isna(case.get(axis)) else escape(case[axis]) for axis in axes),
            *_time(row),
            *(_speedup(row) if is_compared else ()),
            *([_memory(row)] if has_memory else ()),
        ]
        for case, (_, row) in zip(run.manifest["cases"], table.iterrows(), strict=True)
    ]
    head, *body = (" & ".join(cells) + r" \\" for cells in [header, *rows])
    lines = [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", head, r"\midrule", *body]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *lines, r"\bottomrule", r"\end{tabular}"])
