"""Measures how far rounding alone can move each gradient.

No fixed tolerance suits gradients. A value near a ReLU's kink switches a whole path on or off, and
the gradient of a bias before a norm is nothing but rounding error. So the reference is run again
with its tensors moved by about one rounding error, and the change is its *noise*.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from benchlib.checks.closeness import aligned, errors
from benchlib.checks.gradients import Gradient
from benchlib.checks.snapshots import Numbers
from benchlib.results.records import Arithmetic
from benchlib.values.contents import is_dense

# By precision: the largest share by which a value is moved. In 16 bits, that is one step of the
# type. In the wider types it is far more, so that the few kinks which rounding can cross show up.
STEPS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2**-10, torch.bfloat16: 2**-7}


class Difference(NamedTuple):
    """Between two versions of a gradient."""

    size: float  # the root mean square of the first one's values
    mean: float  # the root mean square of the errors
    largest: float
    scaling: float  # the share by which the second one is larger or smaller as a whole

    @classmethod
    def between(cls, old: Numbers, new: Numbers) -> "Difference":
        expected, actual = aligned(old.values, new.values)
        error, size = errors(expected, actual)
        if not len(error):
            return cls(0.0, 0.0, 0.0, 0.0)
        norm, error_norm, new_norm = map(_norm, (size, error, errors(actual, actual)[1]))
        # By the law of cosines, this is the error's component along the expected values.
        scaling = abs(new_norm**2 - norm**2 - error_norm**2) / (2 * norm**2) if norm else 0.0
        root = math.sqrt(len(error))
        return cls(norm / root, error_norm / root, float(error.max()), scaling)


Noise = dict[torch.dtype, dict[str, Difference]]  # by precision, and then by a gradient's key


def _norm(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def key_of(gradient: Gradient) -> str:
    return f"{gradient.of.label} {gradient.of.shape}"


def precisions_for(arithmetic: Arithmetic) -> list[torch.dtype]:
    """Those in which a variant can be compared with a reference that has this arithmetic."""
    precisions = list(STEPS)
    return precisions[precisions.index(getattr(torch, arithmetic.dtype or "float64")) :]


def differences(first: list[Gradient], moved: list[Gradient]) -> dict[str, Difference]:
    """Takes the gradients of two calls of one variant."""
    later = {key_of(each): each.values for each in moved}
    return {
        key_of(each): Difference.between(each.values, values)
        for each in first
        if each.values and (values := later.get(key_of(each)))
    }


@contextlib.contextmanager
def slightly_moved(tensors: Iterable[torch.Tensor], precision: torch.dtype) -> Iterator[None]:
    """Points the tensors at changed copies of their values. Their own memory is not written."""
    generator = torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as stack:
        for tensor in {id(each): each for each in tensors if is_dense(each)}.values():
            dtype = torch.promote_types(tensor.dtype.to_real(), torch.float32)
            factors = torch.empty(tensor.shape, dtype=dtype, device="cpu")
            factors.uniform_(1 - STEPS[precision], 1 + STEPS[precision], generator=generator)
            values = tensor.detach()
            moved = torch.empty_like(values).copy_(values * factors.to(tensor.device))
            stack.callback(setattr, tensor, "data", values)
            tensor.data = moved
        yield
