"""The `Workload` that a set-up function returns, and benchlib's own set-up functions."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, cast

from benchlib.errors import InputError
from benchlib.spec.cases import RESERVED_COLUMNS

Setup = Callable[..., Any]
Check = Callable[[Any, Any], Any]  # takes the expected and the actual output; True if they agree
Amount = float | Callable[[], float | None] | None

AMOUNTS = ("flops", "bytes", "items", "traffic", "operators")
DTYPES = ("float64", "float32", "float16", "bfloat16")


class Arguments(NamedTuple):
    positional: Sequence[Any]
    keywords: Mapping[str, Any]


@dataclass(frozen=True)
class Data:
    """The user's inputs, or a random sample of them, in a random order."""

    items: Sequence[Arguments]
    positions: Sequence[int]  # each item's position in the user's order
    read: int  # the number of items from which the sample was drawn
    total: int | None  # None if the data has no length, and was not read to its end


@dataclass(frozen=True)
class Workload:
    """The work to time, for when a plain callable is not enough. Give either `call` or `phases`.

    Attributes:
        call: The function to time.
        phases: Named steps, which are timed separately and in total. A step that requires an
            argument gets the result of the step before it.
        inputs: The source of new arguments for each call of `call`, or of the first phase. It is a
            function that draws them, or a list, as for `compare`. Drawing is not timed.
        reset: A function that runs untimed before every call.
        output: A function that returns what to check after a call. By default, benchlib checks the
            last result that is not None, and the gradients that the call writes.
        flops: The floating-point operations in one call, for rates. This and the next four may
            each be a function, which runs once and is not timed.
        bytes: The bytes that one call reads and writes.
        items: The number of examples, tokens or other things that one call handles.
        traffic: The bytes in the cache lines that a call touches. The default is `bytes`.
        operators: The number of operators that a call launches. The default is 1.
        item_name: What `items` counts, in the plural. With "tokens", tables say tokens/s.
        dtype: The dtype of the arithmetic, for the comparison with the machine's limits.
        compile_s: The seconds that the set-up spent compiling, if it did not use torch.compile.
        rtol: The relative tolerance for comparing the output with the baseline's. The default
            depends on the dtype.
        atol: The absolute tolerance for that comparison.
        singly: Whether to time each call separately, however short it is, so that slow calls show.
        details: A function that returns a dict of extra columns for the table. It runs once,
            untimed, after the first calls.
    """

    call: Callable[..., Any] | None = None
    _: KW_ONLY
    phases: Mapping[str, Callable[..., Any]] | None = None
    inputs: Callable[[], Any] | list[Any] | Data | None = None
    reset: Callable[[], Any] | None = None
    output: Callable[[], Any] | None = None
    flops: Amount = None
    bytes: Amount = None
    items: Amount = None
    traffic: Amount = None
    operators: Amount = None
    dtype: Any = "float32"
    compile_s: float | None = None
    rtol: float | None = None
    atol: float | None = None
    details: Callable[[], Mapping[str, Any]] | None = None
    singly: bool = False
    item_name: str | None = None

    def __post_init__(self) -> None:
        has_call, has_phases = self.call is not None, bool(self.phases)
        if has_call == has_phases:
            raise TypeError("A Workload takes either a callable or phases={name: callable}.")
        if self.phases is not None and not isinstance(self.phases, Mapping):
            raise TypeError("A Workload's phases must be a dict of names and callables.")
        if not (callable(self.inputs) or isinstance(self.inputs, list | Data | None)):
            raise TypeError("A Workload's inputs must be a function that draws them, or a list.")
        hooks = {name: getattr(self, name) for name in ("call", "reset", "output", "details")}
        given = [(name, hook) for name, hook in hooks.items() if hook is not None]
        for name, step in [*given, *(self.phases or {}).items()]:
            if not callable(step):
                raise TypeError(f"Workload: {name} must be callable, not {type(step).__name__}.")
        for name in self.phases or ():
            if not isinstance(name, str) or f"{name}_s" in RESERVED_COLUMNS:
                raise ValueError(
                    f"Workload: a phase can't be named {name!r}. Use a string that does not clash "
                    "with one of benchlib's own columns."
                )
        if self.item_name is not None and not (isinstance(self.item_name, str) and self.item_name):
            raise ValueError("Workload: item_name must be a word, such as 'tokens'.")
        dtype = getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")
        if dtype not in DTYPES:
            raise ValueError(f"Workload: dtype must be one of {', '.join(DTYPES)}, not {dtype}.")
        object.__setattr__(self, "dtype", dtype)
        for name in (*AMOUNTS, "compile_s", "rtol", "atol"):
            value = getattr(self, name)
            is_counted_later = callable(value) and name in AMOUNTS
            if is_counted_later:
                continue
            if problem := _number_problem(name, value):
                raise ValueError(f"Workload: {problem}")

    @property
    def steps(self) -> list[Callable[..., Any]]:
        return list(self.phases.values()) if self.phases else [cast(Callable[..., Any], self.call)]


@dataclass(frozen=True)
class Statement(Workload):
    """One side of `%%compare`, with the notebook's variables that it names."""

    variables: Mapping[str, Any] = field(default_factory=dict)
    # Runs the statement once for each item of its argument, without the cost of a function call.
    loop: Callable[[Iterable[None]], None] | None = None
    # With `backward`, the tensors that any of the statements names. They take the place of the
    # arguments, which a statement does not have.
    differentiated: Sequence[Any] = ()


@dataclass(frozen=True)
class Statements:
    """The set-up of `%%compare`."""

    functions: Mapping[str, Callable[..., Any]]
    loops: Mapping[str, Callable[[Iterable[None]], None] | None]
    named: Mapping[str, set[str]]  # the variables that each statement reads
    inputs: Data | None
    tolerances: Mapping[str, Any]
    differentiated: Sequence[Any] = ()

    def __call__(self, variant: str) -> Statement:
        function = self.functions[variant]
        known = function.__globals__ | {
            parameter.name: parameter.default
            for parameter in inspect.signature(function).parameters.values()
            if parameter.default is not parameter.empty
        }
        variables = {name: known[name] for name in self.named[variant] & known.keys()}
        return Statement(
            function,
            inputs=self.inputs,
            variables=variables,
            loop=self.loops[variant],
            differentiated=self.differentiated,
            **self.tolerances,
        )


@dataclass(frozen=True)
class WithTeardown(Workload):
    """A workload with a step that runs untimed after every call. It must have a `reset` too."""

    teardown: Callable[[], Any] = field(kw_only=True)


@dataclass(frozen=True)
class EvenWork(Workload):
    """A workload whose calls all do the same work, even though they write to its state."""


@dataclass(frozen=True)
class TwoPartCall(EvenWork):
    """One call that is reported as two phases.

    The first step makes the whole call, and the second step does nothing.
    """

    # Returns the first phase's time in the last call.
    first_part_s: Callable[[], float] = field(kw_only=True)


@dataclass(frozen=True)
class NetworkStep(EvenWork):
    """A step of a deep network. Its `rtol` is for float32, so TF32 gets a looser one."""

    tf32_rtol: float = 0.0
    # Overrides the usual check of the outputs. It takes the snapshots of the two outputs, the usual
    # check's result (an Agreement) and whether this is the first call. It returns a new Agreement.
    judge: Callable[[Any, Any, Any, bool], Any] | None = None


def _number_problem(name: str, value: Any) -> str | None:
    if value is None or (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        return None
    return f"{name} must be a number that is finite and at least 0, but it is {value!r}."


def check_tolerances(rtol: Any, atol: Any) -> None:
    """Raise InputError for a bad tolerance in the caller, before any case fails on it."""
    if problem := _number_problem("rtol", rtol) or _number_problem("atol", atol):
        raise InputError(problem)


def as_workload(returned: Any) -> Workload:
    """Convert the result of a set-up function to a Workload."""
    if isinstance(returned, Workload):
        return returned
    if not callable(returned):
        raise TypeError(
            f"The set-up returned {type(returned).__name__}. It must return the thing to time: "
            "a callable such as `lambda: a @ b`, or a benchlib.Workload."
        )
    return Workload(returned)


@dataclass(frozen=True)
class Functions:
    """The set-up behind `compare`. It returns one of the functions, with its inputs."""

    functions: Mapping[str, Callable[..., Any]]
    inputs: Callable[..., Any] | Data | None
    rtol: float | None
    atol: float | None

    def __call__(self, variant: str, **axes: Any) -> Workload:
        inputs = functools.partial(self.inputs, **axes) if callable(self.inputs) else self.inputs
        return Workload(self.functions[variant], inputs=inputs, rtol=self.rtol, atol=self.atol)


@dataclass(frozen=True)
class Given:
    """The set-up of a workload that exists already, as in a test."""

    workload: Workload

    def __call__(self, **axes: Any) -> Workload:
        return self.workload


# These set-ups create nothing. They only return objects that the caller has created.
READY_SET_UPS = (Functions, Statements, Given)
