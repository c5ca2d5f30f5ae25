"""Measures how much rounding alone can change each gradient, and judges differences by that.

No fixed tolerance suits gradients. A value near the kink of a ReLU switches a whole path on or off,
and the gradient of a bias before a normalisation is nothing but rounding error. So the reference
runs again with its tensors perturbed by about one rounding error. The resulting change in a
gradient is called its *noise*.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import torch

from benchlib.checks.closeness import DEFAULT_RTOL, Tolerance, aligned, errors, precision_of
from benchlib.checks.gradients import Gradient
from benchlib.checks.snapshots import Numbers
from benchlib.results.records import Arithmetic
from benchlib.values.contents import is_dense

# The largest relative perturbation of a value, by precision. In 16 bits, it is one step of the
# type. In the wider types it is far larger, to reveal the few kinks that rounding can cross.
_STEPS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2**-10, torch.bfloat16: 2**-7}
# In a small network, so few values cross a kink that one call says little about the noise. A larger
# perturbation makes many more of them cross.
_STEPS_WITH_KINKS = _STEPS | {torch.float16: 2**-5, torch.bfloat16: 2**-4}
# Both variants round, and they do so in more places than were perturbed. So the mean error may be
# this many times the noise. The largest error and the scaling vary more between draws, and get the
# second factor.
_MEAN_FACTOR = 2
_EXTREME_FACTOR = 6
# Gradients that differ by this share of their size can't be said to agree.
_MAX_SHARE = 0.5
# A gradient is pure rounding error if the smallest perturbation changes it by this share.
_PURE_NOISE_SHARE = 0.7
# Pure rounding errors vary widely: one order of summation may be this much worse than another.
_PURE_NOISE_FACTOR = 30
# The perturbation has its own seed. With the seed that created the weights, it would follow their
# signs, and the noise would be far too large.
_SEED = 0x5EED_A015


class Difference(NamedTuple):
    """The difference between two versions of a gradient."""

    size: float  # the root mean square of the first one's values
    mean: float  # the root mean square of the errors
    largest: float
    scaling: float  # the share by which the second one is larger or smaller as a whole

    @property
    def share(self) -> float:
        return self.mean / self.size if self.size else 0.0

    @classmethod
    def between(cls, old: Numbers, new: Numbers) -> "Difference":
        expected, actual = aligned(old.values, new.values)
        error, size = errors(expected, actual)
        if not len(error):
            return cls(0.0, 0.0, 0.0, 0.0)
        _, new_size = errors(actual, actual)
        norm, error_norm, new_norm = map(_norm, (size, error, new_size))
        scaling = abs(new_norm / norm - 1) if norm else 0.0
        root = math.sqrt(len(error))
        return cls(norm / root, error_norm / root, float(error.max()), scaling)


Noise = dict[torch.dtype, dict[str, Difference]]  # by precision, and then by a gradient's key


def _norm(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def key_of(gradient: Gradient) -> str:
    return f"{gradient.position} {gradient.of.label} {gradient.of.shape}"


def precisions_for(arithmetic: Arithmetic) -> list[torch.dtype]:
    """Return the precisions in which a variant can be compared with this reference arithmetic."""
    precisions = list(_STEPS)
    return precisions[precisions.index(getattr(torch, arithmetic.dtype or "float64")) :]


def step_for(precision: torch.dtype, arithmetic: Arithmetic) -> float:
    return (_STEPS_WITH_KINKS if arithmetic.has_kinks else _STEPS)[precision]


def differences(first: list[Gradient], moved: list[Gradient]) -> dict[str, Difference]:
    """Return the differences between the gradients of two calls of one variant, by key."""
    later = {key_of(each): each.values for each in moved}
    found = {}
    for each in first:
        moved_values = later.get(key_of(each))
        if each.values and moved_values:
            found[key_of(each)] = Difference.between(each.values, moved_values)
    return found


def judge_by_noise(
    key: str, old: Numbers, new: Numbers, tolerance: Tolerance, all_noise: Noise
) -> Literal["within noise", "all noise", "wrong"]:
    """Decide whether noise explains why two gradients differ by more than the tolerance.

    "all noise" means that the gradient is mostly rounding error, and so can't be checked.
    """
    precision = precision_of(old, new, tolerance.arithmetic)
    default_rtol = DEFAULT_RTOL.get(precision, DEFAULT_RTOL[torch.bfloat16])
    rtol = default_rtol if tolerance.rtol is None else tolerance.rtol
    known = [dtype for dtype in _STEPS if key in all_noise.get(dtype, ())]  # most precise first
    if not known or rtol < default_rtol:  # a stricter rtol from the user must hold
        return "wrong"
    error = Difference.between(old, new)
    least_noise = all_noise[known[0]][key]

    if least_noise.share >= _PURE_NOISE_SHARE:
        coarseness = max(1.0, torch.finfo(precision).eps / torch.finfo(known[0]).eps)
        if not error.mean <= _PURE_NOISE_FACTOR * coarseness * max(least_noise.mean, error.size):
            return "wrong"
        largest = max(each.size for each in all_noise[known[0]].values())
        return "within noise" if error.mean < rtol * largest else "all noise"

    # A later call has other inputs, so other values are near a kink than when the noise was
    # measured. It is therefore allowed the noise of the lowest precision.
    is_first_call = tolerance.scale == 1
    fitting = [dtype for dtype in known if DEFAULT_RTOL[dtype] >= rtol]
    noise = all_noise[fitting[0] if fitting and is_first_call else known[-1]][key]
    slack = math.sqrt(tolerance.scale)
    # A gradient that is larger than when its noise was measured has more noise too.
    growth = slack * (max(1.0, error.size / noise.size) if noise.size else 1.0)
    # Random errors of a share s change a gradient's norm by up to about s².
    kink_scaling = min(error.share, noise.share) ** 2
    is_explained = (
        error.mean <= _MEAN_FACTOR * growth * noise.mean
        and error.largest <= _EXTREME_FACTOR * growth * noise.largest
        and error.scaling <= slack * (rtol + kink_scaling + _EXTREME_FACTOR * noise.scaling)
    )
    if not is_explained:
        return "wrong"
    return "within noise" if error.share < _MAX_SHARE else "all noise"


@contextlib.contextmanager
def slightly_moved(tensors: Iterable[torch.Tensor], step: float) -> Iterator[None]:
    """Point the tensors at perturbed copies within the block. Their own memory is not changed."""
    generator = torch.Generator().manual_seed(_SEED)
    with contextlib.ExitStack() as stack:
        for tensor in {id(each): each for each in tensors if is_dense(each)}.values():
            dtype = torch.promote_types(tensor.dtype.to_real(), torch.float32)
            factors = torch.empty(tensor.shape, dtype=dtype, device="cpu")
            factors.uniform_(1 - step, 1 + step, generator=generator)
            values = tensor.detach()
            moved = torch.empty_like(values).copy_(values * factors.to(tensor.device))
            stack.callback(setattr, tensor, "data", values)
            tensor.data = moved
        yield
