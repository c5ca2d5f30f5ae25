"""What measuring produces. These are stored as they are, so a change here changes the format."""

from dataclasses import dataclass, field
from typing import Any

FAILURES = ("mismatch", "error", "out_of_memory", "timeout", "crashed")

# Columns that benchlib fills. No axis, phase or detail may take their names.
COLUMNS = frozenset(
    {
        *("benchmark", "status", "reason", "warnings", "traceback", "rounds"),
        *("median_s", "low_s", "high_s", "mean_s", "std_s", "first_call_s", "page_faults"),
        *("flops", "bytes", "items", "flops_per_s", "bytes_per_s", "items_per_s"),
        *("peak_bytes", "held_bytes", "max_error", "relative_error", "apart"),
        *("speedup", "speedup_low", "speedup_high", "verdict"),
        *("traffic", "limit_share", "bound"),
        *("compile_s", "graphs", "graph_breaks", "break_even_calls"),
        *("round", "turn", "loops", "time_s"),
    }
)


@dataclass(kw_only=True)
class Outcome:
    """How one attempt at a case ended."""

    case: int
    status: str = "ok"
    reason: str = ""
    traceback: str = ""
    warnings: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Pilot(Outcome):
    """A case's first run, alone. It checks and plans; its times enter no estimate."""

    setup_s: float = 0.0
    first_call_s: float = 0.0
    call_s: float = 0.0
    warmup_calls: int = 0
    drift: int = 0
    flags: dict[str, Any] = field(default_factory=dict)
    flops: float | None = None
    bytes: float | None = None
    items: float | None = None
    traffic: float | None = None
    operators: float | None = None
    dtype: str = "float32"
    compile_s: float | None = None
    graphs: int | None = None
    graph_breaks: int | None = None
    peak_bytes: int | None = None
    held_bytes: int | None = None
    reference: int | None = None  # the case whose output this one's was held to
    max_error: float | None = None
    relative_error: float | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Trial(Outcome):
    """One case in one round. Sample i averages `loops` calls and was taken in turn `turns[i]`."""

    loops: int = 0
    seconds: list[float] = field(default_factory=list)
    turns: list[int] = field(default_factory=list)
    phases: dict[str, list[float]] = field(default_factory=dict)
    first_call_s: float | None = None
    page_faults: float | None = None
    place: int | None = None  # among the round's set-ups
    pace_s: float | None = None  # a fixed loop, timed between the samples
    waiting: float | None = None  # the share of the time that a thread waited for a core


@dataclass(kw_only=True)
class Round:
    """Trials that took turns. `apart` says why each had a process of its own, if it had."""

    number: int
    trials: list[Trial]
    apart: str = ""
    load: float | None = None
    copy_s: float | None = None  # a fixed copy, timed after some rounds


@dataclass(kw_only=True)
class Ceilings:
    """The machine's limits at one thread count, as seen at one moment."""

    threads: int
    call_s: float  # an operator on one element
    flops_per_s: dict[str, float] = field(default_factory=dict)  # by dtype
    kernels: dict[str, str] = field(default_factory=dict)  # the one that reached each
    bytes_per_s: list[tuple[int, float]] = field(default_factory=list)  # by working-set size


Record = Pilot | Round | Ceilings
