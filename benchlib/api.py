"""The two entry points for timing: `measure` and `compare`."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from benchlib.errors import InputError, how_to_resume, interrupt_in_one_line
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
    """Time the workload that `setup(**case)` returns for each case, and return a `Run`.

    Args:
        setup: A function that builds the inputs, untimed, and returns a callable or a `Workload`.
            With a dict of such functions, each case selects one through its `benchmark` axis.
        cases: One dict of arguments for each case, such as `grid` returns. An axis named `threads`
            sets the case's thread count.
        compare: The axis whose values are compared with each other. Its first value is the
            baseline.
        out: The folder in which to store the run. By default, the run is kept only in memory.
        resume: Continue the run in `out`, and measure only what is missing or has failed.
        progress: Show a progress bar if the measurement takes more than a moment.
        environments: Environments in which to compare each case. The first is the baseline. Each
            is "current", a revision such as "git:main", another Python or its folder,
            `NAME=VALUE` variables, or several of these. Use a dict to name them.
        only: Measure only the cases that match this pattern, such as "model=resnet*,batch=32".

    The other keyword arguments are settings. Their defaults are in parentheses:

    - `seconds` (0.4; 0.25 without variants or on CUDA): The total time of each case's turns.
    - `rounds` (None): The number of rounds for each case. By default, it is between 3 and 100,
      chosen to fit `seconds`.
    - `precision` (None): A target such as "1%". Rounds are added until each speed-up, or each time
      without a baseline, is that precise. This stops at `rounds` if given, or else after a minute.
    - `margin` (None): An allowed slowdown such as "3%". Rounds are added until `assert_no_slower`
      can decide each variant.
    - `margin_timeout` (45): The time limit in seconds for those rounds, for each comparison.
    - `backward` (False): Also run the backward pass, from a random upstream gradient. `forward` and
      `backward` become phases, and the gradients of the arguments and parameters are checked.
    - `explain` (False): Also profile each case, for `Run.explanation`.
    - `threads` (None): The thread count for torch, BLAS and numba. By default, it is the number of
      usable physical cores.
    - `device` (None): "cpu", "cuda", "cuda:N" or "mps". It decides which device is seeded,
      profiled and measured for memory, and which tolerances apply. By default, it is the GPU that
      the workload uses, or else the CPU.
    - `clock` ("wall"): On CUDA, "device" compares GPU time, without the time to launch kernels.
    - `fresh_processes` (False): Start a new process and repeat the set-up for every round, even if
      that is slow, and also on CUDA.
    - `timeout` (600): The time limit in seconds for one step of a case, such as its pilot, its
      set-up or a turn.
    - `seed` (0): The seed that torch, NumPy and `random` get before each set-up.
    - `memory` (False): Also measure peak memory, in a separate process.
    - `ceilings` (False): Also measure the machine's peak FLOP rate and bandwidth, and how close
      each case comes to them.
    - `cold_compile` (False): Give each case an empty torch.compile cache.
    - `cold_allocator` (False): Include the page faults that a newly started script has. Use this to
      predict such a script's time. By default, glibc is made to keep freed memory.
    - `check` (True): Compare each variant's outputs with the baseline's. Pass a function
      `(expected, actual) -> bool` to replace the default tolerances.
    - `apart` (False): Give each variant its own process, even on CUDA or where forking is not
      possible.
    - `cold_cache` (False): Empty the GPU's L2 cache before each call.
    - `in_process` (False): Run in the calling process, so that you can use a debugger. Exceptions
      propagate, there is no timeout, and changes that the calls make are not undone.
    """
    if not isinstance(out, str | os.PathLike | None):
        raise InputError(f"out must be the path of a folder, not {out!r}.")
    folder = None if out is None else expand_user(out).absolute()
    with interrupt_in_one_line(lambda: how_to_resume(folder)), Progress(progress) as bar:
        # Importing torch and pandas is slow, so it happens while the progress bar is shown.
        from benchlib.results.manifest import NotebookFolder
        from benchlib.run import Run
        from benchlib.timing.measurement import run_measurement
        from benchlib.timing.request import check_request

        request = check_request(setup, cases, environments, only, compare=compare, **settings)
        command = out.command_for(request.labels) if isinstance(out, NotebookFolder) else ""
        manifest, history = run_measurement(request, folder, resume, bar, _warn, command)
        return Run(manifest, history, folder)


def _warn(manifest: "Manifest") -> None:
    """Issue the warnings that are known before timing starts, so that the user can stop early."""
    from benchlib.results import notes

    for note in notes.of_run(manifest):
        warnings.warn(note.text, stacklevel=5)  # point at the caller of `measure`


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
    """Measure whether `candidate` is faster than `baseline`, and by how much.

    The result is a `Comparison`. With several candidates or with `cases`, it is a `Run`. Other
    keyword arguments are the settings of `measure`.

    Args:
        baseline: The function to compare against.
        candidate: One function, or a dict or list of functions.
        inputs: A function that returns a new tuple of arguments. It is called many times. You can
            also pass your data as a list, a DataLoader or another iterable. An item that is a tuple
            or list holds positional arguments, a dict holds keyword arguments, and any other item
            is the only argument. If a call changes an argument, it is restored, untimed.
        cases: One dict of arguments for `inputs` for each case, such as `grid` returns.
        check: Whether to check that the outputs agree. Pass a function
            `(expected, actual) -> bool` to replace the default check.
        rtol: The relative tolerance of the check. The default depends on the dtype.
        atol: The absolute tolerance of the check. The default depends on the dtype.
    """
    from benchlib.comparing import plan_comparison
    from benchlib.run import Comparison

    check_tolerances(rtol, atol)
    functions, source, all_cases = plan_comparison(baseline, candidate, inputs, cases, settings)
    setups = {"compare": Functions(functions, source, rtol, atol)}
    run = measure(setups, all_cases, compare="variant", check=check, **settings)
    return Comparison.of(run) if callable(candidate) and cases is None else run
