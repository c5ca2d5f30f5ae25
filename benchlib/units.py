"""Numbers as people read them: three digits and a unit."""

import math
import re
from collections.abc import Iterable

# A number with a unit of time, size or rate. A line should not break between the two.
QUANTITY = re.compile(r"\d[\d.,]* (?:\w+/s|[nµm]?s|[KMG]iB|[kMGT]?(?:B|FLOP)|MHz)\b")


def _digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}".rstrip(".")


def _scaled(value: float | None, steps: list[tuple[float, str]], trim: bool) -> str:
    if value is None or math.isnan(value):
        return "–"
    # A value that rounds up to the next unit takes that unit: 0.9999 s is "1.00 s".
    factor, unit = next((step for step in steps if abs(value) >= step[0] * 0.9995), steps[-1])
    number = f"{value / factor:.4g}" if trim or value == 0 else _digits(value / factor)
    return f"{number} {unit}".strip()


def duration(seconds: float | None, trim: bool = False) -> str:
    """0.0123 gives "12.3 ms". `trim` drops trailing zeros, for an axis."""
    steps = [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")]
    return "0" if seconds == 0 else _scaled(seconds, steps, trim)


def size(count: float | None, trim: bool = False) -> str:
    """3145728 gives "3.00 MiB"."""
    return _scaled(count, [(2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B")], trim)


def rate(value: float | None, unit: str = "", trim: bool = False) -> str:
    """1.2e9 and "FLOP/s" give "1.20 GFLOP/s"."""
    steps = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")]
    return _scaled(value, [(factor, prefix + unit) for factor, prefix in steps], trim)


def number(value: float | None) -> str:
    """1234.5 gives "1,234", and 0.12345 gives "0.123"."""
    if value is None or math.isnan(value):
        return "–"
    return _digits(value) if value else "0"


def counted(count: int, noun: str) -> str:
    """Such as "1 case" or "1,200 cases"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def part(count: int, total: int, noun: str) -> str:
    """Such as "both cases", "all 6 cases" or "2 of the 6 cases"."""
    if count < total:
        how_many = f"{count:,}" if count else "none"
        return f"{how_many} of the {counted(total, noun)}"
    return {1: f"the only {noun}", 2: f"both {noun}s"}.get(total, f"all {counted(total, noun)}")


def listed(words: Iterable[str], limit: int | None = None, last: str = "and") -> str:
    """Such as "a, b and c", or past the limit, "a, b and 5 others"."""
    items = list(words)
    if limit is not None and len(items) > limit + 1:
        items[limit:] = [f"{len(items) - limit:,} others"]
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def share(value: float) -> str:
    """0.314 gives "31%", and 0.002 gives "0.2%"."""
    if value >= 0.0095:
        return f"{value:.0%}"
    return f"{value:.1%}" if value >= 0.001 else "under 0.1%"


def interval(low: str, high: str) -> str:
    """Every sentence gives a confidence interval in these words."""
    return f"(95% interval: {low} to {high})"


def ratio(value: float, low: float | None = None, high: float | None = None) -> str:
    """Such as "1.31x", or with the ends of its interval, "1.31x (1.27x to 1.35x)"."""
    if low is None or high is None:
        return f"{value:.2f}x"
    return "{} ({} to {})".format(*_ratios(value, low, high))


def speedup(
    value: float, low: float | None, high: float | None, verdict: str, baseline: str = ""
) -> str:
    """Such as "1.31x faster than NumPy (95% interval: 1.27x to 1.35x)".

    A slowdown is inverted, so that it exceeds 1. With a `baseline`, the text can follow "is".
    """
    if low is None or high is None or math.isnan(low):
        if baseline:
            return (
                f"{ratio(value)} as fast as {baseline} in a single round, which gives no interval"
            )
        return f"inconclusive: speed-up {ratio(value)}, no interval"
    if verdict == "slower":
        value, low, high = 1 / value, 1 / high, 1 / low
    factor, *ends = _ratios(value, low, high)
    if verdict in ("faster", "slower"):
        than = f" than {baseline}" if baseline else ""
        return f"{factor} {verdict}{than} {interval(*ends)}"
    if baseline:
        relation = "as fast as" if verdict == "same" else "not clearly different from"
        return f"{relation} {baseline}, with a speed-up of {factor} {interval(*ends)}"
    return f"{verdict}: speed-up {factor} {interval(*ends)}"


def _ratios(value: float, low: float, high: float) -> list[str]:
    decimals = _decimals_of_ratio(value, high - low)
    return [f"{number:.{decimals}f}x" for number in (value, low, high)]


def _decimals_of_ratio(value: float, width: float) -> int:
    if value < 2 and width < 0.02 * value:
        return 3  # with two, the ends of so narrow an interval might look the same
    if value < 10:
        return 2
    return 1 if value < 100 else 0
