"""The changes to try on one model: which there are, which go together, and their workloads."""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from benchlib.copying import deep_copy
from benchlib.errors import Unsupported
from benchlib.models.factories import as_input_error
from benchlib.spec.workload import Workload
from benchlib.studies.model import accuracy, catalogue, steps
from benchlib.studies.model.accuracy import Budget, Judge, Tensors
from benchlib.studies.model.cache import Cache
from benchlib.studies.model.catalogue import BUILT_IN, PRECISION, Change
from benchlib.studies.model.changes import (
    ALL,
    SEPARATOR,
    Applied,
    Recipe,
    add_own_change,
    as_function,
    candidates,
    read_name,
    refuse_slow_int8,
    split,
)
from benchlib.studies.model.rehearsal import Rehearsal
from benchlib.studies.model.steps import Inputs
from benchlib.studies.model.subject import Subject

# In each pair, one change helps only together with the other, so single trials would miss it.
_INT8_PAIRS = (("int8", "onnxruntime"), ("int8", "compile"))
_CONVOLUTION_PAIRS = (("channels_last", "fuse"),)
# If convolutions hold a larger share of the weights, too few are left for int8 to quantize.
_MAX_CONVOLUTION_SHARE_FOR_INT8 = 0.8


class Search:
    """The changes to try on one model. The arguments are the notebook's parameters.

    Args:
        changes: Names, "all", functions `(model, example_inputs) -> callable`, or
            "file.py:function".
        mode: "inference" or "training".
        batch: The batch size to tune.
        error: A function `(expected, actual) -> float`, or "file.py:function".
    """

    def __init__(
        self,
        subject: Subject,
        changes: Sequence[Any] | None,
        mode: str,
        batch: int,
        error: Any = None,
        error_budget: float | None = None,
        bfloat16_tolerance: float = accuracy.BFLOAT16_TOLERANCE,
    ) -> None:
        self._subject, self._mode, self._batch = subject, mode, batch
        if error:
            error = as_function(error, "error", "expected, actual")
        self.budget = Budget(error, error_budget, bfloat16_tolerance)
        self._own: dict[str, Change] = {}
        self._named: set[str] = set()  # those asked for by name, and not through "all"
        self._wanted = list(dict.fromkeys(n for each in changes or () for n in self._add(each)))
        self._cache = Cache()

    def candidates(self, threads: int) -> list[str]:
        """Return each change alone, and the pairs that help only together."""
        share = self._subject.convolution_share
        pairs: list[tuple[str, str]] = []
        if share < _MAX_CONVOLUTION_SHARE_FOR_INT8:
            pairs += _INT8_PAIRS
        if share > 0:
            pairs += _CONVOLUTION_PAIRS
        return [
            *candidates(self._wanted, threads, self._subject.device),
            *(SEPARATOR.join(pair) for pair in pairs if set(pair) <= set(self._wanted)),
        ]

    def workload(self, changes: str, batch: int | None = None, mode: str | None = None) -> Workload:
        """Return a workload for the model with those changes, including its accuracy check.

        `batch` and `mode` default to those that are tuned.
        """
        search = copy.copy(self)
        search._batch, search._mode = batch or self._batch, mode or self._mode
        search._cache = self._cache.part((search._batch, search._mode))
        return search._workload(changes)

    def _workload(self, changes: str) -> Workload:
        if "int8" in set(self._wanted) - self._named:
            refuse_slow_int8(changes, self._subject.device)
        model = self._subject.build().train(self._mode == "training")
        inputs, other = self._subject.inputs(self._batch), self._subject.other_inputs(self._batch)
        applied = self._recipe(changes).apply(model, deep_copy(inputs.example), self._cache)
        parts = split(changes)
        tolerance = self.budget.tolerance(parts)
        network = applied.model
        if not _is_plain_module(network):
            network = _Wrapped(network, model)
        if applied.optimizer:
            _require_same_weights(applied.optimizer, network)
        step = steps.network_step(network, inputs, self._mode, tolerance, applied.optimizer)
        assert step.output is not None
        step_output = step.output

        def output() -> dict[str, Any]:
            # A copy, because the next call may write into the same memory.
            checked = {accuracy.GIVEN: [t.clone() for t in steps.tensors(step_output())]}
            if self._mode == "inference" and other is not None:
                with torch.no_grad():
                    checked[accuracy.OTHER] = steps.tensors(other.call(network))
            return checked

        lowers_precision = is_lossy(changes)
        may_lose_accuracy = lowers_precision or bool(parts.keys() & self._own.keys())
        judge = Judge(
            self._error_function(inputs),
            self.budget.limit(parts),
            self._batch,
            lowers_precision,
            must_pass_usual_check=tolerance is not None or not may_lose_accuracy,
            logits=self._subject.logits if self._mode == "inference" else None,
        )
        return replace(
            step,
            output=output,
            judge=judge,
            compile_s=applied.one_off_s or None,
            details=functools.partial(_details, applied),
        )

    def code(self, changes: str) -> str:
        return self._recipe(changes).code(
            f"model.{'train' if self._mode == 'training' else 'eval'}()"
        )

    def problem_when_pasted(
        self, changes: str, is_lossless: bool, timeout: float, output_error: float = 0.0
    ) -> str:
        """Test the printed recipe in a new process, and return its problem or an empty string.

        `output_error` is the relative error that was measured beside the user's error function.
        """
        parts = split(changes)
        limit = accuracy.LOSSLESS_ON_OTHER_INPUTS
        if not is_lossless:
            # The budget of the user's own error function says nothing about a relative error.
            usual = output_error if self.budget.error else self.budget.limit(parts)
            limit = accuracy.limit_on_other_inputs(usual)
        recompiles = "compile" in parts and not parts.keys() & self._own.keys()
        code, is_training = self.code(changes), self._mode == "training"
        return Rehearsal(
            self._subject, code, is_training, self._batch, limit, is_lossless, recompiles
        ).problem(timeout)

    def inputs_in_words(self) -> str:
        return self._subject.inputs_in_words(self._batch)

    def _recipe(self, changes: str) -> Recipe:
        return Recipe(changes, self._mode, self._subject.device, self._own)

    def _add(self, change: Any) -> list[str]:
        """Register one entry of `changes`, and return the names that it stands for."""
        name = read_name(change, BUILT_IN)
        if name is None:
            return [add_own_change(change, self._own)]
        if name != ALL:
            self._named.add(name)
            return [name]
        device = self._subject.device.partition(":")[0]
        return [
            name
            for name, known in BUILT_IN.items()
            if known.device in ("", device) and known.mode in ("", self._mode)
        ]

    def _error_function(self, inputs: Inputs) -> Callable[[Tensors, Tensors], float] | None:
        """Wrap the user's error function, if there is one, so that it takes lists of tensors.

        The user's function gets both outputs in the structure that the unchanged model returns.
        """
        if (own := self.budget.error) is None:
            return None

        @functools.cache
        def template() -> Any:
            if self._mode == "training":
                return {"loss": torch.empty(0), "gradient_norms": torch.empty(0)}
            with torch.no_grad():
                return inputs.call(self._subject.build().eval())

        def structured(values: Tensors, like: Tensors) -> Any:
            """Return the template with `values` as its tensors, cast to the dtypes of `like`."""
            triples = zip(steps.tensors(template()), values, like, strict=True)
            return deep_copy(template(), {id(old): new.to(t.dtype) for old, new, t in triples})

        def error(expected: Tensors, actual: Tensors) -> float:
            with as_input_error("Your error function fails"):
                return float(own(structured(expected, expected), structured(actual, expected)))

        return error


def is_lossy(changes: str) -> bool:
    """Return whether any of the changes lowers the numerical precision."""
    return any(name in BUILT_IN and BUILT_IN[name].kind == PRECISION for name in split(changes))


def can_combine(names: Collection[str], engines: Collection[str] = ()) -> bool:
    """Return whether these changes can be applied together.

    `engines` are the user's changes that return something other than a plain module.
    """
    known = {name: BUILT_IN[name] for name in names if name in BUILT_IN}
    kinds = [change.kind for change in known.values() if change.kind]
    kinds += [catalogue.ENGINE for name in names if name in engines]
    is_excluded = any(other in names for change in known.values() for other in change.excludes)
    return len(kinds) == len(set(kinds)) and not is_excluded


def _require_same_weights(optimizer: torch.optim.Optimizer, network: nn.Module) -> None:
    """Raise Unsupported if a user's change, which runs after the optimizer's, made new weights."""
    held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if any(weight.requires_grad and id(weight) not in held for weight in network.parameters()):
        raise Unsupported(
            "Your change makes new weights after the optimizer is created, so the optimizer "
            "would not train them."
        )


def _is_plain_module(value: Any) -> bool:
    is_compiled = isinstance(value, torch.jit.ScriptModule) or hasattr(value, "_orig_mod")
    return isinstance(value, nn.Module) and not is_compiled


def _details(applied: Applied) -> dict[str, Any]:
    return {"apply_s": applied.apply_s, "is_module": _is_plain_module(applied.model)}


class _Wrapped(nn.Module):
    """Wraps any callable as a module with the original model's weights, so that it can train."""

    def __init__(self, function: Callable[..., Any], model: nn.Module) -> None:
        super().__init__()
        self.weights = function if isinstance(function, nn.Module) else model
        self.forward = function.__call__  # type: ignore[method-assign, operator]

    def train(self, mode: bool = True) -> "_Wrapped":
        """Do nothing. The mode was set before the change, and an exported module rejects this."""
        return self
