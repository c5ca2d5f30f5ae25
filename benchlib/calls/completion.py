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
_MAX_INSPECTED_ITEMS = 1000

# A coroutine may return a future, which returns a generator. Deeper nesting than this is an error.
_MAX_NESTING = 8

# A completer does the work that a result has deferred, and returns the value. It may also take a
# timeout.
Completer = Callable[..., Any]


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """Return this process's event loop for finishing awaitable results.

    All calls share one loop, because creating a loop takes longer than many calls do. `process` is
    the cache's key, so that a fork gets a loop of its own.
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
            f"The returned {type(iterator).__name__} has no end after {len(items):,} items. "
            "Return a finite number of items, for example with itertools.islice."
        )
    return items


def completer_for(result: Any) -> Completer | None:
    """Return a function that finishes a lazy result, or None if the result is not lazy."""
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
    """Return whether the value is an array that may still be computing, such as a JAX array."""
    return hasattr(type(value), "block_until_ready")


def wait_for_arrays(result: Any) -> Any:
    for _, leaf in leaves(result):
        if _is_asynchronous(leaf):
            leaf.block_until_ready()
    return result


def finish(result: Any, timeout: float | None) -> tuple[Any, list[Completer]]:
    """Finish a result. Return its value, and the completers that finish similar results."""
    steps: list[Completer] = []
    while complete := completer_for(result):
        if len(steps) == _MAX_NESTING:
            raise TypeError(
                f"Finishing the returned {type(result).__name__} gives another lazy result each "
                "time. Finish the work within the call."
            )
        result = complete(result, timeout)
        steps.append(complete)
    return result, steps


def holds_asynchronous_arrays(result: Any) -> bool:
    return any(_is_asynchronous(leaf) for _, leaf in leaves(result))


def require_finished(result: Any) -> None:
    """Raise TypeError if any part of a result may do its work only when it is accessed."""
    if container := _find_lazy_container(result):
        raise TypeError(
            f"The output holds a {container}, which computes its items when they are accessed, "
            "after the clock is read. Return a plain dict, list or tuple."
        )
    for path, leaf in leaves(result):
        is_iterator = isinstance(leaf, Iterator | AsyncIterator) and not isinstance(leaf, io.IOBase)
        # A lazy query without `collect`, such as a DuckDB relation.
        is_query = hasattr(type(leaf), "explain") and hasattr(type(leaf), "__arrow_c_stream__")
        if is_iterator or is_query or completer_for(leaf) or _is_lazy_tensor(leaf):
            raise TypeError(
                f"The {path} is a {type(leaf).__name__}, which may do its work after the clock is "
                "read. Finish it within the call, and return plain tensors or a list."
            )


def _find_lazy_container(value: Any) -> str | None:
    """Return the type name of a container that creates its arrays on access, or None."""
    if type(value) in (dict, list, tuple):
        items = value.values() if isinstance(value, dict) else value
        for item in itertools.islice(items, _MAX_INSPECTED_ITEMS):
            if container := _find_lazy_container(item):
                return container
        return None
    if not (isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value)):
        return None
    held = _held_objects(value)
    for _, leaf in leaves(value):
        base = leaf._base if isinstance(leaf, torch.Tensor) else getattr(leaf, "base", None)
        if is_array(leaf) and id(leaf) not in held and (base is None or id(base) not in held):
            return type(value).__name__
    return None


def _held_objects(value: Any) -> dict[int, Any]:
    """Return all objects that a value refers to, by id, without running any of its methods."""
    held, waiting = {}, [value]
    while waiting:
        item = waiting.pop()
        if id(item) not in held:
            held[id(item)] = item
            if isinstance(item, types.FunctionType):
                waiting += item.__closure__ or ()
            elif not (is_array(item) or isinstance(item, type | types.ModuleType)):
                waiting += gc.get_referents(item)
    return held


def _is_lazy_tensor(value: Any) -> bool:
    """Return whether the value is a tensor subclass whose memory may not hold its values yet."""
    kind = type(value)
    if not isinstance(value, torch.Tensor) or kind in (torch.Tensor, torch.nn.Parameter):
        return False
    if kind.__module__.startswith("torch"):  # torch's own libraries, torchvision among them
        return kind.__name__ == "AsyncCollectiveTensor"
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return True  # it may have no memory of its own, so it cannot be checked
    stored = Contents(_as_plain_tensor(value).clone())
    return not stored.equals(Contents(_as_plain_tensor(value.detach().clone())))


def _as_plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor)
