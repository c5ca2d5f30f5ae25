"""Checks the arguments of `measure`, as far as that is possible without running the user's code."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from benchlib.errors import InputError, suggestion
from benchlib.machine.devices import with_index
from benchlib.machine.quotas import default_threads, usable_cores
from benchlib.results.records import Pilot
from benchlib.spec.cases import (
    MAX_CASES,
    RESERVED_COLUMNS,
    Case,
    describe,
    group_variants,
    label,
    label_cases,
)
from benchlib.spec.environments import ENVIRONMENT_AXIS, Environment, parse_environments
from benchlib.spec.job import ProcessConfig
from benchlib.spec.patterns import select_cases
from benchlib.spec.settings import Settings, Threads, bad_value, check_settings
from benchlib.spec.workload import Check, Setup
from benchlib.timing.planner import SINGLE_CASE_SECONDS

_THREADS: TypeAdapter[int] = TypeAdapter(Threads)


@dataclass(frozen=True)
class Request:
    """What to measure. Everywhere in this folder, a case is an index into these lists."""

    setups: dict[str, Setup]
    own_check: Check | None
    settings: Settings  # with the defaults of `threads` and `seconds` filled in
    environments: dict[str, Environment]  # empty unless environments are compared
    usable_cores: float
    labels: list[Case]  # each case as it is stored and shown
    arguments: list[dict[str, Any]]  # what each case's set-up is called with
    process_configs: list[ProcessConfig]
    groups: list[list[int]]  # the variants that are compared, with the baseline first
    given_settings: frozenset[str]  # the names of the settings that the user has given
    known_pilots: Sequence[Pilot] = ()  # from an earlier measurement of the same cases
    explains_over: float | None = None  # if set, only slowdowns beyond this margin are profiled

    @property
    def finds_device(self) -> bool:
        """Whether the measurement switches to a GPU if the workload turns out to use one."""
        has_default_device = self.settings.device == "cpu" and "device" not in self.given_settings
        return has_default_device and not self.settings.cold_allocator

    def on_device(self, device: str) -> "Request":
        """Return this request for the device, with the default of `seconds` that suits it."""
        settings = self.settings.model_copy(update={"device": device})
        if "seconds" not in self.given_settings and (settings.on_cuda or not settings.compare):
            settings = settings.model_copy(update={"seconds": SINGLE_CASE_SECONDS})
        return replace(self, settings=settings)


def check_request(
    setup: Any, cases: Any, environments: Any = None, only: Any = None, **given_settings: Any
) -> Request:
    """Return the request for the user's arguments. Raise InputError if any of them is invalid."""
    setups = dict(setup) if isinstance(setup, Mapping) else {str(label(setup)): setup}
    own_check = given_settings.pop("check") if callable(given_settings.get("check")) else None
    if own_check is not None:
        _require_two_arguments(own_check)
    environments = {} if environments is None else parse_environments(environments)
    if environments:
        compare = given_settings.get("compare")
        if given_settings.get("in_process") or compare not in (None, ENVIRONMENT_AXIS):
            raise InputError(
                "environments can't be combined with compare or in_process, because the "
                "environments are the variants and each one runs in its own process."
            )
        given_settings["compare"] = ENVIRONMENT_AXIS
    if given_settings.get("device", "") is None:
        del given_settings["device"]
    needs_cuda = given_settings.get("cold_cache") or given_settings.get("clock") == "device"
    if needs_cuda and torch.cuda.device_count():  # unlike is_available, this starts no driver
        given_settings.setdefault("device", "cuda")
    settings = check_settings(**given_settings)
    cores = usable_cores()
    if settings.margin is not None and not settings.compare:
        raise InputError(
            "margin needs variants to compare with a baseline, so give compare or environments too."
        )
    settings = settings.model_copy(update={"threads": settings.threads or default_threads(cores)})

    checked = _check_cases(_in_each_environment(cases, environments), setups)
    if patterns := _patterns(only):
        selected = select_cases(label_cases(checked), patterns, settings.compare)
        checked = [checked[index] for index in selected]
    labels = label_cases(checked)
    signatures = {name: _signature(function) for name, function in setups.items()}
    optional_axes = {"threads", ENVIRONMENT_AXIS} if environments else {"threads"}
    request = Request(
        setups=setups,
        own_check=own_check,
        settings=settings,
        environments=environments,
        usable_cores=cores,
        labels=labels,
        groups=group_variants(labels, settings.compare),
        process_configs=[_process_config(case, settings, environments) for case in checked],
        arguments=[_arguments(c, signatures[c["benchmark"]], optional_axes) for c in checked],
        given_settings=frozenset(given_settings),
    )
    return request.on_device(with_index(settings.device))


def _patterns(only: Any) -> list[str]:
    if only is None:
        return []
    patterns = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"only must be a pattern or a list of patterns, not {only!r}.")
    return patterns


def _require_two_arguments(check: Check) -> None:
    try:
        if signature := _signature(check):
            signature.bind(None, None)
    except TypeError:
        raise InputError("check must take two outputs, as in check(expected, actual).") from None


def _in_each_environment(cases: Any, environments: Mapping[str, Environment]) -> Iterator[Any]:
    """Repeat each case for each environment. Invalid cases pass through to `_check_cases`."""
    for case in cases if isinstance(cases, Iterable) else [cases]:
        if not (environments and isinstance(case, Mapping)):
            yield case
        elif ENVIRONMENT_AXIS in case:
            raise InputError(
                f"The axis name {ENVIRONMENT_AXIS!r} is reserved when environments are compared. "
                "Rename your axis."
            )
        else:
            yield from ({**case, ENVIRONMENT_AXIS: name} for name in environments)


def _check_cases(cases: Iterable[Any], setups: Mapping[str, Setup]) -> list[Case]:
    """Validate the cases, and give each a `benchmark` axis that names its set-up."""
    for name, setup in setups.items():
        if not isinstance(name, str):
            raise InputError(f"The name of a set-up must be a string, not {name!r}.")
        if not callable(setup):
            raise InputError(f"The set-up must be a function, not {type(setup).__name__}.")
    checked = []
    for case in cases:
        if not isinstance(case, Mapping) or not all(isinstance(name, str) for name in case):
            raise InputError("cases must be a list of dicts, such as benchlib.grid(n=[1, 2]).")
        if taken := (RESERVED_COLUMNS - {"benchmark"}) & case.keys():
            raise InputError(
                f"An axis can't be named {min(taken)!r}, because benchlib's results have a column "
                "with that name. Rename the axis."
            )
        if len(setups) > 1 and "benchmark" not in case:
            raise InputError(
                "With several set-ups, each case needs a 'benchmark' axis that names one of them, "
                f"as in cases=benchlib.grid(benchmark={list(setups)})."
            )
        name = case.get("benchmark", next(iter(setups), ""))
        if name not in setups:
            raise InputError(
                f"The case ({describe(case)}) names no known benchmark. "
                + suggestion(str(name), setups)
            )
        checked.append({"benchmark": name, **case})
        if len(checked) > MAX_CASES:
            raise InputError(f"There are more cases than the limit of {MAX_CASES:,}.")
    if not checked:
        raise InputError("There are no cases to measure.")
    return checked


def _process_config(
    case: Case, settings: Settings, environments: Mapping[str, Environment]
) -> ProcessConfig:
    try:
        threads = _THREADS.validate_python(case.get("threads", settings.threads))
    except ValidationError as error:
        raise bad_value("threads", error) from None
    environment = environments[case[ENVIRONMENT_AXIS]] if environments else Environment()
    return ProcessConfig(threads, environment)


def _signature(setup: Setup) -> inspect.Signature | None:
    with contextlib.suppress(ValueError, TypeError):
        return inspect.signature(setup)
    return None


def _arguments(
    case: Case, signature: inspect.Signature | None, optional_axes: set[str]
) -> dict[str, Any]:
    """Return the set-up's arguments, with only those `optional_axes` that its signature names."""
    arguments = {name: value for name, value in case.items() if name != "benchmark"}
    if signature is None:
        return arguments
    parameters = signature.parameters
    for name in optional_axes - parameters.keys():
        arguments.pop(name, None)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if not takes_any and (unknown := arguments.keys() - parameters.keys()):
        name = min(unknown)
        raise InputError(
            f"{case['benchmark']} takes no argument {name!r}. {suggestion(name, parameters)}"
        )
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"The case ({describe(case)}) does not fit the set-up's parameters: {error}."
        ) from None
    return arguments
