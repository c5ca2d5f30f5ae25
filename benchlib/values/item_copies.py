"""Keeps the items of an iterator as they were when it gave them, though it may reuse its arrays."""

import copy
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from benchlib.values.contents import Array, digest, is_array


class _SavedArray:
    def __init__(self, array: Array) -> None:
        self.original, self.digest, self.copy = array, digest(array), _copy(array)

    def is_unchanged(self) -> bool:
        return digest(self.original) == self.digest


class ItemKeeper:
    """The user's own array serves if it has stayed the same, with its strides and its identity."""

    def __init__(self) -> None:
        self._saved: MutableMapping[int, _SavedArray] = weakref.WeakValueDictionary()
        self._resolved: dict[int, tuple[_SavedArray, Array]] = {}

    def save(self, item: Any) -> Any:
        return _map_leaves(self._save_leaf, item)

    def resolve(self, saved_item: Any) -> Any:
        """After the reading has ended."""
        return _map_leaves(self._resolve_leaf, saved_item)

    def _save_leaf(self, leaf: Any) -> Any:
        if not is_array(leaf) or getattr(leaf, "requires_grad", False):
            return leaf
        if (
            torch.is_tensor(leaf)
            and leaf.is_cpu
            and leaf.layout == torch.strided
            and leaf.is_shared()
        ):
            return _copy(leaf)  # each of a loader's tensors holds a file open
        if (saved := self._saved.get(id(leaf))) is None or not saved.is_unchanged():
            saved = self._saved[id(leaf)] = _SavedArray(leaf)
        return saved

    def _resolve_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, _SavedArray):
            return leaf
        if id(leaf) not in self._resolved:
            self._resolved[id(leaf)] = leaf, leaf.original if leaf.is_unchanged() else leaf.copy
        return self._resolved[id(leaf)][1]


def _copy(array: Array) -> Array:
    return array.copy("K") if isinstance(array, np.ndarray) else array.clone()


def _map_leaves(function: Callable[[Any], Any], item: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if not isinstance(leaf, MutableMapping):
            return function(leaf)
        own = copy.copy(leaf)  # such as a tokenizer's output, which pytree does not know
        own.update(tree_map(visit, dict(leaf)))
        return own

    return tree_map(visit, item)
