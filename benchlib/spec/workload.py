"""What a set-up function returns."""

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
Check = Callable[[Any, Any], Any]  # given the expected and the actual output, whether they agree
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
    positions: Sequence[int]  # of each item in the user's order
    read: int  # the items from which the sample was drawn
    total: int | None  # None if the data has no length, and was not read to its end


@dataclass(frozen=True)
class Workload:
    """The thing to time, when a bare callable is not enough. Give `call` or `phases`.

    Attributes:
        call: Timed as a whole.
        phases: Named steps, timed apart and in total. A step that requires an argument gets the
            result of the step before it.
        inputs: Gives `call`, or the first phase, other arguments each time, untimed. It is a
            function that draws them, or a list, as for `compare`.
        reset: Runs untimed before every call.
        output: Gives what to check after a call. By default, the last result that is not None, and
            the gradients that the call writes.
        flops: The arithmetic in one call, for rates. Like the next four, it may be a function,
            which runs once, untimed.
        bytes: The data that one call reads and writes.
        items: The examples, tokens or other things that one call handles.
        traffic: The bytes in the cache lines that a call touches; by default `bytes`.
        operators: The operators that a call launches; by default 1.
        item_name: What `items` counts, in the plural. With "tokens", tables say tokens/s.
        dtype: The type of its arithmetic, for the machine's limits.
        compile_s: How long the set-up compiled, if not through torch.compile.
        rtol: How far the output may be from the baseline's, as a share. The default follows
            the dtype.
        atol: The same as an amount.
        singly: Each call is a sample of its own, however short, so that slow calls show.
        details: Runs once, untimed, after the first calls. Its dict becomes columns of the table.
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
        if (self.call is None) == (not self.phases):
            raise TypeError("A Workload takes either a callable or phases={name: callable}.")
        if self.phases is not None and not isinstance(self.phases, Mapping):
            raise TypeError("A Workload's phases are a dict of names and callables.")
        if not (callable(self.inputs) or isinstance(self.inputs, list | Data | None)):
            raise TypeError("A Workload's inputs are a function that draws them, or a list.")
        hooks = {name: getattr(self, name) for name in ("call", "reset", "output", "details")}
        given = [(name, hook) for name, hook in hooks.items() if hook is not None]
        for name, step in [*given, *(self.phases or {}).items()]:
            if not callable(step):
                raise TypeError(f"Workload: {name} must be callable, not {type(step).__name__}.")
        for name in self.phases or ():
            if not isinstance(name, str) or f"{name}_s" in RESERVED_COLUMNS:
                raise ValueError(f"Workload: a phase can't be named {name!r}.")
        if self.item_name is not None and not (isinstance(self.item_name, str) and self.item_name):
            raise ValueError("Workload: item_name must be a word, such as 'tokens'.")
        dtype = getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")
        if dtype not in DTYPES:
            raise ValueError(f"Workload: dtype must be one of {', '.join(DTYPES)}, not {dtype}.")
        object.__setattr__(self, "dtype", dtype)
        for name in (*AMOUNTS, "compile_s", "rtol", "atol"):
            value = getattr(self, name)
            is_counted_later = callable(value) and name in AMOUNTS
            if not is_counted_later and (problem := _number_problem(name, value)):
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
    # With `backward`: the tensors that any of the statements names. They stand for its arguments.
    differentiated: Sequence[Any] = ()


@dataclass(frozen=True)
class Statements:
    """The set-up of `%%compare`."""

    functions: Mapping[str, Callable[..., Any]]
    loops: Mapping[str, Callable[[Iterable[None]], None] | None]
    named: Mapping[str, set[str]]  # the variables that each one reads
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

    teardown: Callable[[], Any] = int


@dataclass(frozen=True)
class TwoPartCall(Workload):
    """One call that counts as two phases. The first step makes it, and the second does nothing."""

    first_part_s: Callable[[], float] = float  # how much of the last call was the first phase


@dataclass(frozen=True)
class NetworkStep(Workload):
    """A deep network's step, whose own `rtol` is for float32 and would be too tight for TF32."""

    tf32_rtol: float = 0.0
    # Gets both snapshots, their usual Agreement and whether it is the first call; gives another.
    judge: Callable[[Any, Any, Any, bool], Any] | None = None


def _number_problem(name: str, value: Any) -> str | None:
    if value is None or (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        return None
    return f"{name} must be a number from 0 up, not {value!r}."


def check_tolerances(rtol: Any, atol: Any) -> None:
    """Refuses a bad tolerance in the caller, before any case would fail on it."""
    if problem := _number_problem("rtol", rtol) or _number_problem("atol", atol):
        raise InputError(problem)


def as_workload(returned: Any) -> Workload:
    """What a set-up returned, as a Workload."""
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
    """The set-up behind `compare`: one of the functions, with its inputs."""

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


# These set-ups make nothing. They only return what the caller has made.
READY_SET_UPS = (Functions, Statements, Given)
