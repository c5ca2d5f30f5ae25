"""Preserves the items of an iterator that may reuse its arrays for later items."""

import copy
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.utils._pytree import tree_map

from benchlib.values.contents import Array, copy_of, digest, is_array


class _SavedArray:
    def __init__(self, array: Array) -> None:
        self.original = array
        self.digest = digest(array)
        self.copy = copy_of(array)

    def is_unchanged(self) -> bool:
        return digest(self.original) == self.digest


class ItemKeeper:
    """Copies the arrays of each item, and later uses a copy only if its original has changed.

    The original is preferred because it keeps the user's strides and identity.
    """

    def __init__(self) -> None:
        self._saved: MutableMapping[int, _SavedArray] = weakref.WeakValueDictionary()
        self._resolved: dict[int, tuple[_SavedArray, Array]] = {}

    def save(self, item: Any) -> Any:
        return _map_leaves(self._save_leaf, item)

    def resolve(self, saved_item: Any) -> Any:
        """Return a saved item with its original values. Call this after all items are read."""
        return _map_leaves(self._resolve_leaf, saved_item)

    def _save_leaf(self, leaf: Any) -> Any:
        if not is_array(leaf) or getattr(leaf, "requires_grad", False):
            return leaf
        is_host_tensor = torch.is_tensor(leaf) and leaf.is_cpu and leaf.layout == torch.strided
        if is_host_tensor and leaf.is_shared():
            return copy_of(leaf)  # each shared tensor from a DataLoader keeps a file open
        saved = self._saved.get(id(leaf))
        if saved is None or not saved.is_unchanged():
            saved = self._saved[id(leaf)] = _SavedArray(leaf)
        return saved

    def _resolve_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, _SavedArray):
            return leaf
        if id(leaf) not in self._resolved:
            array = leaf.original if leaf.is_unchanged() else leaf.copy
            self._resolved[id(leaf)] = leaf, array
        return self._resolved[id(leaf)][1]


def _map_leaves(function: Callable[[Any], Any], item: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if not isinstance(leaf, MutableMapping):
            return function(leaf)
        # pytree does not know every mapping. A tokenizer's output is an example.
        mapping = copy.copy(leaf)
        # The copy must not store its items in the same inner dict as the user's mapping.
        for name, part in getattr(mapping, "__dict__", {}).items():
            if isinstance(part, dict):
                vars(mapping)[name] = copy.copy(part)
        mapping.update(tree_map(visit, dict(leaf)))
        return mapping

    return tree_map(visit, item)
