"""Numbers as people read them: three digits and a unit."""

import math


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
    if value is None or math.isnan(value):
        return "–"
    return _digits(value) if value else "0"


def counted(count: int, noun: str) -> str:
    """Such as "1 case" or "1,200 cases"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def share(value: float) -> str:
    if value >= 0.0095:
        return f"{value:.0%}"
    return f"{value:.1%}" if value >= 0.001 else "under 0.1%"


def speedup(value: float, low: float | None, high: float | None, verdict: str) -> str:
    """Such as "1.31x faster [1.27, 1.35]". A slowdown is inverted, so that it exceeds 1."""
    if low is None or high is None or math.isnan(low):
        return f"inconclusive: speed-up {value:.2f}x, no interval"
    if verdict == "slower":
        value, low, high = 1 / value, 1 / high, 1 / low
    if value < 2 and high - low < 0.02 * value:
        decimals = 3  # with two, the ends of so narrow an interval might look the same
    else:
        decimals = 2 if value < 10 else 1 if value < 100 else 0
    interval = f"[{low:.{decimals}f}, {high:.{decimals}f}]"
    if verdict in ("faster", "slower"):
        return f"{value:.{decimals}f}x {verdict} {interval}"
    return f"{verdict}: speed-up {value:.{decimals}f}x {interval}"
