"""The result of one case, which is a row of the table."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from benchlib.results.gpu import GpuFigures
from benchlib.results.roofline import Bound
from benchlib.results.stats.costs import Costs
from benchlib.results.stats.estimate import Estimate
from benchlib.results.stats.verdicts import Verdict
from benchlib.results.store.history import CaseStatus
from benchlib.spec.cases import Case

# The kinds of note that other code looks for.
BUSY_MACHINE = "busy machine"
NOT_TOLD_APART = "not told apart"  # the check of the outputs would also accept a wrong answer

FIXED_MEMORY_REMEDY = (
    "The interval includes an allowance for the memory placement of data that benchlib can't "
    "move between rounds. Make that data in `inputs` or in a set-up."
)


class Note(NamedTuple):
    """A warning. Code should test `kind`, because `text` is only for display."""

    kind: str
    text: str


@dataclass
class PhaseResult:
    """The result of one phase. Its columns start with the phase's name, as in `forward_low_s`."""

    s: float
    low_s: float | None
    high_s: float | None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    verdict: Verdict | None = None


# `as_row` does not copy these fields directly. The comments in `CaseResult` say which get columns.
_NO_COLUMNS = (
    "axes",
    "details",
    "phases",
    "gpu",
    "item_name",
    "inputs",
    "recompilations",
    "calls",
    "gradients",
    "saved_bytes",
    "has_fixed_luck",
    "may_be_cached",
    "is_undecided",
    "is_absent",
    "notes",
    "baseline",
    "costs",
)


@dataclass(kw_only=True)
class CaseResult:
    """The result of one case. None means unknown. docs/runs.md explains each column."""

    # These two become one column for each of their keys.
    axes: Case
    details: dict[str, Any] = field(default_factory=dict)
    # The table has columns for these, unless the user has columns with the same names.
    phases: dict[str, PhaseResult] = field(default_factory=dict)
    gpu: GpuFigures | None = None
    item_name: str | None = None
    inputs: int | None = None
    recompilations: int | None = None
    calls: int | None = None
    gradients: int | None = None
    saved_bytes: int | None = None
    # These have no columns of their own.
    has_fixed_luck: bool = False  # whether the interval allows for memory that can't be moved
    may_be_cached: bool = False  # a variant may return a cached result, so no speed-up is given
    is_undecided: bool = False  # the check could not judge the outputs, so no speed-up is given
    is_absent: bool = False  # whether its revision does not have the benchmark
    notes: list[Note] = field(default_factory=list)
    baseline: int | None = None  # for a candidate, the index of the case that it is compared with
    costs: Costs = field(default_factory=dict)

    status: CaseStatus
    reason: str = ""
    traceback: str = ""
    rounds: int = 0
    apart: str | None = None  # why each variant had its own process; empty if they shared one

    mean_s: float | None = None
    low_s: float | None = None
    high_s: float | None = None
    median_s: float | None = None
    std_s: float | None = None
    first_call_s: float | None = None
    page_faults: float | None = None

    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    verdict: Verdict | Literal["mismatch"] | None = None
    max_error: float | None = None
    relative_error: float | None = None

    flops: float | None = None
    bytes: float | None = None
    items: float | None = None
    traffic: float | None = None
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    items_per_s: float | None = None
    limit_share: float | None = None
    bound: Bound | None = None

    peak_bytes: int | None = None
    held_bytes: int | None = None

    compile_s: float | None = None
    graphs: int | None = None
    graph_breaks: int | None = None
    break_even_calls: int | None = None

    @property
    def time(self) -> Estimate | None:
        return Estimate(self.mean_s, self.low_s, self.high_s) if self.mean_s else None

    @property
    def gain(self) -> Estimate | None:
        """A candidate's speed-up over its baseline."""
        if self.speedup is None or self.baseline is None:
            return None
        return Estimate(self.speedup, self.speedup_low, self.speedup_high)

    @property
    def warnings(self) -> list[str]:
        return [note.text for note in self.notes]

    def as_row(self) -> dict[str, Any]:
        """Return the known values by column name."""
        known = {k: v for k, v in vars(self).items() if v is not None and k not in _NO_COLUMNS}
        times = {f"{name}_s": phase.s for name, phase in self.phases.items()}
        return self.details | self.axes | known | times | {"warnings": " ".join(self.warnings)}
