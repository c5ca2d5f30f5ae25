"""Caches results that are slow to compute, so that all rounds share one computation."""

import contextlib
import copy
import hashlib
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch

from benchlib.revisions.imports import own_commit
from benchlib.timing.processes.scratch import scratch_folder

Value = TypeVar("Value")


class Cache:
    """A cache in a temporary folder, shared with forks and deleted with this object or process."""

    def __init__(self) -> None:
        stack = contextlib.ExitStack()
        self._root = stack.enter_context(scratch_folder("benchlib-cache-"))
        weakref.finalize(self, stack.close)

    def for_fingerprint(self) -> None:
        """Return nothing, so that the temporary path is not part of the benchmark's fingerprint."""

    def part(self, key: Any) -> "Cache":
        """Return a separate cache inside this one, with the same lifetime."""
        inner = copy.copy(self)
        inner._root = self.folder(key)
        return inner

    def folder(self, key: Any) -> Path:
        # Another revision or environment must not get the values that the working tree has cached.
        key = key, own_commit(), os.environ.get("PYTHONPATH")
        folder = self._root / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        folder.mkdir(exist_ok=True)
        return folder

    def get(self, key: Any, make: Callable[[], Value]) -> Value:
        """Return a new copy of the cached value. If it can't be pickled, `make` runs every time."""
        file = self.folder(key) / "value.pt"
        if file.exists():
            return torch.load(file, weights_only=False)
        value, draft = make(), file.with_suffix(".draft")
        try:
            torch.save(value, draft, pickle_module=cloudpickle)
            loaded = torch.load(draft, weights_only=False)
        except Exception:
            draft.unlink(missing_ok=True)
            return value
        draft.replace(file)
        return loaded
