"""Turns a name such as "channels_last + threads=1" into a recipe, and applies it."""

import contextlib
import importlib.util
import inspect
import itertools
import logging
import os
import platform
import time
import timeit
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchlib.backends import has_bfloat16, require_bfloat16_autocast
from benchlib.errors import InputError, Unsupported, suggestion
from benchlib.machine.compiling import require_compiler
from benchlib.machine.global_state import is_worker
from benchlib.models.factories import resolve
from benchlib.spec.failures import describe_failure
from benchlib.studies.model import catalogue
from benchlib.studies.model.cache import Cache
from benchlib.studies.model.catalogue import Change, Step
from benchlib.studies.model.source import source_of

ALL = "all"
UNCHANGED = "unchanged"
SEPARATOR = " + "  # between the changes of a combination
# If an int8 product is this many times slower than a float32 one, torch is emulating it.
_EMULATED_INT8_SLOWDOWN = 4


def read_name(change: Any, known: Collection[str]) -> str | None:
    """Return the name in one entry of a notebook's `changes`, or None if it gives a function."""
    if not isinstance(change, str) or ":" in change or change.endswith(".py"):
        return None
    name = change.strip().lower().replace("-", "_")
    if name != ALL and name not in known:
        raise InputError(f"There is no change {change!r}. {suggestion(name, [ALL, *known])}")
    return name


def candidates(wanted: Sequence[str], threads: int, device: str) -> list[str]:
    """Return the single changes to try. "threads" expands to half the threads, and to one."""
    names = []
    for change in wanted:
        if change in ("threads", "allocator") and device != "cpu":
            continue
        if change == "threads":
            names += [f"threads={n}" for n in dict.fromkeys((threads // 2, 1)) if 0 < n < threads]
        else:
            names.append(change)
    return names


def split(changes: str) -> dict[str, str]:
    """Map each change in a combination to its argument, which may be empty."""
    named = (part.partition("=") for part in changes.split(SEPARATOR) if part != UNCHANGED)
    return {name: argument for name, _, argument in named}


def threads_of(changes: str) -> int | None:
    """Return the thread count that the changes set, or None if they set none."""
    count = split(changes).get("threads")
    return int(count) if count else None


def with_threads(changes: str, count: int | None) -> str:
    """Return the same changes with that thread count, or without one if `count` is None."""
    parts = [part for part in changes.split(SEPARATOR) if part != UNCHANGED]
    parts = [part for part in parts if "threads" not in split(part)]
    if count:
        parts.append(f"threads={count}")
    return SEPARATOR.join(parts) or UNCHANGED


def refuse_slow_int8(changes: str, device: str) -> None:
    """Raise Unsupported if torch would emulate int8, which makes a trial take many minutes.

    Callers skip this check if the user has asked for int8 by name.
    """
    parts = split(changes)
    if device != "cpu" or "int8" not in parts or "onnxruntime" in parts:
        return

    def seconds(multiply: Callable[..., Any], dtype: torch.dtype) -> float:
        matrix = torch.ones(256, 256, dtype=dtype)
        return min(timeit.repeat(lambda: multiply(matrix, matrix.T), number=1, repeat=5))

    slowdown = seconds(torch._int_mm, torch.int8) / seconds(torch.mm, torch.float32)
    if slowdown > _EMULATED_INT8_SLOWDOWN:
        raise Unsupported(
            "On this CPU, torch multiplies far more slowly in int8 than in float32. "
            "To time it anyway, name int8 in changes."
        )


def as_function(value: Any, what: str, arguments: str) -> Callable[..., Any]:
    """Return `value` as a function of two arguments, importing it if it is "file.py:function"."""
    function = resolve(value) if isinstance(value, str) else value
    if not callable(function):
        raise InputError(f"{what} must be a function or file.py:function, not {value!r:.60}.")
    try:
        with contextlib.suppress(ValueError):  # a built-in may have no signature
            inspect.signature(function).bind(None, None)
    except TypeError:
        raise InputError(f"{what} must take two arguments: ({arguments}).") from None
    return function


def add_own_change(change: Any, own: dict[str, Change]) -> str:
    """Add the user's function to `own` under an unused name, and return that name."""
    function = as_function(change, "A change", "model, example_inputs")
    inner = getattr(function, "func", function)  # a functools.partial has no name
    own_name = getattr(inner, "__name__", "")
    stem = own_name if own_name.isidentifier() else "own_change"
    taken = {*catalogue.BUILT_IN, *own, *catalogue.NAMES_IN_RECIPES, UNCHANGED}
    numbered = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    name = next(name for name in numbered if name not in taken)
    own[name] = catalogue.own_change(name, function)
    return name


@dataclass
class Applied:
    """The result of running a recipe."""

    model: Any
    optimizer: torch.optim.Optimizer | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # all variables after the code ran
    one_off_s: float = 0.0  # the time of the steps that write files, when they first ran
    apply_s: float = 0.0  # the time of the other steps, which every new process repeats


@dataclass(frozen=True)
class Recipe:
    """A change or a combination of changes, which can be applied or printed as code."""

    changes: str
    mode: str
    device: str
    own: Mapping[str, Change] = field(default_factory=dict)  # these override built-in changes

    def code(self, *first_lines: str) -> str:
        steps = [step for change in self._parts().values() for step in change.steps]
        definitions = source_of(
            {name: used for step in steps for name, used in step.uses.items()}, catalogue.VARIABLES
        )
        gap = "\n\n\n" if "\n\n" in definitions else "\n\n"
        return definitions + gap + "\n".join([*first_lines, *(step.code for step in steps)])

    def apply(self, model: Any, example_inputs: Any, cache: Cache, **more: Any) -> Applied:
        """Apply the changes to the model, and time each step.

        `cache` keeps the files of the one-off steps. Use each cache for one set of inputs only.
        """
        parts = self._parts()
        result = Applied(model)
        for name, change in parts.items():
            if name not in self.own:
                self._require(name, change, model)
        names = {"torch": torch, "model": model, "example_inputs": example_inputs, **more}
        earlier: list[str] = []  # the changes applied so far, on which exported files depend
        for name, change in parts.items():
            folder = cache.folder(["files", *earlier])
            if change.require:
                check = Step("require(model, example_inputs)")
                _run_once(check, names | {"require": change.require}, name, change, folder, cache)
            for step in change.steps:
                names |= step.uses
                if name in self.own:
                    result.apply_s += _run(step, names)
                    if not callable(made := names["model"]):
                        raise TypeError(f"{name} must return a callable, not {made!r:.60}.")
                elif step.is_one_off:
                    result.one_off_s += _run_once(step, names, name, change, folder, cache)
                else:
                    with _running_built_in(name, change, folder):
                        result.apply_s += _run(step, names)
            if change.alters_model:
                earlier.append(name)
        return replace(
            result, model=names["model"], optimizer=names.get("optimizer"), variables=names
        )

    def _parts(self) -> dict[str, Change]:
        """Return the changes in the order in which they are applied, with their code filled in."""
        known = {**catalogue.BEFORE_OWN, **self.own, **catalogue.AFTER_OWN}
        arguments = split(self.changes)
        for name in arguments:
            if name not in known:
                raise InputError(f"There is no change {name!r}. {suggestion(name, known)}")
        parts = {name: change for name, change in known.items() if name in arguments}
        if {"int8", "onnxruntime"} <= parts.keys():
            del parts["int8"]
            parts["onnxruntime"] = replace(
                known["onnxruntime"], steps=catalogue.INT8_IN_ONNXRUNTIME
            )
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        has_vnni = getattr(torch.cpu, "_is_vnni_supported", lambda: False)()
        fields = {
            "count": arguments.get("threads"),
            "device": self.device,
            "device_type": self.device.partition(":")[0],
            # Dropout must use the eager model's random numbers, or outputs can't be compared.
            "options": ', options={"fallback_random": True}' if self.mode == "training" else "",
            "signed": "onnxruntime" in parts and (not is_x86 or has_vnni),
        }
        filled = {}
        for name, change in parts.items():
            if name in self.own:
                filled[name] = self.own[name]
                continue
            steps = tuple(replace(step, code=step.code.format(**fields)) for step in change.steps)
            filled[name] = replace(change, steps=steps)
        return filled

    def _require(self, name: str, change: Change, model: nn.Module) -> None:
        if change.mode not in ("", self.mode):
            raise Unsupported(f"{name} applies only to {change.mode}. Use: -p modes {change.mode}")
        if change.device == "cuda" and not self.device.startswith("cuda"):
            raise Unsupported(f"{name} needs a CUDA device. Use: -p device cuda")
        if missing := [each for each in change.packages if not importlib.util.find_spec(each)]:
            raise Unsupported(f"A package is missing. Run: pip install {' '.join(missing)}")
        if name == "allocator" and platform.libc_ver()[0] != "glibc":
            raise Unsupported(
                "These allocator settings need glibc, which this system does not use."
            )
        if name == "allocator" and not is_worker():
            raise Unsupported(
                "These settings can't be undone, so benchlib does not try them in your own process."
            )
        if (
            name == "int8"
            and self.device.startswith("cuda")
            and "compile" not in split(self.changes)
        ):
            raise Unsupported(
                "On CUDA, torchao's int8 waits for the GPU in every layer unless it is compiled. "
                "The model notebook tries int8 + compile if changes has both."
            )
        if name == "channels_last" and not any(p.dim() == 4 for p in model.parameters()):
            raise Unsupported("The model has no 2-D convolution.")
        if name == "int8" and not any(isinstance(layer, nn.Linear) for layer in model.modules()):
            raise Unsupported("The model has no linear layer.")
        if name == "bfloat16" and self.device == "cpu" and not has_bfloat16():
            raise Unsupported("This CPU has no bfloat16 kernels.")
        if name == "bfloat16" and self.device != "cpu":
            require_bfloat16_autocast(self.device)
        if name == "compile":
            require_compiler()
        if name == "onnxruntime" and self.device != "cpu":
            _require_onnxruntime_on(self.device)


def _require_onnxruntime_on(device: str) -> None:
    """Raise Unsupported if ONNX Runtime can't use the device. It would fall back to the CPU."""
    import onnxruntime

    if not device.startswith("cuda"):
        raise Unsupported(f"ONNX Runtime can't use {device}. Use: -p device cpu")
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise Unsupported(
            "This build of ONNX Runtime has no GPU support. "
            "Run: pip uninstall onnxruntime && pip install onnxruntime-gpu"
        )


def _run(step: Step, names: dict[str, Any]) -> float:
    start = time.perf_counter()
    exec(step.code, names)
    return time.perf_counter() - start


def _run_once(
    step: Step, names: dict[str, Any], name: str, change: Change, folder: Path, cache: Cache
) -> float:
    """Run a step unless its outcome is cached, and return how long it took.

    An Unsupported error is cached too, since failing can take as long as succeeding.
    """

    def attempt() -> float | Unsupported:
        try:
            with _running_built_in(name, change, folder):
                return _run(step, names)
        except Unsupported as refusal:
            return refusal

    if isinstance(outcome := cache.get((folder.name, step.code), attempt), Unsupported):
        raise outcome
    return outcome


@contextlib.contextmanager
def _running_built_in(name: str, change: Change, folder: Path) -> Iterator[None]:
    """Run a block in `folder`, with logging and warnings silenced.

    If the change has a hint, a failure other than running out of memory becomes Unsupported.
    """
    previous_folder = Path.cwd()
    previous_level = logging.root.manager.disable
    os.chdir(folder)
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Unsupported:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # an exporter's own message only says that it failed
            cause = cause.__cause__
        if not change.hint:
            raise
        failure = describe_failure(cause)
        if failure["status"] == "out_of_memory":
            raise
        reason = failure["reason"][:200].rstrip(". ")
        raise Unsupported(f"{name} can't take this model ({reason}). {change.hint}") from None
    finally:
        logging.disable(previous_level)
        os.chdir(previous_folder)
