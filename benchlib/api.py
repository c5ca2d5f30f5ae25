"""`measure` and `compare`."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from benchlib.analysis.comparison import Comparison
from benchlib.analysis.precision import StoppingRule
from benchlib.analysis.run import Run
from benchlib.runner.measurement import Measurement
from benchlib.spec.cases import Case, grid, label
from benchlib.spec.environments import AXIS, named_environments
from benchlib.spec.errors import InputError
from benchlib.spec.paths import expanded
from benchlib.spec.settings import checked_settings
from benchlib.spec.workload import Pair, Setup, Workload


def measure(
    setup: Setup | Mapping[str, Setup],
    cases: Iterable[Mapping[str, Any]] = ({},),
    *,
    compare: str | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
    environments: Mapping[str, Any] | Iterable[Any] | None = None,
    only: str | Iterable[str] | None = None,
    **settings: Any,
) -> Run:
    """Times what `setup(**case)` returns, for each case, in rounds of fresh processes.

    Args:
        setup: Runs untimed in the worker and returns a callable or a `Workload`. With a dict of
            set-ups, each case picks one through its `benchmark` axis.
        cases: Dicts of arguments, as from `grid`. A `threads` axis sets the case's thread count.
        compare: The axis whose values are variants. Its first value is the baseline.
        out: A folder to store the run in. Without one, it lives in memory only.
        resume: Continue the run in `out`: what is missing, and what failed.
        progress: Show a progress bar once the work has taken a few seconds.
        environments: Compare each case under these, the first as the baseline. Each is "current",
            another Python or its folder, `NAME=VALUE` variables, or both. A dict names them.
        only: Measure the cases that fit this pattern, such as "model=resnet*,batch=32".

    Settings:
        seconds (0.4; 0.25 without variants): Timed work for each case, over all its rounds.
        rounds (None): Fresh processes for each case. By default 3 to 100, to fit `seconds`.
        precision (None): Such as "1%": add rounds until each speed-up, or each time that has no
            baseline, is known to within this. `rounds` is then the most that it may take.
        threads (None): For torch, BLAS and numba. By default the usable physical cores.
        device ("cpu"): "cpu", "cuda", "cuda:N" or "mps": what the clock waits for.
        timeout (600): Seconds for one case's round.
        seed (0): Seeds torch, NumPy and `random` before each set-up.
        memory (False): Also measure peak memory, in a process of its own.
        ceilings (False): Also measure the machine's limits, and each case's share of them.
        cold_compile (False): Give each case an empty torch.compile cache.
        check (True): Hold each variant's output to the baseline's.
        apart (False): Give each variant its own process even if they could share one.
        cold_cache (False): Empty the GPU's L2 cache before each call.
        in_process (False): Run here, for a debugger. Exceptions pass through.
    """
    request = _request(setup, cases, environments, only, compare=compare, **settings)
    folder = None if out is None else expanded(out).absolute()
    rule = StoppingRule(request.precision) if request.precision else None
    return Run(*request.run(folder, resume, progress, rule), folder)


def _request(
    setup: Any, cases: Any, environments: Any = None, only: Any = None, **settings: Any
) -> Measurement:
    setups = dict(setup) if isinstance(setup, Mapping) else {str(label(setup)): setup}
    named = {} if environments is None else named_environments(environments)
    if named:
        if settings.get("in_process") or settings.get("compare") not in (None, AXIS):
            raise InputError(
                "environments are the variants, so they exclude compare and in_process."
            )
        settings["compare"] = AXIS
    patterns = [only] if isinstance(only, str) else list(only or ())
    return Measurement(setups, cases, checked_settings(**settings), named, patterns)


def cases_of(setup: Any, cases: Any, options: Mapping[str, Any]) -> list[Case]:
    """What `measure` would time, after all the checks that need no worker."""
    settings = {k: v for k, v in options.items() if k not in ("out", "resume", "progress")}
    return _request(setup, cases, **settings).labels


def compare(
    baseline: Callable[..., Any],
    candidate: Callable[..., Any],
    inputs: Callable[[], Any] | None = None,
    *,
    check: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    **settings: Any,
) -> Comparison:
    """Is `candidate` faster than `baseline`, and by how much?

    Both are called with the tuple that `inputs()` makes, each with its own, equally seeded copy.
    `rtol` and `atol` bound how far their outputs may differ. Takes `measure`'s settings.
    """
    for name, function in (("baseline", baseline), ("candidate", candidate)):
        if not callable(function):
            raise InputError(f"The {name} must be a function, not {type(function).__name__}.")
    if inputs is not None and not callable(inputs):
        raise InputError("inputs must be a function that makes the arguments: `lambda: (x, y)`.")
    try:
        Workload(baseline, rtol=rtol, atol=atol)
    except ValueError as error:
        raise InputError(str(error).removeprefix("Workload: ")) from None
    setups = {"compare": Pair(baseline, candidate, inputs, rtol, atol)}
    cases = grid(variant=["baseline", "candidate"])
    return Comparison.of(measure(setups, cases, compare="variant", check=check, **settings))
