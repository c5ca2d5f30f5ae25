"""Keeps what is slow to make, so that all rounds pay for it once."""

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
    """A temporary folder that ends with this object or its process. Forks share it."""

    def __init__(self) -> None:
        stack = contextlib.ExitStack()
        self._root = stack.enter_context(scratch_folder())
        weakref.finalize(self, stack.close)

    def for_fingerprint(self) -> None:
        """Its path must not count as a part of the benchmark."""

    def part(self, key: Any) -> "Cache":
        """A cache of its own inside this one, which lasts as long."""
        inner = copy.copy(self)
        inner._root = self.folder(key)
        return inner

    def folder(self, key: Any) -> Path:
        # A side with its own code must not get what the working tree has made.
        key = key, own_commit(), os.environ.get("PYTHONPATH")
        folder = self._root / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        folder.mkdir(exist_ok=True)
        return folder

    def get(self, key: Any, make: Callable[[], Value]) -> Value:
        """A new copy of the value. One that can't be pickled is made again each time."""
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
