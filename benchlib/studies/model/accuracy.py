"""Judges a changed model's outputs: lossless, within the error budget, or a mismatch."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from benchlib.checks.closeness import CONTROL_SHARE, errors, typical_magnitude, widened
from benchlib.checks.outputs import Agreement
from benchlib.checks.snapshots import Numbers, Snapshot

# The keys of the checked output: the results for the given inputs, and for a second set.
GIVEN, OTHER = "on the inputs", "on other inputs"

# The error of 16-bit floats stays well below this, and that of a wrong formula seldom does.
DEFAULT_BUDGET = 0.05
# A transformer's activations have outliers, so even correct int8 has a larger error.
# This budget corresponds to a cosine similarity of 0.98.
INT8_BUDGET = 0.2
BFLOAT16_TOLERANCE = 0.1
# The budget applies to the first call on the given inputs. In later calls and on other inputs, the
# error may be this many times larger.
_BUDGET_SLACK = 4

# The limit for a lossless change on other inputs. Those may have larger rounding errors, but a
# branch or an argument that tracing has fixed gives an error above this.
LOSSLESS_ON_OTHER_INPUTS = 0.01
# A negative value that is this many times the typical magnitude counts as masked out.
_MASK_FACTOR = 1000
# Two outputs whose relative error is above this differ by more than rounding could hide.
_CLEAR_DIFFERENCE = 0.01

Tensors = Sequence[torch.Tensor]


def limit_on_other_inputs(limit: float) -> float:
    """Return the relative error that is allowed on other inputs, for a budget of `limit`."""
    return _BUDGET_SLACK * max(limit, DEFAULT_BUDGET)


def relative_error(expected: Tensors, actual: Tensors, other: Tensors = ()) -> float:
    """Return the largest ‖actual − expected‖ / ‖expected‖ of any output tensor.

    For integer labels, the error is the fraction that differs.

    Masked values, and large values that are the same in `other` (the output for another input),
    would inflate the norm and hide errors. They are left out of the denominator, and each
    contributes only its own relative error.
    """
    found = [0.0]
    for index, (old, new) in enumerate(zip(expected, actual, strict=True)):
        if not (old.is_floating_point() or old.is_complex()):
            found.append(float((old != new).sum()) / max(1, old.numel()))
            continue
        error, size = (widened(each) for each in errors(old.flatten(), new.flatten()))
        magnitude = typical_magnitude(old.flatten())
        is_left_out = old.flatten().real < -_MASK_FACTOR * magnitude
        if (
            index < len(other)
            and other[index].shape == old.shape
            and not torch.equal(other[index], old)
        ):
            is_left_out |= (old == other[index]).flatten() & (size > magnitude)
        # The errors of left-out values are rescaled, as if those values had the typical magnitude.
        error = error.where(~is_left_out | (size == 0), error / size * magnitude)
        if distance := float(error.norm()):
            norm = float(size[~is_left_out].norm())
            found.append(distance / norm if norm and math.isfinite(distance) else math.inf)
    return max(found)


def top_agreement(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Return the fraction of examples, or of tokens, whose top prediction is unchanged."""
    return float((expected.argmax(-1) == actual.argmax(-1)).double().mean())


def lowest_cosine(expected: Tensors, actual: Tensors, batch: int) -> float | None:
    """Return the lowest cosine similarity of any example, or None if there is none.

    It uses the first output that holds a vector for each example.
    """
    for old, new in zip(expected, actual, strict=True):
        if old.is_floating_point() and old.numel() > batch and len(old) == batch:
            a, b = (t.double().reshape(batch, -1).nan_to_num(0, 0, 0) for t in (old, new))
            norms = a.norm(dim=1) * b.norm(dim=1)
            cosines = ((a * b).sum(1) / norms).nan_to_num(0)
            return float(cosines.where((a != b).any(1), 1.0).min())
    return None


@dataclass(frozen=True)
class Budget:
    """The error that a change may cause. The fields are the notebook's parameters."""

    error: Callable[[Any, Any], Any] | None = None
    error_budget: float | None = None
    bfloat16_tolerance: float = BFLOAT16_TOLERANCE

    def limit(self, changes: Collection[str]) -> float:
        if self.error_budget is not None:
            return self.error_budget
        if "bfloat16" in changes and self.error is None:
            return self.bfloat16_tolerance
        return INT8_BUDGET if "int8" in changes else DEFAULT_BUDGET

    def tolerance(self, changes: Collection[str]) -> float | None:
        """Return bfloat16's tolerance for each single value, or None if it does not apply.

        An error budget replaces the tolerance, unless the user has set both.
        """
        has_budget = self.error is not None or self.error_budget is not None
        is_replaced = has_budget and self.bfloat16_tolerance == BFLOAT16_TOLERANCE
        return self.bfloat16_tolerance if "bfloat16" in changes and not is_replaced else None


@dataclass(frozen=True)
class Judge:
    """Decides whether a changed model's outputs are acceptable, overriding the usual check."""

    error: Callable[[Tensors, Tensors], float] | None  # the user's error function
    limit: float
    batch: int
    lowers_precision: bool  # if so, the change is never called lossless, however small its error
    must_pass_usual_check: bool  # if so, an error within the budget can't override that check
    logits: int | None = None  # the position of a classifier's scores among the output's tensors

    def __call__(
        self, expected: Snapshot, actual: Snapshot, usual: Agreement, is_first: bool
    ) -> Agreement:
        if _shapes(expected) != _shapes(actual):
            return usual
        old, new = _part(expected, GIVEN), _part(actual, GIVEN)
        other_old, other_new = _part(expected, OTHER), _part(actual, OTHER)
        relative = relative_error(old, new, other_old)
        error = self.error(old, new) if self.error else relative
        is_lossless = not (self.lowers_precision or usual.problem)
        # The output for the other inputs is a known wrong answer. Its error must be clearly larger.
        control = 0.0
        if _have_same_shapes(old, other_old):
            control = relative_error(old, other_old, other_old)
        tells_apart = True
        if control > 0 and not self.error and not is_lossless:
            tells_apart = relative <= CONTROL_SHARE * control
        figures: dict[str, Any] = {"error": error, "cosine": lowest_cosine(old, new, self.batch)}
        figures |= {"lossless": is_lossless, "budget": None if is_lossless else self.limit}
        if self.error:
            figures["output_error"] = relative
        if self.logits is not None:
            old_logits = torch.cat([part[self.logits] for part in (old, other_old) if part])
            new_logits = torch.cat([part[self.logits] for part in (new, other_new) if part])
            figures["top_agreement"] = top_agreement(old_logits, new_logits)
        problem = ""
        if other_old and _are_equal(new, other_new) and _differ_clearly(old, other_old):
            problem = "its output stays the same when the inputs change"
        elif is_lossless or (usual.problem and self.must_pass_usual_check):
            problem = usual.problem
        elif not error <= self.limit * (1 if is_first else _BUDGET_SLACK):
            problem = f"its error is {error:.3g}, and the budget is {self.limit:g}"
        elif not (tells_apart or self.lowers_precision or usual.rounds_to_16_bits):
            problem = (
                f"its error of {error:.3g} is too close to that of a wrong answer "
                f"(the output for other inputs has an error of {control:.3g})"
            )
        elif other_old:
            problem = self._problem_on_other_inputs(other_old, other_new, relative)
        return replace(usual, problem=problem, figures=figures, tells_apart=tells_apart)

    def _problem_on_other_inputs(self, expected: Tensors, actual: Tensors, on_given: float) -> str:
        """Check the outputs for the other inputs, and return the problem or an empty string.

        The user's error function is not used, since it may hold labels for the given inputs only.
        Its budget is in the user's own units, so the limit then comes from `on_given`, the relative
        error on the given inputs.
        """
        error = relative_error(expected, actual)
        limit = limit_on_other_inputs(on_given if self.error else self.limit)
        return f"its relative error is {error:.3g} on other inputs" if error > limit else ""


def _shapes(output: Snapshot) -> dict[str, Any]:
    return {path: leaf.values.shape for path, leaf in output.items() if isinstance(leaf, Numbers)}


def _part(output: Snapshot, name: str) -> list[torch.Tensor]:
    prefix = f"output[{name!r}]"
    return [leaf.values.to_dense() for path, leaf in output.items() if path.startswith(prefix)]


def _are_equal(some: Tensors, others: Tensors) -> bool:
    return all(map(torch.equal, some, others))


def _differ_clearly(some: Tensors, others: Tensors) -> bool:
    """Return whether two outputs differ by more than rounding could hide.

    An untrained model may give almost the same output for all inputs.
    """
    if not _have_same_shapes(some, others):
        return True
    return relative_error(some, others, others) > _CLEAR_DIFFERENCE


def _have_same_shapes(some: Tensors, others: Tensors) -> bool:
    return [t.shape for t in some] == [t.shape for t in others]
