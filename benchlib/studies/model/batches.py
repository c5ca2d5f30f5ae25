"""Checks that the user's `inputs` function returns as many examples as it is asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchlib.errors import InputError
from benchlib.studies.model.steps import tensors


def require_batch_sizes(draw: Callable[[int], Any], batches: Sequence[int]) -> None:
    """Raise InputError if `draw` ignores the batch size, which would make every rate wrong.

    The batch may be any axis, the length of a list, or not visible at all, as in a batch of graphs.
    Drawing one and two examples shows where it is.
    """
    for batch in batches:
        drawn = draw(batch)
        if any(tensor.shape[:1] == (batch,) for tensor in tensors(drawn)):
            continue
        try:
            one, two = _lengths(draw(1)), _lengths(draw(2))
        except Exception:
            continue  # the function need not accept sizes that the user did not ask for
        found = _lengths(drawn)
        batch_paths = [path for path in found if (one.get(path), two.get(path)) == (1, 2)]
        if batch_paths and batch not in map(found.get, batch_paths):
            _refuse(batch, f"{found[batch_paths[0]]:,} examples")
        is_constant = one == two == found
        # With a single batch size, a constant input may be one example without a batch axis, or
        # have the batch as its second axis.
        second_axes = [tensor.shape[1] for tensor in tensors(drawn) if tensor.dim() > 2]
        if is_constant and (len(batches) > 1 or batch not in (1, *second_axes)):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors(drawn))
            _refuse(batch, f"{shapes or 'the same input'}, as it does for every batch size")


def _refuse(batch: int, given: str) -> None:
    raise InputError(
        f"inputs was asked for a batch of {batch:,}, and gave {given}. "
        "Make it return that many examples, or change batch."
    )


def _lengths(value: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], int]:
    """Return the length of every axis, list and tuple in the value, keyed by its path."""
    if isinstance(value, torch.Tensor):
        return {(*path, "axis", axis): length for axis, length in enumerate(value.shape)}
    if isinstance(value, list | tuple):
        found, parts = {path: len(value)}, dict(enumerate(value))
    elif isinstance(value, dict):
        found, parts = {}, value
    else:
        # Another kind of object may hide its size, and must then not count as constant.
        return {} if isinstance(value, int | float | str | None) else {path: id(value)}
    for key, part in parts.items():
        found |= _lengths(part, (*path, key))
    return found
