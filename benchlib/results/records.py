"""What measuring produces. Records are stored field by field, so this file defines the format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from benchlib.spec.failures import Status

T = TypeVar("T")

FAILURES: tuple[Status, ...] = ("mismatch", "error", "out_of_memory", "timeout", "crashed")
FINAL_STATUSES: tuple[Status, ...] = ("unsupported", "mismatch")  # trying again changes nothing

# Where a round runs: in a fork of the caller, in the caller, or in a new Python.
PlaceName = Literal["fork", "caller", "new"]

# How a call uses the GPU. Only "timed" has a time on the GPU's own clock.
GpuUse = Literal["timed", "none", "waits", "other stream"]
WHY_NO_DEVICE_TIME: dict[GpuUse, str] = {
    "none": "The call launches nothing on the GPU.",
    "waits": (
        "The call waits for the GPU, as .item() and .cpu() do, or launches over 1,000 kernels, "
        "and then its launching can't be hidden."
    ),
    "other stream": "The call has work on another stream or GPU, which the GPU's clock would miss.",
}

# A call that is this much quicker on values that it has seen must not get them twice.
CACHE_FACTOR = 1.5
# A smaller gain counts too if the workload changes its objects, as it would by filling a cache.
PARTIAL_CACHE_FACTOR = 1.1
# The times of single calls that differ by less than this are mostly noise.
_SMALLEST_SAVING_S = 1e-5

# Rounding errors grow as state moves, so such a workload is checked on only this many items.
REPLAYED_ITEMS = 4

# About what a page fault costs, with the clearing of its page.
PAGE_FAULT_S = 1e-6

# A trial is "crowded" if other work has kept it waiting for this share of the time that counts.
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
    stored_warnings: list[str] = field(default_factory=list)  # format 1 has sentences, not facts


@dataclass(kw_only=True)
class HeldSampling:
    """How to take a sample on the GPU's clock."""

    loops: int
    launch_s: list[float]  # the host's time for one call, in each phase


@dataclass(kw_only=True)
class GpuState:
    """The GPU during one trial. What NVML does not tell is None."""

    sm_mhz: float | None = None  # the median of the readings between samples
    max_sm_mhz: float | None = None
    memory_mhz: float | None = None
    throttle_reasons: list[str] = field(default_factory=list)
    temperature_c: float | None = None
    power_limit_w: float | None = None
    other_processes: int | None = None  # with a context on it, apart from benchlib and its caller
    delayed_share: float = 0.0  # of the empty kernels between samples: those that had to wait
    is_exclusive: bool = False  # whether only one process at a time may use it


@dataclass(kw_only=True)
class BothClocks:
    """Seconds per call, in the turns in which both the wall clock and the GPU's were read."""

    turns: list[int] = field(default_factory=list)
    wall_s: list[float] = field(default_factory=list)
    device_s: list[float] = field(default_factory=list)  # the GPU's work, with launching hidden
    host_s: list[float] = field(default_factory=list)  # the launching


@dataclass(kw_only=True)
class Warmup:
    """How the time of a call develops after a set-up."""

    call_s: float = 0.0  # the typical time of one call after the warm-up
    mean_s: float = 0.0  # like `call_s`, with the slow calls
    untimed_s: float = 0.0  # what a reset adds to each call
    calls: int = 0  # how many calls pass before the time is steady
    trend: int = 0  # +1 or -1 if the time kept rising or falling
    cycle_calls: int = 0  # if a slow call recurs: the number of calls from one to the next
    spinning_s: float = 0.0  # in a shared process: how long its threads spin after the last call
    runs_ahead: bool = False  # whether its threads or child processes work between its calls


@dataclass(kw_only=True)
class Writes:
    """What a case changes of the objects that it is given."""

    objects: bool = False  # anything at all
    large_arrays: bool = False
    past_torch: bool = False  # a large array, in a way that torch has not counted


@dataclass(kw_only=True)
class ProcessUse:
    """What a case needs of its process, and what it does to the objects that it holds."""

    active_threads: int | None = None
    has_own_luck: bool = True  # False if a new side would have the same process and objects
    wears_out: bool = False  # whether it reads an iterator, which many rounds could use up
    holds_fixed_memory: bool = False  # whether only a new set-up can give it new buffers
    can_wait: bool = True  # whether it may stay set up while other groups take their rounds
    changes_given: bool = False  # in a shared process: whether it changes the caller's objects
    leaves_changes: bool = False  # whether some of those changes can't be undone
    writes: Writes = field(default_factory=Writes)
    array_bytes: int = 0  # of the large arrays that it holds
    given_bytes: int = 0  # of the large arrays that it uses and has not made itself
    given_memory: int | None = None  # a digest of their addresses


@dataclass(kw_only=True)
class Work:
    """The work in one call, as the Workload declares it."""

    flops: float | None = None
    bytes: float | None = None
    items: float | None = None
    item_name: str | None = None
    traffic: float | None = None
    operators: float | None = None
    dtype: str = "float32"
    uncountable: dict[str, str] = field(default_factory=dict)  # by amount: why it has no count
    count_errors: dict[str, str] = field(default_factory=dict)  # by amount: what counting raised


@dataclass(kw_only=True)
class Compilation:
    """What torch.compile did."""

    seconds: float | None = None
    graphs: int | None = None
    graph_breaks: int | None = None
    reached_limit: bool = False  # on recompiling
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
    operators: int = 0  # that have rounded to 16 bits
    tf32: bool = False  # whether a GPU has rounded products to TF32
    has_kinks: bool = False  # whether the derivative of an operator jumps, as ReLU's does


@dataclass(kw_only=True)
class OutputCheck:
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    loosened_for: str = ""  # the arithmetic that has set the tolerance, if the outputs' has not
    tells_apart: bool = True  # False if a wrong answer would have passed too
    reference: int | None = None  # the case whose output this one's was compared with
    max_error: float | None = None
    relative_error: float | None = None
    gradients: int = 0  # how many agree with the reference's; for that one, how many it has
    unchecked: list[str] = field(default_factory=list)  # parts that can't be compared
    is_informative: bool = True  # False if the outputs hold only None, zeros, inf or NaN
    is_undecided: bool = False  # the outputs differ, but the variants had other states at the start
    # Why the outputs of a test's two revisions were not compared.
    obstacle: Literal["not repeatable", "not comparable", "changed test"] | None = None
    repeats: bool = False  # for the reference: whether each call gives the same output


@dataclass(kw_only=True)
class Signs:
    """Signs that the timed calls may do other work than the user means."""

    changed_inputs: list[int] = field(default_factory=list)  # positions among `compare`'s arguments
    changed_variables: list[str] = field(default_factory=list)  # of a statement in `%%compare`
    returns_old_result: bool = False
    records_gradients: bool = False  # whether its output is part of an autograd graph
    new_values_s: float | None = None  # the time of a call on values that it has never seen
    repeated_values_s: float | None = None  # and of the next call on the same values
    layer_in_train_mode: str = ""  # its kind, if no gradient is computed

    @property
    def gain_from_repeats(self) -> float:
        """How many times quicker a call is on values that it has seen."""
        new_s, repeated_s = self.new_values_s or 0, self.repeated_values_s or 0
        return new_s / repeated_s if repeated_s and new_s - repeated_s > _SMALLEST_SAVING_S else 1.0


@dataclass(kw_only=True)
class DataUse:
    """Which part of the user's data a case may be timed on."""

    checked: int  # the items that the pilot has called it on: the first ones of the sample
    read: int  # the items from which the sample was drawn
    total: int | None  # None if the data has no length, and was not read to its end
    seconds: dict[str, float] = field(default_factory=dict)  # of those calls, by the input's name


@dataclass(kw_only=True)
class InputUse:
    """What a pilot has found out about `inputs`."""

    vary: bool = True
    sizes_vary: bool = False
    size_bytes: int = 0  # of the largest
    draw_s: float = 0.0  # to make one
    prepare_s: float = 0.0  # to get one ready that has been made
    call_s: float = 0.0  # the mean time of a call on a new one
    data: DataUse | None = None


@dataclass(kw_only=True)
class Sources:
    """What a case has imported, opened and read. It is recorded for environments and for resume."""

    digest: str | None = None  # of the user's modules and files, in a compared environment
    has_changed_test: bool = False  # whether the baseline has another form of its pytest test
    # Digests by path, from the working folder. A folder's is of the names in it.
    files: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # digests of environment variables


@dataclass(kw_only=True)
class Pilot(Outcome):
    """A case's first run, on a side of its own. Its times plan the rounds and enter no estimate."""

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

    count: int  # of different ones
    are_new: bool  # whether no call could gain from having seen its input before
    is_pooled: bool = False  # whether its calls have met them more than once
    recompilations: int = 0  # turns that compiled, and so were taken again
    # The mean time of a call by the input's name, if they have different names.
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass(kw_only=True)
class Trial(Outcome):
    """The samples of one case in one round."""

    loops: int = 0  # the number of calls in each sample
    seconds: list[float] = field(default_factory=list)  # each sample's mean time per call
    turns: list[int] = field(default_factory=list)  # the turn in which each sample was taken
    # By turn, if other work has disturbed its samples: the share of their time that they waited.
    disturbed: dict[int, float] = field(default_factory=dict)
    retaken: list[int] = field(default_factory=list)  # turns that another one replaces
    phases: dict[str, list[float]] = field(default_factory=dict)  # like `seconds`, for each phase
    keeps_luck: bool = False  # whether it has the side, and so the luck, of an earlier round
    first_call_s: float | None = None  # only on a new side
    page_faults: float | None = None  # per call
    pace_s: float | None = None  # the CPU's speed: the time of a fixed loop between the samples
    active_threads: int | None = None  # in the whole process, during the turns
    clock_s: float | None = None  # what reading the clock adds, if it is read around every call
    # A digest of the addresses of the caller's memory that it used, if any could not be moved.
    fixed_memory: int | None = None
    decay: Decay | None = None
    inputs: TimedInputs | None = None
    gpu: GpuState | None = None
    both_clocks: BothClocks | None = None

    def counted(self, values: Sequence[T]) -> Sequence[T]:
        """Of `values`, which has one item for each sample, those that enter the estimates."""
        if not self.retaken:
            return values
        retaken = set(self.retaken)
        return [v for v, turn in zip(values, self.turns, strict=True) if turn not in retaken]

    @property
    def waiting_share(self) -> float:
        """The share of the counted time for which other work has kept it waiting."""
        if not self.disturbed:
            return 0.0
        samples = self.counted(list(zip(self.seconds, self.turns, strict=True)))
        waited_s = sum(seconds * self.disturbed.get(turn, 0) for seconds, turn in samples)
        return waited_s and waited_s / sum(seconds for seconds, _ in samples)

    @property
    def is_crowded(self) -> bool:
        return self.waiting_share > _CROWDED_SHARE


@dataclass(kw_only=True)
class Round:
    """The trials of the variants that took turns."""

    number: int
    trials: list[Trial]
    apart: str = ""  # why each variant had its own process; empty if they shared one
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
    gpu_cache_bytes: int | None = None  # a GPU has no limit for data that may lie in this cache

    def bandwidth(self, working_set: float) -> float:
        """The best rate at this size or above. Small sizes measure low because of call overhead."""
        sizes = [size for size, _ in self.bytes_per_s]
        start = max((size for size in sizes if size <= working_set), default=sizes[0])
        return max(rate for size, rate in self.bytes_per_s if size >= start)


@dataclass(kw_only=True)
class ProfilePart:
    """The calls of one operator from one place, on one kind of input. Unknown texts are empty."""

    operator: str
    own_s: float = 0.0  # in one call of the workload, without the operators that it calls
    calls: float = 0.0
    module: str = ""
    module_type: str = ""
    line: str = ""
    code: str = ""
    called_by: str = ""  # the outermost operator around it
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
