"""Pairs one variant's gradients with another's."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from benchlib.checks.snapshots import Numbers
from benchlib.values.contents import is_dense
from benchlib.values.named_tensors import NamedTensor

# This many values are enough to tell a tensor from other parameters of the same shape.
_SAMPLED_VALUES = 8
# Copies of one weight in different dtypes agree within this share.
_SAME_WEIGHT_RTOL = 0.01


class Identity(NamedTuple):
    """The properties by which a tensor is matched with the same tensor of another variant."""

    label: str
    name: str
    shape: tuple[int, ...]
    sample: tuple[float, ...]  # a few of its values, rounded to bfloat16

    @classmethod
    def of(cls, named: NamedTensor) -> "Identity":
        tensor = named.tensor.detach()
        sample: list[float] = []
        if is_dense(tensor) and tensor.is_floating_point():
            step = max(1, tensor.numel() // _SAMPLED_VALUES)
            sample = tensor.flatten()[::step][:_SAMPLED_VALUES].cpu().bfloat16().tolist()
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return cls(named.label, named.name, shape, tuple(sample))


@dataclass
class Gradient:
    of: Identity
    values: Numbers | None = None  # None if the call has not written it, or has dropped it
    position: int = 0  # among the gradients of one call, whose labels need not be unique
    is_written: bool = False
    was_changed: bool = False  # whether the call changed it after the backward pass
    # The values of the tensor itself, for the check on missing terms. They are not pickled.
    point: torch.Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"point": None}


# Variants may name a parameter differently, or give its name to another parameter. Equal values are
# better evidence, but many parameters start as ones or zeros. So these keys are tried in turn.
_KEYS: tuple[Callable[[Identity], Hashable], ...] = (
    lambda each: each,
    lambda each: (each.name, each.shape, each.sample),
    lambda each: (each.shape, each.sample),
    lambda each: (each.name, each.shape),
)


class Pairing(NamedTuple):
    pairs: list[tuple[Gradient, Gradient]]  # at least one of each pair is written
    unpaired: list[Gradient]  # written gradients of tensors that the other variant lacks


def pair_gradients(expected: list[Gradient], actual: list[Gradient]) -> Pairing:
    partners: dict[int, Gradient] = {}  # by the id of a gradient on either side
    for old_is_written, new_is_written in ((True, True), (True, False), (False, True)):
        for key in _KEYS:
            olds = _by_key(expected, old_is_written, key, partners)
            news = _by_key(actual, new_is_written, key, partners)
            for value in olds.keys() & news.keys():
                if len(olds[value]) == len(news[value]) == 1:
                    (old,), (new,) = olds[value], news[value]
                    partners |= {id(old): new, id(new): old}
    pairs = [(old, partners[id(old)]) for old in expected if id(old) in partners]
    unpaired = [g for g in (*expected, *actual) if g.is_written and id(g) not in partners]
    return Pairing(pairs, unpaired)


def _by_key(
    gradients: list[Gradient],
    is_written: bool,
    key: Callable[[Identity], Hashable],
    paired: dict[int, Gradient],
) -> dict[Hashable, list[Gradient]]:
    groups = defaultdict(list)
    for gradient in gradients:
        if gradient.is_written == is_written and id(gradient) not in paired:
            groups[key(gradient.of)].append(gradient)
    return groups


def first_missing_weight(expected: Iterable[Identity], actual: list[Identity]) -> str:
    """Return the label of the first baseline weight whose values the other variant lacks.

    The result is empty if there is no such weight, or if the variant has no weights at all.
    """

    def is_same(old: Identity, new: Identity) -> bool:
        pairs = zip(old.sample, new.sample, strict=False)
        are_close = all(math.isclose(*pair, rel_tol=_SAME_WEIGHT_RTOL) for pair in pairs)
        return are_close and math.prod(old.shape) == math.prod(new.shape)

    missing = (old for old in expected if not any(is_same(old, new) for new in actual))
    return next((old.label for old in missing), "") if actual else ""
