"""Looks for signs that a workload answers from a cache. Its outputs can be right all the same."""

import contextlib
import gc
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from benchlib.timing.sampling.prepared import PreparedCase
from benchlib.timing.spec.records import SUSPICIOUS_CACHE_FACTOR
from benchlib.timing.values.contents import Array, Contents, copy_of, is_array, overwrite
from benchlib.timing.values.leaves import leaves

# The best of this many times is seldom a disturbed one.
_MAX_PAIRS = 6
# If nothing looks suspicious, the test stops after two pairs, or after one that took this long.
_SLOW_PAIR_S = 0.1
# The output checks use smaller offsets, and a cache may still hold their values.
_FIRST_SEED_OFFSET = 10


class ValueTimes(NamedTuple):
    new_s: float  # of a call on values that the workload has never seen
    repeated_s: float  # of the next call on the same values


def time_new_values(case: PreparedCase, changes_inputs: bool) -> ValueTimes | None:
    """A cache that compares contents shows only as a difference between these two times."""
    assert case.inputs is not None
    pairs, start = [], time.perf_counter()
    for seed in range(case.seed + _FIRST_SEED_OFFSET, case.seed + _FIRST_SEED_OFFSET + _MAX_PAIRS):
        try:
            arguments = _touched(case.inputs.make(seed))
            if time.perf_counter() - start < _SLOW_PAIR_S:
                case.watch.call()  # making the inputs has left the code and the threads cold
            new_s = case.call_on(arguments)[0]
            if changes_inputs:
                arguments = _touched(case.inputs.make(seed))
            pairs.append(ValueTimes(new_s, case.call_on(arguments)[0]))
        except Exception:  # new values need not suit the function
            continue
        best = ValueTimes(*map(min, zip(*pairs, strict=True)))
        has_enough = len(pairs) > 1 or time.perf_counter() - start > _SLOW_PAIR_S
        if has_enough and best.new_s < SUSPICIOUS_CACHE_FACTOR * best.repeated_s:
            break
    return best if pairs else None


def _touched(arguments: list[Any]) -> list[Any]:
    """Reads every value once, so that the first call meets no extra page faults."""
    Contents(arguments)
    return arguments


def existing_tensors() -> set[int]:
    """The ids of the tensors in this process, apart from those that imports have made."""
    return {id(value) for value in gc.get_objects() if issubclass(type(value), torch.Tensor)}


class _OperatorLog(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.has_computed = False
        self.copied: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("clone", "detach") and args:
            self.copied.append(args[0])
        elif _arrays(result) or getattr(func, "__name__", "") == "__setitem__":
            self.has_computed = True
        return result


def _arrays(output: Any) -> list[Array]:
    return [leaf for _, leaf in leaves(output) if is_array(leaf)]


def returns_old_result(case: PreparedCase, tensors_from_setup: set[int]) -> bool:
    """Whether a call runs no operator, and returns or copies a result that it does not write.

    Code outside torch may fill a buffer of its own and return that. So the old result is
    overwritten, and counts only if the next call leaves it so.
    """
    earlier = case.call()
    with _OperatorLog() as log:
        later = case.watch.call()[1]
    later = case.checked_part(later)
    if log.has_computed:
        return False
    if not _arrays(later):
        return later is earlier and later is not None
    inputs = Contents(case.inputs.arguments).arrays if case.inputs else []
    earlier_ids = set(map(id, _arrays(earlier))) - set(map(id, inputs))
    old = [array for array in _arrays(later) if id(array) in earlier_ids]
    old += [tensor for tensor in log.copied if id(tensor) not in tensors_from_setup]
    with _overwritten(old) as before:
        case.call()
        return bool(old) and before.equals(Contents(old)) and _is_still_returned(case, old)


def _is_still_returned(case: PreparedCase, old: list[Array]) -> bool:
    """A temporary tensor that was copied in one call has no effect on the next."""
    returned = _arrays(case.call())
    return any(
        Contents(a).equals(Contents(copy_of(b))) for a in map(copy_of, returned) for b in old
    )


@contextlib.contextmanager
def _overwritten(arrays: list[Array]) -> Iterator[Contents]:
    originals = [copy_of(array) for array in arrays]
    try:
        for array in arrays:
            # Activations and sorting would both change these. Integers, maybe indices, get 0.
            ramp = -0.5 - np.arange(int(np.prod(array.shape))).reshape(array.shape)
            if isinstance(array, np.ndarray):
                overwrite(array, (ramp * (array.dtype.kind == "f")).astype(array.dtype))
            else:
                overwrite(array, torch.as_tensor(ramp * array.is_floating_point()))
        yield Contents(arrays)
    finally:
        for array, original in zip(arrays, originals, strict=True):
            overwrite(array, original)
