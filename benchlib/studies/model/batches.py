"""Checks that the user's `inputs` function returns as many examples as it is asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchlib.errors import InputError
from benchlib.studies.model.steps import tensors


def require_batch_sizes(draw: Callable[[int], Any], batches: Sequence[int]) -> None:
    """Raise InputError if `draw` ignores the batch size, which would make every rate wrong.

    The batch size may be the length of any axis or list. To find which, this draws 1 and 2
    examples, and looks for a length that goes from 1 to 2. A batch of graphs has no such length,
    and is accepted as long as its shapes depend on the batch size.
    """
    for batch in batches:
        drawn = draw(batch)
        if any(tensor.shape[:1] == (batch,) for tensor in tensors(drawn)):
            continue
        try:
            at_1, at_2 = _lengths(draw(1)), _lengths(draw(2))
        except Exception:
            continue  # the function need not accept sizes that the user did not ask for
        lengths = _lengths(drawn)
        sizes = [lengths[path] for path in lengths if at_1.get(path) == 1 and at_2.get(path) == 2]
        if sizes and batch not in sizes:
            _refuse(batch, f"{sizes[0]:,} examples")
        is_constant = at_1 == at_2 == lengths
        # With a single batch size, a constant input may be one example without a batch axis, or
        # have the batch as its second axis.
        second_axes = [tensor.shape[1] for tensor in tensors(drawn) if tensor.dim() > 2]
        may_be_constant = len(set(batches)) == 1 and (batch == 1 or batch in second_axes)
        if is_constant and not may_be_constant:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors(drawn))
            _refuse(batch, f"{shapes or 'the same input'}, as it does for every batch size")


def _refuse(batch: int, given: str) -> None:
    raise InputError(
        f"inputs was asked for a batch of {batch:,}, and gave {given}. "
        "Make it return that many examples, or change batch."
    )


def _lengths(value: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], int]:
    """Return the length of every axis, list and tuple in the value, keyed by its path.

    An integer counts as a length too, since a generative model may take only the batch size.
    """
    if isinstance(value, int):
        return {path: value}
    if isinstance(value, torch.Tensor):
        return {(*path, "axis", axis): length for axis, length in enumerate(value.shape)}
    if isinstance(value, list | tuple):
        found, parts = {path: len(value)}, dict(enumerate(value))
    elif isinstance(value, dict):
        found, parts = {}, value
    else:
        # An unknown object may hide its size. Its id is used, so that two such objects differ.
        return {} if isinstance(value, float | str | None) else {path: id(value)}
    for key, part in parts.items():
        found |= _lengths(part, (*path, key))
    return found
