"""Makes sure that a call's work is finished when the clock is read."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import gc
import inspect
import io
import itertools
import os
import time
import types
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

import torch

from benchlib.values.contents import Contents, is_array
from benchlib.values.leaves import leaves

# A generator that gives more items than this is taken to be endless.
_MAX_ITEMS = 10_000_000
# The items of a long list are alike, so this many of them show whether they are lazy.
_MAX_LOOKS = 1000

# A coroutine may give a future, which gives a generator. Nothing honest is nested deeper than this.
_MAX_NESTING = 8

# It does the work that a result has put off, and gives its value. It may also take a timeout.
Completer = Callable[..., Any]


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """The event loop in which awaitable results are finished.

    One loop serves all of a process's calls, because making one takes longer than many a call.
    """
    return asyncio.new_event_loop()


def _await(awaitable: Any, timeout: float | None = None) -> Any:
    awaitable = awaitable if timeout is None else asyncio.wait_for(awaitable, timeout)
    return _event_loop(os.getpid()).run_until_complete(awaitable)


def _exhaust(iterator: Iterator[Any], timeout: float | None = None) -> list[Any]:
    limited: Iterator[Any] = itertools.islice(iterator, _MAX_ITEMS + 1)
    if timeout is not None:
        deadline = time.monotonic() + timeout
        limited = itertools.takewhile(lambda _: time.monotonic() < deadline, limited)
    items = list(limited)
    if len(items) > _MAX_ITEMS or (timeout is not None and time.monotonic() >= deadline):
        raise TypeError(
            f"The returned {type(iterator).__name__} has no end after {len(items):,} items."
        )
    return items


def completer_for(result: Any) -> Completer | None:
    """How to finish a result that has put its work off, or None if it needs nothing of the kind."""
    kind = type(result)
    if inspect.isawaitable(result):
        return _await
    if isinstance(result, concurrent.futures.Future):
        return concurrent.futures.Future.result
    if isinstance(result, torch._C.Future):
        return lambda future, timeout=None: future.wait()
    if isinstance(result, types.GeneratorType | map | filter):
        return _exhaust
    if hasattr(kind, "explain") and hasattr(kind, "collect"):  # a query, as polars' LazyFrame is
        return lambda query, timeout=None: query.collect()
    if hasattr(kind, "__dask_graph__"):
        return lambda graph, timeout=None: graph.compute()
    return None


def _is_asynchronous(value: Any) -> bool:
    """Whether it is an array that is still being computed when it is returned, as JAX's are."""
    return hasattr(type(value), "block_until_ready")


def wait_for_arrays(result: Any) -> Any:
    for _, leaf in leaves(result):
        if _is_asynchronous(leaf):
            leaf.block_until_ready()
    return result


def finish(result: Any, timeout: float | None) -> tuple[Any, list[Completer]]:
    """Finishes a result. Returns its value, and the steps that finish others like it."""
    steps: list[Completer] = []
    while complete := completer_for(result):
        if len(steps) == _MAX_NESTING:
            raise TypeError(f"Finishing the returned {type(result).__name__} gives another one.")
        result = complete(result, timeout)
        steps.append(complete)
    return result, steps


def holds_asynchronous_arrays(result: Any) -> bool:
    return any(_is_asynchronous(leaf) for _, leaf in leaves(result))


def require_finished(result: Any) -> None:
    """Raises TypeError if any part of a result may do its work only when it is looked at."""
    if container := _find_lazy_container(result):
        raise TypeError(
            f"The output holds a {container}, which computes its items when they are looked at, "
            "after the clock is read. Return a plain dict, list or tuple."
        )
    for path, leaf in leaves(result):
        is_iterator = isinstance(leaf, Iterator | AsyncIterator) and not isinstance(leaf, io.IOBase)
        is_query = hasattr(type(leaf), "explain") and hasattr(type(leaf), "__arrow_c_stream__")
        if is_iterator or is_query or completer_for(leaf) or _is_lazy_tensor(leaf):
            raise TypeError(
                f"The {path} is a {type(leaf).__name__}, which may do its work after the clock is "
                "read. Finish it within the call, and return plain tensors or a list."
            )


def _find_lazy_container(value: Any) -> str | None:
    """The type of a container that shows arrays which it did not hold before it was looked at."""
    if type(value) in (dict, list, tuple):
        items = value.values() if isinstance(value, dict) else value
        return next(
            filter(None, map(_find_lazy_container, itertools.islice(items, _MAX_LOOKS))), None
        )
    if not (isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value)):
        return None
    held = _held_objects(value)
    for _, leaf in leaves(value):
        base = leaf._base if isinstance(leaf, torch.Tensor) else getattr(leaf, "base", None)
        if is_array(leaf) and id(leaf) not in held and (base is None or id(base) not in held):
            return type(value).__name__
    return None


def _held_objects(value: Any) -> dict[int, Any]:
    """All that a value refers to, by id, found without running any of its methods."""
    held, waiting = {}, [value]
    while waiting:
        if id(item := waiting.pop()) not in held:
            held[id(item)] = item
            if isinstance(item, types.FunctionType):
                waiting += item.__closure__ or ()
            elif not (is_array(item) or isinstance(item, type | types.ModuleType)):
                waiting += gc.get_referents(item)
    return held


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
