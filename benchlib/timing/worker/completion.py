"""Makes sure that a call's work is finished when the clock is read."""

import asyncio
import concurrent.futures
import functools
import inspect
import io
import itertools
import types
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import torch

from benchlib.timing.worker.contents import Contents
from benchlib.timing.worker.leaves import leaves

# A generator that gives more items than this is taken to be endless.
_MAX_ITEMS = 10_000_000

Completer = Callable[[Any], Any]  # does the work that a result has put off, and gives its value


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves all calls, because making one takes longer than many a call."""
    return asyncio.new_event_loop()


def _await(awaitable: Any) -> Any:
    return _event_loop().run_until_complete(awaitable)


def _exhaust(iterator: Iterator[Any]) -> list[Any]:
    if len(items := list(itertools.islice(iterator, _MAX_ITEMS + 1))) > _MAX_ITEMS:
        raise TypeError(f"The returned {type(iterator).__name__} has over {_MAX_ITEMS:,} items.")
    return items


def completer_for(result: Any) -> Completer | None:
    """How to finish a result that has put its work off, or None if it needs nothing of the kind."""
    if inspect.isawaitable(result):
        return _await
    if isinstance(result, concurrent.futures.Future):
        return concurrent.futures.Future.result
    if isinstance(result, torch._C.Future):
        return lambda future: future.wait()
    if isinstance(result, types.GeneratorType | map | filter):
        return _exhaust
    if hasattr(type(result), "block_until_ready"):  # a JAX array
        return lambda array: array.block_until_ready()
    return None


def require_finished(result: Any) -> None:
    """Raises TypeError if any part of a result may do its work only when it is looked at."""
    for path, leaf in leaves(result):
        is_iterator = isinstance(leaf, Iterator | AsyncIterator) and not isinstance(leaf, io.IOBase)
        if is_iterator or completer_for(leaf) or _is_lazy_tensor(leaf):
            raise TypeError(
                f"The {path} is a {type(leaf).__name__}, which may do its work after the clock is "
                "read. Finish it within the call, and return plain tensors or a list."
            )


def _is_lazy_tensor(value: Any) -> bool:
    """A subclass is lazy if its own memory does not hold what it shows."""
    kind = type(value)
    if not isinstance(value, torch.Tensor) or kind in (torch.Tensor, torch.nn.Parameter):
        return False
    if kind.__module__.startswith("torch"):  # torch's own libraries, torchvision among them
        return kind.__name__ == "AsyncCollectiveTensor"
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return True  # it need have no memory of its own, so there is no telling
    stored = Contents(_as_plain_tensor(value).clone())
    return not stored.equals(Contents(_as_plain_tensor(value.detach().clone())))


def _as_plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor)
