"""The records that a measurement produces. Their fields define the format of stored runs.

docs/method.md and docs/architecture.md explain the terms, such as pilot, side and trial. A side's
*luck* is the chance effect of its process and its memory addresses on its speed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from benchlib.spec.failures import Status

T = TypeVar("T")

FAILURES: tuple[Status, ...] = ("mismatch", "error", "out_of_memory", "timeout", "crashed")
FINAL_STATUSES: tuple[Status, ...] = ("unsupported", "mismatch")  # trying again changes nothing

# Where a round runs: in a fork of the caller, in the caller, or in a new Python.
PlaceName = Literal["fork", "caller", "new"]

# How a call uses the GPU. Only a "timed" call has a device time.
GpuUse = Literal["timed", "none", "waits", "other stream"]
WHY_NO_DEVICE_TIME: dict[GpuUse, str] = {
    "none": "The call launches nothing on the GPU.",
    "waits": (
        "The call waits for the GPU, as .item() and .cpu() do, or launches over 1,000 kernels, "
        "so its GPU time can't be separated from the time to launch them."
    ),
    "other stream": "The call has work on another stream or GPU, which the GPU's clock would miss.",
}

# If a call is this many times faster on repeated values, no input may be repeated for it.
CACHE_FACTOR = 1.5
# A smaller gain counts too if the workload changes its objects, as it would by filling a cache.
PARTIAL_CACHE_FACTOR = 1.1
# The times of single calls that differ by less than this are mostly noise.
_SMALLEST_SAVING_S = 1e-5

# Rounding errors accumulate in a workload that has state, so it is checked on only this many items.
REPLAYED_ITEMS = 4

# The approximate cost of a page fault, including the time to clear the page.
PAGE_FAULT_S = 1e-6

# A trial is "crowded" if its counted turns have spent this share of their time waiting for a core.
_CROWDED_SHARE = 0.1

# In a profile, these stand in for the name of an operator and of a module.
OUTSIDE_OPERATORS = "(outside operators)"
ROOT_MODULE = "(the model's own code)"


@dataclass(kw_only=True)
class Outcome:
    """How one attempt at a case ended. `case` is an index into the manifest's cases."""

    case: int
    status: Status = "ok"
    reason: str = ""
    traceback: str = ""
    # Only format 1 stores warnings as text.
    stored_warnings: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class HeldSampling:
    """How to sample on the GPU's clock, with the GPU held back until all calls are launched."""

    loops: int  # the number of calls in each sample
    launch_s: list[float]  # the CPU's time to launch one call, in each phase


@dataclass(kw_only=True)
class GpuState:
    """The state of the GPU during one trial. A value that NVML does not report is None."""

    sm_mhz: float | None = None  # the median of the readings between samples
    max_sm_mhz: float | None = None
    memory_mhz: float | None = None
    throttle_reasons: list[str] = field(default_factory=list)
    temperature_c: float | None = None
    power_limit_w: float | None = None
    # Processes that have a context on the GPU, other than benchlib and its caller.
    other_processes: int | None = None
    delayed_share: float = 0.0  # the share of the empty probe kernels that other work delayed
    is_exclusive: bool = False  # whether only one process at a time may use the GPU


@dataclass(kw_only=True)
class BothClocks:
    """Seconds per call, in the turns in which both the wall clock and the GPU's were read."""

    turns: list[int] = field(default_factory=list)
    wall_s: list[float] = field(default_factory=list)
    device_s: list[float] = field(default_factory=list)  # the GPU's time, without launching
    host_s: list[float] = field(default_factory=list)  # the CPU's time to launch the kernels


@dataclass(kw_only=True)
class Warmup:
    """How the time of a call develops after a set-up."""

    call_s: float = 0.0  # the typical time of one call after the warm-up
    mean_s: float = 0.0  # like `call_s`, but including slow calls
    untimed_s: float = 0.0  # what a reset adds to each call
    calls: int = 0  # how many calls pass before the time is steady
    trend: int = 0  # +1 or -1 if the time kept rising or falling
    cycle_calls: int = 0  # if a slow call recurs: the number of calls from one to the next
    spinning_s: float = 0.0  # in a shared process: how long threads spin after the last call
    runs_ahead: bool = False  # whether its threads or child processes work between its calls


@dataclass(kw_only=True)
class Writes:
    """Which changes a case makes to the objects that it is given."""

    objects: bool = False  # whether it changes anything at all
    large_arrays: bool = False
    past_torch: bool = False  # whether it writes to a large array without torch recording the write


@dataclass(kw_only=True)
class ProcessUse:
    """What a case needs of its process, and what it does to the objects that it holds."""

    active_threads: int | None = None
    has_own_luck: bool = True  # False if a new side would get the same process and the same objects
    wears_out: bool = False  # whether it reads an iterator, which many rounds could use up
    holds_fixed_memory: bool = False  # whether only a new set-up can give it new buffers
    can_wait: bool = True  # whether it may stay set up while other groups take their rounds
    changes_given: bool = False  # in a shared process: whether it changes the caller's objects
    leaves_changes: bool = False  # whether some of those changes can't be undone
    writes: Writes = field(default_factory=Writes)
    array_bytes: int = 0  # the size of the large arrays that it holds
    given_bytes: int = 0  # the size of the large arrays that it uses but did not create
    given_memory: int | None = None  # a digest of their addresses


@dataclass(kw_only=True)
class Work:
    """The work in one call, as the Workload declares it."""

    flops: float | None = None
    bytes: float | None = None
    items: float | None = None
    item_name: str | None = None
    traffic: float | None = None  # the bytes of the cache lines that a call touches
    operators: float | None = None  # the number of operators that a call launches
    dtype: str = "float32"
    uncountable: dict[str, str] = field(default_factory=dict)  # why an amount can't be counted
    count_errors: dict[str, str] = field(default_factory=dict)  # the error from counting an amount


@dataclass(kw_only=True)
class Compilation:
    """What torch.compile did."""

    seconds: float | None = None
    graphs: int | None = None
    graph_breaks: int | None = None
    reached_limit: bool = False  # whether it reached the recompile limit
    recompilations: int = 0  # graphs that were compiled after the first call


@dataclass(kw_only=True)
class MemoryUse:
    peak_bytes: int | None = None
    held_bytes: int | None = None
    saved_bytes: int | None = None  # with `backward`: what the forward pass keeps for it
    workspace_bytes: int | None = None  # what cuBLAS holds, which `held_bytes` leaves out
    # Why there are no figures.
    obstacle: Literal["no meter", "no process", "child processes", "own arena"] | None = None


@dataclass(kw_only=True)
class GpuWork:
    """How a call uses a CUDA GPU."""

    use: GpuUse | None = None
    held_sampling: HeldSampling | None = None
    uses_tf32: bool = False


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """The least precise floats that a call's operators have computed."""

    dtype: str = ""
    operators: int = 0  # the number of operators that rounded to 16 bits
    tf32: bool = False  # whether a GPU has rounded products to TF32
    has_kinks: bool = False  # whether the derivative of an operator jumps, as ReLU's does


@dataclass(kw_only=True)
class OutputCheck:
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    # The lower precision that set the tolerance, if the outputs' dtype did not.
    loosened_for: str = ""
    tells_apart: bool = True  # False if a wrong answer would have passed too
    reference: int | None = None  # the case whose output this one's was compared with
    max_error: float | None = None
    relative_error: float | None = None
    gradients: int = 0  # the number that agree with the reference; for the reference, its total
    unchecked: list[str] = field(default_factory=list)  # parts that can't be compared
    is_informative: bool = True  # False if the outputs hold only None, zeros, inf or NaN
    is_undecided: bool = False  # the outputs differ, but the variants started from different states
    # Why the outputs of a test's two revisions were not compared.
    obstacle: Literal["not repeatable", "not comparable", "changed test"] | None = None
    repeats: bool = False  # for the reference: whether each call gives the same output


@dataclass(kw_only=True)
class Signs:
    """Signs that the timed calls may do different work than the user intends."""

    changed_inputs: list[int] = field(default_factory=list)  # positions among `compare`'s arguments
    changed_variables: list[str] = field(default_factory=list)  # of a statement in `%%compare`
    returns_old_result: bool = False
    records_gradients: bool = False  # whether its output is part of an autograd graph
    new_values_s: float | None = None  # the time of a call on values that it has never seen
    repeated_values_s: float | None = None  # the time of the next call on the same values
    # The class name of a layer that is in train mode, although no gradient is computed.
    layer_in_train_mode: str = ""

    @property
    def gain_from_repeats(self) -> float:
        """The factor by which a call is faster on values that it has already seen."""
        new_s, repeated_s = self.new_values_s or 0, self.repeated_values_s or 0
        if repeated_s and new_s - repeated_s > _SMALLEST_SAVING_S:
            return new_s / repeated_s
        return 1.0


@dataclass(kw_only=True)
class DataUse:
    """Which part of the user's data a case may be timed on."""

    checked: int  # the number of selected items that the pilot used
    read: int  # the number of items from which they were selected
    total: int | None  # None if the data has no length, and was not read to its end
    seconds: dict[str, float] = field(default_factory=dict)  # the pilot's times, by input name


@dataclass(kw_only=True)
class InputUse:
    """What a pilot has found out about `inputs`."""

    vary: bool = True
    sizes_vary: bool = False
    size_bytes: int = 0  # the size of the largest input
    draw_s: float = 0.0  # the time to create an input
    prepare_s: float = 0.0  # the time to prepare an existing input for a call
    call_s: float = 0.0  # the mean time of a call on a new input
    data: DataUse | None = None


@dataclass(kw_only=True)
class Sources:
    """The modules, files and variables that a case has read, for environments and for resuming."""

    digest: str | None = None  # of the user's modules and files, in a compared environment
    has_changed_test: bool = False  # whether the pytest test differs from the baseline's
    # Digests by path, relative to the working folder. A folder's digest covers the names in it.
    files: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # digests of environment variables


@dataclass(kw_only=True)
class Pilot(Outcome):
    """A case's first run, on its own side. Its times are used only to plan the rounds."""

    is_absent: bool = False  # whether it is "unsupported" because its revision lacks the benchmark
    setup_s: float = 0.0
    first_call_s: float = 0.0
    warmup: Warmup = field(default_factory=Warmup)
    process: ProcessUse = field(default_factory=ProcessUse)
    work: Work = field(default_factory=Work)
    compilation: Compilation = field(default_factory=Compilation)
    memory: MemoryUse = field(default_factory=MemoryUse)
    gpu: GpuWork = field(default_factory=GpuWork)
    check: OutputCheck = field(default_factory=OutputCheck)
    signs: Signs = field(default_factory=Signs)
    inputs: InputUse | None = None
    sources: Sources = field(default_factory=Sources)
    details: dict[str, Any] = field(default_factory=dict)  # the user's own columns


@dataclass(kw_only=True)
class Decay:
    """An array that repeated calls have turned into special values."""

    array: str
    values: list[str]  # "NaN", "inf", "denormals" or "zeros"


@dataclass(kw_only=True)
class TimedInputs:
    """The inputs of one trial."""

    count: int  # the number of different inputs
    are_new: bool  # true if no timed call could reuse a result that was cached for its input
    is_pooled: bool = False  # whether inputs were used more than once
    recompilations: int = 0  # the number of turns that compiled, and so were repeated
    # The mean time of a call by the input's name, if they have different names.
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass(kw_only=True)
class Trial(Outcome):
    """The samples of one case in one round."""

    loops: int = 0  # the number of calls in each sample
    seconds: list[float] = field(default_factory=list)  # each sample's mean time per call
    turns: list[int] = field(default_factory=list)  # the turn in which each sample was taken
    # For each turn that other work has disturbed: the share of its time spent waiting for a core.
    disturbed: dict[int, float] = field(default_factory=dict)
    retaken: list[int] = field(default_factory=list)  # turns that were repeated and do not count
    phases: dict[str, list[float]] = field(default_factory=dict)  # like `seconds`, for each phase
    keeps_luck: bool = False  # whether it reuses the side of an earlier round
    first_call_s: float | None = None  # set only for a new side
    page_faults: float | None = None  # per call
    pace_s: float | None = None  # the CPU's speed: the time of a fixed loop between the samples
    active_threads: int | None = None  # in the whole process, during the turns
    clock_s: float | None = None  # what reading the clock adds, if it is read around every call
    # A digest of the addresses of any memory from the caller that it used and that could not be
    # moved.
    fixed_memory: int | None = None
    decay: Decay | None = None
    inputs: TimedInputs | None = None
    gpu: GpuState | None = None
    both_clocks: BothClocks | None = None

    def counted(self, values: Sequence[T]) -> Sequence[T]:
        """Return the items of `values`, one for each sample, that enter the estimates."""
        if not self.retaken:
            return values
        retaken = set(self.retaken)
        return [v for v, turn in zip(values, self.turns, strict=True) if turn not in retaken]

    @property
    def waiting_share(self) -> float:
        """The share of the counted time that the trial spent waiting for a core."""
        if not self.disturbed:
            return 0.0
        samples = self.counted(list(zip(self.seconds, self.turns, strict=True)))
        waited_s = sum(seconds * self.disturbed.get(turn, 0) for seconds, turn in samples)
        if not waited_s:
            return 0.0
        return waited_s / sum(seconds for seconds, _ in samples)

    @property
    def is_crowded(self) -> bool:
        return self.waiting_share > _CROWDED_SHARE


@dataclass(kw_only=True)
class Round:
    """The trials of the variants that took turns."""

    number: int
    trials: list[Trial]
    apart: str = ""  # a text for reports if each variant had its own process, or else empty
    reused_process: bool = False  # whether its process had served an earlier round
    place: PlaceName = "new"
    why_no_fork: str = ""


@dataclass(kw_only=True)
class Ceilings:
    """The best rates that the machine reached with one thread count."""

    threads: int
    call_s: float  # the time of an operator on one element
    flops_per_s: dict[str, float] = field(default_factory=dict)  # by dtype
    kernels: dict[str, str] = field(default_factory=dict)  # the kernel that reached each of those
    bytes_per_s: list[tuple[int, float]] = field(default_factory=list)  # by working-set size
    gpu_cache_bytes: int | None = None  # no bandwidth limit applies to data that fits in this cache

    def bandwidth(self, working_set: float) -> float:
        """Return the best rate, in bytes per second, at this working-set size or above.

        Small sizes measure too low because of call overhead.
        """
        sizes = [size for size, _ in self.bytes_per_s]
        start = max((size for size in sizes if size <= working_set), default=sizes[0])
        return max(rate for size, rate in self.bytes_per_s if size >= start)


@dataclass(kw_only=True)
class ProfilePart:
    """The calls of one operator from one place, on one kind of input. Unknown strings are empty."""

    operator: str
    own_s: float = 0.0  # the self time in one call of the workload, without nested operators
    calls: float = 0.0
    module: str = ""
    module_type: str = ""
    line: str = ""
    code: str = ""
    called_by: str = ""  # the outermost operator that encloses it
    shapes: str = ""
    dtypes: str = ""


@dataclass(kw_only=True)
class CallProfile:
    """Where one case's time went, in one round of profiling."""

    case: int
    failure: str = ""
    unprofiled_s: float = 0.0
    parts: list[ProfilePart] = field(default_factory=list)
    module_calls: dict[str, int] = field(default_factory=dict)


@dataclass(kw_only=True)
class Profiles:
    """One round of `explain=True`: the variants that took turns under the profiler."""

    profiles: list[CallProfile]


Record = Pilot | Round | Ceilings | Profiles
