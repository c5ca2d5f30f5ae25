"""Time and peak memory to build a 10⁶ × 10⁶ matrix with 10⁷ non-zeros, in each form. Linux only."""

from collections.abc import Callable

import benchlib
from benchlib import sparse


def build(pattern: str, layout: str) -> Callable[[], object]:
    return lambda: sparse.random((10**6, 10**6), nonzeros=10**7, pattern=pattern, layout=layout)


if __name__ == "__main__":
    cases = benchlib.grid(pattern=sparse.PATTERNS, layout="csr")
    cases += benchlib.grid(pattern="uniform", layout=["coo", "csc", "bsr"])
    table = benchlib.measure(build, cases, rounds=1, memory=True).table()
    table["peak_gib"] = table["peak_bytes"] / 2**30
    print(table[["pattern", "layout", "status", "mean_s", "peak_gib"]].round(2).to_string())
