"""The settings of a measurement, and their checks."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

from benchlib.errors import InputError, suggestion

MAX_THREADS = 1024  # more than any machine has cores, so it is most likely a mistake
_MAX_ROUNDS = 10_000  # more would make an interval far narrower than the spread between runs


def no_bool(value: Any) -> Any:
    """Reject True and False, which pydantic would accept as the numbers 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not True or False")
    return value


def _device_name(device: Any) -> str:
    """Return the name of a device, which is given as a string or as a `torch.device`."""
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name := str(device).strip().lower()):
        raise ValueError("Input should be cpu, cuda, cuda:N or mps")
    return name


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _read_percentage(value: Any) -> Any:
    """Read "1%" as 0.01. Return a value without a percent sign unchanged."""
    if isinstance(value, str) and (text := value.strip().replace(",", ".")).endswith("%"):
        return float(text[:-1]) / 100
    return no_bool(value)


def _check_precision(value: float) -> float:
    if not 0.0005 <= value <= 0.5:
        raise ValueError("Input should be from 0.05% to 50%; write 1% or 0.01")
    return value


Precision = (
    Annotated[float, BeforeValidator(_read_percentage), AfterValidator(_check_precision)] | None
)
"""A relative precision, written as "1%" or 0.01, or None."""


def _read_margin(value: Any) -> Any:
    share = _read_percentage(value)
    is_bare_number = isinstance(value, str | int | float) and "%" not in str(value)
    if is_bare_number and float(value) >= 1:  # 3 may mean 3% or 300%
        raise ValueError("Input should have a percent sign, as in '3%', or be a share such as 0.03")
    return share


Margin = Annotated[float, BeforeValidator(_read_margin), Field(ge=0, le=100)]
Count = Annotated[int, BeforeValidator(no_bool), Field(ge=1)]
Threads = Annotated[Count, Field(le=MAX_THREADS)]
Seconds = Annotated[float, BeforeValidator(no_bool), Field(gt=0, le=1e6)]


class Settings(BaseModel):
    """The settings of a measurement. `benchlib.measure` documents each of them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    compare: str | None = None
    rounds: Annotated[Count, Field(le=_MAX_ROUNDS)] | None = None
    seconds: Seconds = 0.4
    precision: Precision = None
    threads: Threads | None = None
    device: Annotated[str, BeforeValidator(_device_name)] = "cpu"
    timeout: Seconds = 600.0
    seed: Annotated[int, BeforeValidator(no_bool), Field(ge=0, lt=2**32 - 1)] = 0
    backward: bool = False
    memory: bool = False
    ceilings: bool = False
    cold_compile: bool = False
    cold_allocator: bool = False
    check: bool = True
    apart: bool = False
    cold_cache: bool = False
    in_process: bool = False
    clock: Annotated[Literal["wall", "device"], BeforeValidator(_lower_case)] = "wall"
    fresh_processes: bool = False
    explain: bool = False
    margin: Margin | None = None
    margin_timeout: Seconds = 45.0

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")


def first_problem(error: ValidationError) -> str:
    """Return the location and the message of the first validation error in a file's content."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'])) or 'the top level'}: {first['msg']}"


def bad_value(name: str, error: ValidationError) -> InputError:
    """Return a one-sentence error about the first problem with a setting or a parameter."""
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ").rstrip(".")
    full_stop = "" if message.endswith("?") else "."
    return InputError(f"Bad value {first['input']!r} for {name!r}: {message}{full_stop}")


def read_margin(value: Any) -> float:
    try:
        return TypeAdapter(Margin).validate_python(value)
    except ValidationError as error:
        raise bad_value("margin", error) from None


def check_settings(**given: Any) -> Settings:
    if unknown := [name for name in given if name not in Settings.model_fields]:
        known = [*Settings.model_fields, "out", "resume", "progress", "environments", "only"]
        raise InputError(f"There is no setting {unknown[0]!r}. {suggestion(unknown[0], known)}")
    try:
        settings = Settings(**given)
    except ValidationError as error:
        raise bad_value(str(error.errors()[0]["loc"][0]), error) from None
    if settings.cold_cache and not settings.on_cuda:
        raise InputError("cold_cache empties a GPU's L2 cache, so it needs device='cuda'.")
    if settings.cold_allocator and (settings.device != "cpu" or settings.in_process):
        raise InputError(
            "cold_allocator needs device='cpu', and can't be combined with in_process."
        )
    if settings.clock == "device" and not settings.on_cuda:
        raise InputError("clock='device' reads a GPU's own clock, so it needs device='cuda'.")
    if settings.in_process and (settings.memory or settings.apart or settings.cold_compile):
        raise InputError("in_process can't be combined with memory, apart or cold_compile.")
    if settings.in_process and settings.fresh_processes:
        raise InputError("in_process can't be combined with fresh_processes.")
    return settings
