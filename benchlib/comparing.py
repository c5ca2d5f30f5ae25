"""Checks the arguments of `compare`, and turns them into named functions, inputs and cases."""

import gc
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from benchlib.calls.user_data import as_arguments, read_data
from benchlib.checks.modules import nothing_compiled
from benchlib.errors import InputError, Unsupported
from benchlib.spec.cases import Case, describe, grid, label
from benchlib.spec.settings import check_settings
from benchlib.spec.workload import Arguments, Data

Function = Callable[..., Any]


def plan_comparison(
    baseline: Any, candidate: Any, inputs: Any, cases: Any, settings: Mapping[str, Any]
) -> tuple[dict[str, Function], Function | Data | None, list[Case]]:
    """Return the functions by name, the source of their inputs, and every case to measure."""
    if callable(candidate) and cases is None:
        functions = {"baseline": baseline, "candidate": candidate}
    else:
        functions = _named_functions(baseline, candidate)
    for name, function in functions.items():
        if not callable(function):
            who = f"The {name}" if name in ("baseline", "candidate") else f"The candidate {name!r}"
            raise InputError(f"{who} must be a function, not {type(function).__name__}.")
    for name in list(functions)[1:]:
        if _is_uncompiled_method(functions[name], baseline):
            functions[name] = _Refusal(nothing_compiled(functions[name].__name__))

    if inspect.isgeneratorfunction(inputs) and cases is None:
        inputs = inputs()
    input_cases = grid([{}] if cases is None else _listed_cases(cases))
    for case in input_cases:
        _check_case(case, inputs)
    all_cases = grid(input_cases, variant=list(functions))
    if inputs is None or callable(inputs):
        return functions, inputs, all_cases
    require_several_inputs(inputs)
    return functions, data_of(inputs, settings), all_cases


def data_of(
    source: Any, settings: Mapping[str, Any], convert: Callable[[Any], Arguments] = as_arguments
) -> Data:
    if not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise InputError(
            f"The inputs must be a function or an iterable, not {type(source).__name__}."
        )
    return read_data(source, check_settings(seed=settings.get("seed", 0)).seed, convert)


def unique_names(names: Iterable[str]) -> list[str]:
    """Return the names, with each repeated one followed by its position, as in "f #2"."""
    found: list[str] = []
    for number, name in enumerate(names, 1):
        found.append(f"{name} #{number}" if name in found else name)
    return found


def _named_functions(baseline: Any, candidates: Any) -> dict[str, Any]:
    if isinstance(candidates, Mapping):
        names = list(map(str, candidates))
        functions = list(candidates.values())
    else:
        functions = list(candidates) if isinstance(candidates, list | tuple) else [candidates]
        names = [_name(each) or f"candidate {n}" for n, each in enumerate(functions, 1)]
    if not functions:
        raise InputError("There are no candidates.")
    baseline_name = _name(baseline)
    if not baseline_name or baseline_name in names:
        baseline_name = "baseline"
    return dict(zip(unique_names([baseline_name, *names]), [baseline, *functions], strict=True))


def _name(function: Any) -> str:
    name = str(getattr(function, "__name__", type(function).__name__))
    return "" if name in ("<lambda>", "partial") else name


def _listed_cases(cases: Any) -> list[Any]:
    listed = list(cases) if isinstance(cases, Iterable) else []
    if not listed or not all(isinstance(case, Mapping) for case in listed):
        raise InputError("cases must be a list of dicts, such as benchlib.grid(n=[64, 1024]).")
    return listed


def _check_case(case: Case, inputs: Any) -> None:
    """Raise InputError if `inputs` can't be called with the case's axes."""
    if taken := case.keys() & {"variant", "benchmark"}:
        raise InputError(f"An axis can't be named {min(taken)!r}, because benchlib uses that name.")
    axes = {name: value for name, value in case.items() if name != "threads"}
    if not callable(inputs):
        if axes:
            example = f"`lambda {', '.join(axes)}: (torch.randn({next(iter(axes))}),)`"
            raise InputError(f"With cases, inputs must be a function of their axes: {example}.")
        return
    try:
        inspect.signature(inputs).bind(**axes)
    except TypeError as error:
        shown = describe({name: label(value) for name, value in axes.items()})
        where = f"the case ({shown})" if axes else "no arguments, and there are no cases"
        raise InputError(f"inputs can't be called with {where}: {error}.") from None
    except ValueError:  # a built-in with no signature
        pass


def require_several_inputs(inputs: Any) -> None:
    """Raise InputError for an iterable that is more likely meant as the arguments of one call."""
    if isinstance(inputs, tuple | str | bytes | Mapping) or hasattr(inputs, "__array__"):
        raise InputError(
            f"A {type(inputs).__name__} could be one call's input or many. inputs must be a "
            "function that makes the arguments, `lambda: (x, y)`, or a list with an item for each "
            "call."
        )


def _is_uncompiled_method(candidate: Any, baseline: Any) -> bool:
    """Return whether the candidate is the baseline's own method, taken from a compiled model.

    `torch.compile(model).generate` is just `model.generate`. The method has no reference to the
    compiled wrapper, so the wrapper is searched for among all live objects.
    """
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    if not (compiler and inspect.ismethod(candidate) and candidate == baseline):
        return False
    wrappers = (each for each in gc.get_objects() if type(each) is compiler.OptimizedModule)
    return candidate is not baseline and any(w._orig_mod is candidate.__self__ for w in wrappers)


class _Refusal:
    """A stand-in for a candidate that can't be timed. Calling it raises Unsupported."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        raise Unsupported(self._reason)
