"""Detects which gradients a call writes, when the user's own code runs the backward pass."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import unserializable_hook

from benchlib.values.contents import version_of


class WrittenGradient(NamedTuple):
    tensor: torch.Tensor
    gradient: torch.Tensor | None  # None if the call has dropped it before it could be seen
    was_changed: bool = False  # after the backward pass, as by clipping or by some optimizers


class _State(NamedTuple):
    gradient: torch.Tensor | None
    version: int | None

    @classmethod
    def of(cls, gradient: torch.Tensor | None) -> "_State":
        return cls(gradient, None if gradient is None else version_of(gradient))

    def equals(self, other: "_State") -> bool:
        return self.gradient is other.gradient and self.version == other.version


class GradientWatch:
    """Watches one call. It uses hooks, so it also sees gradients that the call clears again."""

    def __init__(self, tensors: Iterable[torch.Tensor], replays_graphs: bool) -> None:
        """Record the tensors' gradients before the call.

        With `replays_graphs`, every existing gradient counts as written, because the writes of a
        replayed CUDA graph cannot be detected.
        """
        self._tensors = {id(t): t for t in tensors if t.is_leaf and not t.is_inference()}
        self._replays_graphs = replays_graphs
        self._before = {key: _State.of(tensor.grad) for key, tensor in self._tensors.items()}
        self._computed: set[int] = set()
        self._after_backward: dict[int, _State] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for tensor in self._tensors.values():
                if tensor.requires_grad:
                    self._add_hooks(tensor, stack)
            yield

    def written(self) -> list[WrittenGradient]:
        found = []
        for key, tensor in self._tensors.items():
            if not tensor.is_leaf:
                continue
            now = _State.of(tensor.grad)
            computed = self._after_backward.get(key)
            if computed:
                gradient = computed.gradient if now.gradient is None else now.gradient
                was_changed = not _State.of(gradient).equals(computed)
                found.append(WrittenGradient(tensor, gradient, was_changed))
            elif now.gradient is not None:  # the call may have written it without autograd
                before = self._before[key]
                if self._replays_graphs or now.gradient is not before.gradient:
                    found.append(WrittenGradient(tensor, now.gradient))
                elif now.version != before.version:
                    found.append(WrittenGradient(tensor, now.gradient, was_changed=True))
        return found

    def _add_hooks(self, tensor: torch.Tensor, stack: contextlib.ExitStack) -> None:
        key = id(tensor)

        def before_adding(gradient: torch.Tensor | None) -> None:
            """Zero the gradient that earlier calls have accumulated."""
            if gradient is None or key in self._computed:
                return
            self._computed.add(key)
            if tensor.grad is not None:
                tensor.grad.detach().zero_()
                self._before[key] = _State.of(tensor.grad)

        def after_adding(_: torch.Tensor) -> None:
            if key in self._computed:
                self._after_backward[key] = _State.of(tensor.grad)

        # Removing a hook leaves an empty table of hooks, which each later backward pass would read.
        for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if getattr(tensor, table) is None:
                stack.callback(_drop_if_empty, tensor, table)
        stack.enter_context(tensor.register_hook(_as_hook(before_adding)))
        stack.enter_context(tensor.register_post_accumulate_grad_hook(_as_hook(after_adding)))


def _drop_if_empty(tensor: torch.Tensor, table: str) -> None:
    if getattr(tensor, table) == {}:
        setattr(tensor, table, None)


def _as_hook(function: Callable[[torch.Tensor], None]) -> Any:
    """Wrap a hook so that torch.compile does not compile it and pickling ignores it."""
    if "torch._dynamo" in sys.modules:
        function = torch.compiler.disable(function)
    return unserializable_hook(function)
