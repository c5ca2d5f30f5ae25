"""Says where two arrays differ most, what the difference looks like, and what would let it pass."""

import math
from collections.abc import Mapping

import torch

from benchlib.checks.closeness import Closeness, aligned, errors, widened
from benchlib.checks.snapshots import Numbers

# A cause is named if it leaves less than this share of the error.
_EXPLAINED_SHARE = 0.05
_ORDER_EPSILONS = 2
# A larger tolerance than this would pass nearly anything.
_MAX_SUGGESTED_RTOL = 0.5
# Sorting a larger output would hold up the run.
_MAX_SORTED_VALUES = 1 << 24


def explain(old: Numbers, new: Numbers, found: Closeness, siblings: list[Numbers]) -> str:
    """Sentences that follow the problem. `siblings` are the other outputs, which agree."""
    expected, actual = aligned(old.values, new.values)
    error, size = errors(expected, actual)
    worst = int((error / (size + (found.magnitude or 1.0))).argmax())
    values = (f"{each[worst].item():.6g}" for each in (actual, expected))
    place = ""
    if old.values.dim() and not old.values.is_sparse:
        place = (
            f"At {[int(i) for i in torch.unravel_index(torch.tensor(worst), old.values.shape)]}, "
        )
    where = f"{place}it is {next(values)}, and the baseline's is {next(values)}."
    sentences = [
        where[0].upper() + where[1:],
        _cause(old, new, error, siblings),
        _remedy(old, found),
    ]
    return " ".join(filter(None, sentences))


def _cause(old: Numbers, new: Numbers, error: torch.Tensor, siblings: list[Numbers]) -> str:
    expected, actual = (widened(each) for each in aligned(old.values, new.values))

    def explains(changed: torch.Tensor) -> bool:
        return bool(errors(changed, actual)[0].sum() < _EXPLAINED_SHARE * error.sum())

    is_whole = not (old.values.is_floating_point() or old.values.is_complex())
    if is_whole and any(_are_ties(old.values, new.values, each.values) for each in siblings):
        return "The values beside these indices agree, so they are ties, taken in another order."
    if (
        len(expected) <= _MAX_SORTED_VALUES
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
            ties = " For indices, ties can cause that." * is_whole
            return f"The values are the same, in another order.{ties}"
        is_finite = expected.isfinite() & actual.isfinite()
        a, b = expected[is_finite], actual[is_finite]
        if len(a) > 2 and (factor := float(a @ b / (a @ a))) and explains(expected * factor):
            return f"It is the baseline's times {factor:.6g}."
        if len(a) > 2 and explains(expected + (shift := float((b - a).mean()))):
            return f"It is the baseline's plus {shift:.4g}."
    if old.precision != new.precision:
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


def _remedy(old: Numbers, found: Closeness) -> str:
    own = "A function as check= can judge it by your own rule."
    if not (old.values.is_floating_point() and 0 < found.relative_error < _MAX_SUGGESTED_RTOL):
        return own
    step = 10 ** math.floor(math.log10(found.relative_error))
    rtol = math.floor(found.relative_error / step + 1) * step
    return f"If that is acceptable, pass rtol={rtol:.1g}."


def siblings_of(path: str, expected: Mapping[str, object], problems: set[str]) -> list[Numbers]:
    return [
        leaf
        for other, leaf in expected.items()
        if other != path and other not in problems and isinstance(leaf, Numbers)
    ]
