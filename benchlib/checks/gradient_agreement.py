"""Decides whether two variants' gradients agree."""

import torch

from benchlib.checks import causes
from benchlib.checks.closeness import (
    CONTROL_SHARE,
    Tolerance,
    compare_arrays,
)
from benchlib.checks.gradient_noise import Noise, judge_by_noise, key_of
from benchlib.checks.gradients import Gradient, pair_gradients
from benchlib.checks.outputs import Agreement
from benchlib.checks.snapshots import Numbers

# Sums of fewer values than this can't tell a dropped term from rounding.
_MIN_SUMMED_VALUES = 16
# By chance, a sum of rounding errors may be this many times its usual size.
_ERRORS_IN_A_SUM = 6


def missing_backward_pass(
    expected: list[Gradient], actual: list[Gradient], outputs: list[Numbers]
) -> str:
    """Return the problem if only one variant computes gradients, or else an empty string.

    A gradient that is among the `outputs` is not a problem, because it is compared there.
    """
    old, new = ([each for each in side if each.is_written] for side in (expected, actual))
    if old and new:
        return ""
    unseen = [each for each in (*old, *new) if not (each.was_changed or _is_among(each, outputs))]
    return _one_sided(unseen[0], in_baseline=bool(old)) if unseen else ""


def _is_among(gradient: Gradient, outputs: list[Numbers]) -> bool:
    """Return whether one of the outputs has the gradient's values.

    One variant may return its gradients from `.grad`, and the other from `torch.func`.
    """
    if gradient.values is None:
        return False
    values = gradient.values.values.to_dense()
    return any(values.equal(each.values.to_dense().to(values.dtype)) for each in outputs)


def _one_sided(gradient: Gradient, in_baseline: bool) -> str:
    who = "the baseline" if in_baseline else "this variant"
    return (
        f"only {who} computes the gradient of {gradient.of.label}. "
        "If it is not needed, detach that tensor there."
    )


def gradients_repeat(first: list[Gradient], later: list[Gradient], tolerance: Tolerance) -> bool:
    """Return whether two calls of one variant gave the same gradients."""
    olds, news = ([each.values for each in side if each.values] for side in (first, later))
    return len(olds) == len(news) and all(
        old.values.shape == new.values.shape
        and not compare_arrays(old, new, tolerance, None, None).problem
        for old, new in zip(olds, news, strict=True)
    )


def compare_gradients(
    expected: list[Gradient],
    actual: list[Gradient],
    tolerance: Tolerance,
    noise: Noise,
    into: Agreement,
) -> None:
    """Compare the gradients, and add the result to the agreement of the outputs, `into`."""
    if not (any(each.is_written for each in expected) and any(each.is_written for each in actual)):
        return
    pairs, unpaired = pair_gradients(expected, actual)
    for label in dict.fromkeys(each.of.label for each in unpaired):
        into.unchecked.append(f"the gradient of {label} (only one variant has that tensor)")
    # The outputs agree, but that counts only if they held more than zeros and NaN.
    into.has_equal_outputs = into.informative
    judge = _Judge(tolerance, noise, into)
    problems = [problem for old, new in pairs if (problem := judge.compare(old, new))]
    if problems:
        into.problem = problems[0]
    if len(problems) == 2:
        into.problem += " One other gradient differs too."
    elif len(problems) > 2:
        into.problem += f" {len(problems) - 1:,} other gradients differ too."


class _Judge:
    def __init__(self, tolerance: Tolerance, noise: Noise, into: Agreement) -> None:
        self._tolerance, self._noise, self._into = tolerance, noise, into
        self._has_explained = False  # only the first problem is shown

    def compare(self, old: Gradient, new: Gradient) -> str:
        """Return the problem with this pair of gradients, or an empty string."""
        subject = f"the gradient of {old.of.label}"
        if old.is_written != new.is_written:
            values = old.values or new.values
            is_zero = values is not None and not values.values.to_dense().any()
            return "" if is_zero else _one_sided(old, in_baseline=old.is_written)
        if old.values is None or new.values is None:
            self._into.unchecked.append(f"{subject} (dropped during the backward pass)")
            return ""

        found = compare_arrays(old.values, new.values, self._tolerance, None, None)
        if self._has_dropped_term(old.values, new, found.max_error):
            return (
                f"{subject} differs from the baseline's, and its errors add up along an axis, "
                "unlike rounding errors. A term may be missing or wrong."
            )
        noise_verdict = None
        if found.problem:
            noise_verdict = judge_by_noise(
                key_of(old), old.values, new.values, self._tolerance, self._noise
            )
        if not found.problem or noise_verdict == "within noise":
            self._into.add(found)
            self._into.gradients += 1
        elif noise_verdict == "all noise":
            self._into.unchecked.append(f"{subject} (mostly rounding error)")
        elif old.was_changed != new.was_changed:
            self._into.unchecked.append(f"{subject} (one variant changes it afterwards)")
        elif self._has_explained:
            return subject  # this problem is only counted
        else:
            self._has_explained = True
            self._into.add(found)
            return f"{subject} {found.problem}. {causes.explain(old.values, new.values, found, [])}"
        return ""

    def _has_dropped_term(self, old: Numbers, new: Gradient, max_error: float) -> bool:
        """Return whether the gradient seems to lack a term of a normalisation's backward pass.

        Under a random upstream gradient, such a term is as small as a rounding error. But with the
        term, two sums along the normalised axis are each zero: that of the gradient, and that of
        the gradient times the input. Without the term, they are far from zero.
        """
        is_default = self._tolerance.rtol is None and self._tolerance.atol is None
        if new.point is None or new.values is None or not (max_error and is_default):
            return False
        if old.values.shape != new.point.shape or old.values.is_sparse or new.point.is_complex():
            return False
        expected = old.values.float()
        error = new.values.values.to_dense().float() - expected
        allowed = CONTROL_SHARE + _ERRORS_IN_A_SUM * error.norm() / expected.norm()
        for weights in (1.0, new.point.to("cpu", torch.float32)):
            terms, errors = expected * weights, error * weights
            for axis, length in enumerate(expected.shape):
                if length >= _MIN_SUMMED_VALUES:
                    # The first norm keeps the scale above zero when the sum cancels.
                    scale = terms.norm() + terms.sum(axis).norm()
                    if errors.sum(axis).norm() > allowed * scale:
                        return True
        return False
