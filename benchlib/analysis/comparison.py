"""The answer of `compare`."""

import math
from dataclasses import dataclass

from benchlib.analysis.rows import WIDE_TIME
from benchlib.analysis.run import Run


@dataclass(frozen=True, repr=False)
class Comparison:
    """`speedup` is the baseline's time over the candidate's; `low` and `high` bound it at 95%.

    A figure that is unknown is None. `run` holds the times and samples.
    """

    speedup: float | None
    low: float | None
    high: float | None
    verdict: str
    run: Run

    @classmethod
    def of(cls, run: Run) -> "Comparison":
        for row in run._rows:
            if row["status"] not in ("ok", "mismatch"):
                raise RuntimeError(
                    f"The {row['variant']} gave no time ({row['status']}): {row['reason']}\n"
                    f"{row['traceback']}".strip()
                )
        row = run._rows[1]
        speedup, low, high = map(row.get, ("speedup", "speedup_low", "speedup_high"))
        return cls(speedup, low, high, row["verdict"], run)

    def _repr_html_(self) -> str:
        return self.run._repr_html_(repr(self))

    def __repr__(self) -> str:
        baseline, row = self.run._rows
        if self.speedup is None:
            return f"mismatch: {row['reason']}"
        parts = [speedup_text(self.speedup, self.low, self.high, self.verdict)]
        if (error := row["max_error"]) is not None:
            parts.append(f"outputs agree (largest error {error:.1g})")
        # The times may wander together and leave the ratio sharp, which has its own interval.
        notes = dict.fromkeys(
            note for side in (baseline, row) for note in side["warning_list"] if note != WIDE_TIME
        )
        return "\n".join([", ".join(parts), *notes])


def speedup_text(value: float, low: float | None, high: float | None, verdict: str) -> str:
    """Such as "1.31x faster [1.27, 1.35]". A slowdown is turned round, so as to exceed 1."""
    if low is None or high is None or math.isnan(low):
        return f"inconclusive: speed-up {value:.2f}x, no interval"
    if verdict == "slower":
        value, low, high = 1 / value, 1 / high, 1 / low
    digits = 3 if high - low < 0.02 * value and value < 2 else 2 - (value >= 10) - (value >= 100)
    interval = f"[{low:.{digits}f}, {high:.{digits}f}]"
    if verdict in ("faster", "slower"):
        return f"{value:.{digits}f}x {verdict} {interval}"
    return f"{verdict}: speed-up {value:.{digits}f}x {interval}"
