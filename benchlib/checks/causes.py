"""Says where two arrays differ most, what the difference looks like, and what would let it pass."""

import math
from collections.abc import Mapping

import torch

from benchlib.checks.closeness import Closeness, aligned, errors, mean_error, widened
from benchlib.checks.snapshots import Numbers

# A cause is named if it leaves less than this share of the error.
_EXPLAINED_SHARE = 0.05
_ORDER_EPSILONS = 2
# Rounding in a long or ill-conditioned computation can reach this many times the default tolerance.
_MAX_ROUNDING_FACTOR = 30
# A larger tolerance than this would pass many wrong answers.
_MAX_SUGGESTED_RTOL = 0.2
# Even in bfloat16, rounding leaves the mean error below this share.
_MAX_MEAN_ROUNDING = 0.02
# Sorting a larger output would hold up the run.
_MAX_SORTED_VALUES = 1 << 24


def explain(old: Numbers, new: Numbers, found: Closeness, siblings: list[Numbers]) -> str:
    """Sentences that follow the problem. `siblings` are the other outputs, which agree."""
    expected, actual = aligned(old.values, new.values)
    error, size = errors(expected, actual)
    worst = int((error / (size + (found.magnitude or 1.0))).argmax())
    values = (_shown(each[worst].item()) for each in (actual, expected))
    place = ""
    if old.values.dim() and not old.values.is_sparse:
        place = (
            f"At {[int(i) for i in torch.unravel_index(torch.tensor(worst), old.values.shape)]}, "
        )
    where = f"{place}it is {next(values)}, and the baseline's is {next(values)}."
    advice = _cause(old, new, error, siblings) or _rounding(old, new, found)
    return f"{where[0].upper()}{where[1:]} {advice}".strip()


def _shown(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _cause(old: Numbers, new: Numbers, error: torch.Tensor, siblings: list[Numbers]) -> str:
    expected, actual = (widened(each) for each in aligned(old.values, new.values))

    def explains(changed: torch.Tensor) -> bool:
        return bool(errors(changed, actual)[0].sum() < _EXPLAINED_SHARE * error.sum())

    if not actual.any():
        return "It holds only zeros."
    if count := int((~actual.isfinite() & expected.isfinite()).sum()):
        return f"It has NaN or inf in {count:,} of them." if len(actual) > 1 else ""
    is_whole = not (old.values.is_floating_point() or old.values.is_complex())
    if is_whole and any(_are_ties(old.values, new.values, each.values) for each in siblings):
        return (
            "The values beside these indices agree, so they are ties, taken in another order. "
            "Pass a function as check to allow that."
        )
    if (
        1 < len(expected) <= _MAX_SORTED_VALUES
        and not expected.is_complex()
        and not actual.is_complex()
    ):
        gaps, sizes = errors(expected.sort().values, actual.sort().values)
        # Any two samples of one distribution are close once sorted, so only rounding may be left.
        digits = max(
            torch.finfo(p).eps if p.is_floating_point else 0 for p in (old.precision, new.precision)
        )
        digits = min(digits, torch.finfo(torch.float32).eps)  # 16 bits would hide too much
        is_equal = bool((gaps <= _ORDER_EPSILONS * digits * (sizes + sizes.mean())).all())
        if is_equal and gaps.sum() < _EXPLAINED_SHARE * error.sum():
            ties = " For indices, ties can cause that." if is_whole else ""
            return f"The values are the same, in another order.{ties}"
        is_finite = expected.isfinite() & actual.isfinite()
        a, b = expected[is_finite], actual[is_finite]
        if len(a) > 2 and (factor := float(a @ b / (a @ a))) and explains(expected * factor):
            return f"It is the baseline's times {factor:.6g}."
        if len(a) > 2 and explains(expected + (shift := float((b - a).mean()))):
            return f"It is the baseline's plus {shift:.4g}."
    if old.precision.is_floating_point != new.precision.is_floating_point:
        types = (str(each.precision).removeprefix("torch.") for each in (new, old))
        return "Its dtype is {}, and the baseline's is {}.".format(*types)
    return ""


def _are_ties(expected: torch.Tensor, actual: torch.Tensor, values: torch.Tensor) -> bool:
    """Each index that differs must stand beside an equal value, or at the end, where others may."""
    if values.shape != expected.shape or values.is_sparse or expected.is_sparse:
        return False
    differs = torch.atleast_1d(expected != actual.to_dense())
    values = torch.atleast_1d(values)
    for axis in range(values.dim()):
        is_tied = (values == values.roll(1, axis)) | (values == values.roll(-1, axis))
        is_tied.select(axis, -1).fill_(True)
        if is_tied[differs].all():
            return True
    return False


def _rounding(old: Numbers, new: Numbers, found: Closeness) -> str:
    """Offers a tolerance, if rounding could be the cause."""
    largest = min(_MAX_SUGGESTED_RTOL, _MAX_ROUNDING_FACTOR * found.default_rtol)
    is_small = old.values.is_floating_point() and 0 < found.relative_error < largest
    if not (is_small and found.wrong_values):
        return ""
    if mean_error(*aligned(old.values, new.values), found.magnitude) > _MAX_MEAN_ROUNDING:
        return ""
    step = 10 ** math.floor(math.log10(found.relative_error))
    rtol = math.floor(found.relative_error / step + 1) * step
    dtype = str(new.precision).removeprefix("torch.")
    in_type = "" if old.precision == new.precision else f" in {dtype}"
    return f"Rounding{in_type} could explain that. If it is acceptable, pass rtol={rtol:.1g}."


def siblings_of(path: str, expected: Mapping[str, object], problems: set[str]) -> list[Numbers]:
    return [
        leaf
        for other, leaf in expected.items()
        if other != path and other not in problems and isinstance(leaf, Numbers)
    ]
