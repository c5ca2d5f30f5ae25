"""`measure` and `compare`."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from benchlib.errors import how_to_resume, interrupt_in_one_line
from benchlib.files import expand_user
from benchlib.progress import Progress
from benchlib.spec.workload import Check, Functions, Setup, check_tolerances

if TYPE_CHECKING:
    from benchlib.results.manifest import Manifest
    from benchlib.run import Run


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
) -> "Run":
    """Times what `setup(**case)` returns, for each case, in several rounds.

    Args:
        setup: Runs untimed and returns a callable or a `Workload`. With a dict of
            set-ups, each case picks one through its `benchmark` axis.
        cases: Dicts of arguments, as from `grid`. A `threads` axis sets the case's thread count.
        compare: The axis whose values are variants. Its first value is the baseline.
        out: A folder to store the run in. Without one, it lives in memory only.
        resume: Continue the run in `out`: what is missing, and what failed.
        progress: Show a progress bar while the work takes longer than a moment.
        environments: Compare each case under these, the first as the baseline. Each is "current",
            a revision such as "git:main", another Python or its folder, `NAME=VALUE` variables, or
            several of these. A dict names them.
        only: Measure the cases that fit this pattern, such as "model=resnet*,batch=32".

    The settings, with their defaults:

    - `seconds` (0.4; 0.25 without variants or on CUDA): How long each case's turns last, in all.
    - `rounds` (None): The rounds for each case. By default 3 to 100, to fit `seconds`.
    - `precision` (None): Such as "1%": add rounds until each speed-up, or each time that has no
      baseline, is known to within this. It gives up after a minute, or at `rounds` if given.
    - `margin` (None): Such as "3%": add rounds until `assert_no_slower` can decide each variant.
    - `margin_timeout` (45): The most seconds that those rounds may take, for each comparison.
    - `backward` (False): Also run the backward pass, from a random upstream gradient. `forward` and
      `backward` become phases, and the gradients of the arguments and parameters are checked.
    - `explain` (False): Also profile the variants, for `Run.explanation`.
    - `threads` (None): For torch, BLAS and numba. By default the usable physical cores.
    - `device` (None): "cpu", "cuda", "cuda:N" or "mps": whose seeds, tolerances, profile and memory
      apply. By default it is the GPU that the work is seen to use, or else the CPU.
    - `clock` ("wall"): On CUDA, "device" compares the GPU's own time, with launching hidden.
    - `fresh_processes` (False): Give every round a new process and a new set-up, even if that is
      slow, and also on CUDA.
    - `timeout` (600): Seconds for one step of a case, such as its pilot, its set-up or a turn.
    - `seed` (0): Seeds torch, NumPy and `random` before each set-up.
    - `memory` (False): Also measure peak memory, in a process of its own.
    - `ceilings` (False): Also measure the machine's limits, and each case's share of them.
    - `cold_compile` (False): Give each case an empty torch.compile cache.
    - `cold_allocator` (False): Pay the page faults of a script that has just started, as for a
      prediction of its time. By default, glibc is first made to keep its free memory.
    - `check` (True): Compare each variant's outputs with the baseline's. A function
      `(expected, actual) -> bool` replaces the usual tolerances.
    - `apart` (False): Give each variant its own process, also on CUDA and without forks.
    - `cold_cache` (False): Empty the GPU's L2 cache before each call.
    - `in_process` (False): Run here, for a debugger. Exceptions pass through, there is no timeout,
      and what the calls change stays changed.
    """
    folder = None if out is None else expand_user(out).absolute()
    with interrupt_in_one_line(lambda: how_to_resume(folder)), Progress(progress) as bar:
        # These import torch and pandas, for which the bar should show.
        from benchlib.results.manifest import NotebookFolder
        from benchlib.run import Run
        from benchlib.timing.measurement import run_measurement
        from benchlib.timing.request import check_request

        request = check_request(setup, cases, environments, only, compare=compare, **settings)
        command = out.command_for(request.labels) if isinstance(out, NotebookFolder) else ""
        manifest, history = run_measurement(request, folder, resume, bar, _warn, command)
        return Run(manifest, history, folder)


def _warn(manifest: "Manifest") -> None:
    """Gives the warnings that are known before any time is, so that the user can stop early."""
    from benchlib.results import notes

    for note in notes.of_run(manifest):
        warnings.warn(note.text, stacklevel=5)


def compare(
    baseline: Callable[..., Any],
    candidate: Callable[..., Any] | Mapping[str, Any] | Sequence[Any],
    inputs: Callable[..., Any] | Iterable[Any] | None = None,
    *,
    cases: Iterable[Mapping[str, Any]] | None = None,
    check: bool | Check = True,
    rtol: float | None = None,
    atol: float | None = None,
    **settings: Any,
) -> Any:
    """Is `candidate` faster than `baseline`, and by how much? Takes `measure`'s settings.

    Args:
        baseline: The function to beat.
        candidate: One function, which gives a `Comparison`. A dict or list of them gives a `Run`.
        inputs: A function that draws a tuple of arguments. It is called often. Or your data: a
            list, a DataLoader or another iterable, in which a tuple or list gives the arguments, a
            dict the keywords, and anything else the one argument. An argument that a call changes
            is restored, untimed.
        cases: Dicts of arguments for `inputs`, as from `grid`. This also gives a `Run`.
        check: False, or a function `(expected, actual) -> bool` in place of the usual check.
        rtol: How far the outputs may differ, as a share. The default follows the dtype.
        atol: The same as an amount.
    """
    from benchlib.comparing import plan_comparison
    from benchlib.run import Comparison

    check_tolerances(rtol, atol)
    functions, source, all_cases = plan_comparison(baseline, candidate, inputs, cases, settings)
    setups = {"compare": Functions(functions, source, rtol, atol)}
    run = measure(setups, all_cases, compare="variant", check=check, **settings)
    return Comparison.of(run) if callable(candidate) and cases is None else run
