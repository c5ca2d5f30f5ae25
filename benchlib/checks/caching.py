"""Detects a workload that is faster on inputs it has seen before.

The rounds of such a workload never repeat an input.
"""

import contextlib
import gc
import itertools
import pickle
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from benchlib.calls.durations import LONG_CALL_S
from benchlib.calls.prepared import PreparedCase
from benchlib.results.records import CACHE_FACTOR, PARTIAL_CACHE_FACTOR
from benchlib.spec.workload import Statement, Workload
from benchlib.values.contents import HUGE_BYTES, Array, Contents, copy_of, is_array, overwrite
from benchlib.values.leaves import leaves
from benchlib.values.reach import parts_of, reach

# The shortest of this many timings is rarely disturbed by other work.
_MAX_PAIRS = 6
# If nothing looks suspicious, the test stops after two pairs, or after one that took this long.
_SLOW_PAIR_S = 2 * LONG_CALL_S


class ValueTimes(NamedTuple):
    new_s: float  # the time of a call on values that the workload has never seen
    repeated_s: float  # the time of the next call on the same values


def time_new_values(
    case: PreparedCase, unseen: Iterable[int], call_s: float, has_state: bool
) -> ValueTimes | None:
    """Time calls on new values and on repeated values. Return None if no input is unseen.

    A cache that compares the contents of its inputs shows only as a difference between these two
    times.
    """
    factor = PARTIAL_CACHE_FACTOR if has_state else CACHE_FACTOR
    pairs: list[ValueTimes] = []
    start = time.perf_counter()
    for number in itertools.islice(unseen, _MAX_PAIRS):
        pairs.append(_time_twice(case, number, call_s))
        best = ValueTimes(min(p.new_s for p in pairs), min(p.repeated_s for p in pairs))
        has_enough = len(pairs) > 1 or time.perf_counter() - start > _SLOW_PAIR_S
        if has_enough and best.new_s < factor * best.repeated_s:
            break
    return best if pairs else None


def _time_twice(case: PreparedCase, number: int, call_s: float) -> ValueTimes:
    """Time two calls on equal values.

    Each call gets its own new arrays, so only a cache can make the second call faster.
    """
    assert case.feed is not None
    draws = [case.feed.copy_of(number)]
    if draws[0].size_bytes <= HUGE_BYTES:  # hold only one huge input at a time
        draws.append(case.feed.copy_of(number))
    if call_s < LONG_CALL_S:
        case.call()  # warm up the code and the threads again after making the inputs
    new_s = case.call(draw=draws.pop(0))[0]
    second = draws.pop() if draws else case.feed.copy_of(number)
    return ValueTimes(new_s, case.call(draw=second)[0])


def values_at_hand(workload: Workload, arguments: Iterable[Any]) -> list[Any]:
    """Return the call's arguments and its own variables.

    If a call returns one of these objects, that is not a sign of a cache.
    """
    if isinstance(workload, Statement):
        variables = list(workload.variables.values())
    else:
        variables = []
        if type(workload.call) is types.FunctionType:
            for part in parts_of(workload.call):
                variables += parts_of(part) if type(part) is types.CellType else [part]
    plain = [*arguments, *(value for value in variables if not callable(value))]
    # The items of containers are included, because a search returns one of them. Arrays in
    # containers are not, because they may be cached results.
    return [
        *plain,
        *(part for found in reach(*plain) for part in found.parts if not is_array(part)),
    ]


def existing_tensors() -> set[int]:
    """Return the ids of the tensors in this process, except those created by imports."""
    return {id(value) for value in gc.get_objects() if issubclass(type(value), torch.Tensor)}


class _OperatorLog(TorchFunctionMode):
    """Records which tensors a call computes, and which ones it only copies."""

    def __init__(self) -> None:
        super().__init__()
        self.computed: list[Array] = []
        self.sources: dict[int, torch.Tensor] = {}  # the original, by the id of its copy
        self._copies: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("clone", "detach") and args:
            self._copies.append(result)  # keeping the copy alive keeps its id unique
            self.sources[id(result)] = self.sources.get(id(args[0]), args[0])
        else:
            is_in_place = result is None and args  # such as `x[i] = y`
            self.computed += _arrays(args[0] if is_in_place else result)
        return result


def _arrays(output: Any) -> list[Array]:
    return [leaf for _, leaf in leaves(output) if is_array(leaf)]


def returns_old_result(
    case: PreparedCase, at_hand: list[Any], tensors_from_setup: set[int]
) -> bool:
    """Return whether a call only returns or copies the result of an earlier call.

    Code outside torch may fill a buffer of its own and return it every time. To rule that out, the
    old result is overwritten, and it counts as cached only if the next call does not fill it again.
    """
    log = _OperatorLog()
    earlier = _output_of(case)
    with log:
        later = _output_of(case)
    exempt = set(map(id, [*at_hand, *log.computed]))
    if case.watch.workload.output is not None:  # the set-up may have computed it for the check
        exempt |= tensors_from_setup
    if not (arrays := _arrays(later)):
        return later is earlier and id(later) not in exempt and not _has_one_instance(later)
    old = []
    for array in arrays:
        source = log.sources.get(id(array), array)
        is_copy = source is not array and id(source) not in tensors_from_setup
        if exempt & {id(array), id(source)} or not (is_copy or _holds(earlier, array)):
            return False
        old.append(source)
    with _overwritten(old) as before:
        case.call()
        return before.equals(Contents(old)) and _is_still_returned(case, old)


def _output_of(case: PreparedCase) -> Any:
    return case.call(lambda output: output)[1]


def _holds(output: Any, array: Array) -> bool:
    return any(array is each for each in _arrays(output))


def _has_one_instance(value: Any) -> bool:
    """Return whether computing this value always gives the same object, as for small ints."""
    try:
        return pickle.loads(pickle.dumps(value)) is value
    except Exception:
        return False


def _is_still_returned(case: PreparedCase, old: list[Array]) -> bool:
    """Return whether the next call returns the values of one of the `old` arrays.

    It does not if they were temporary tensors that an earlier call has copied.
    """
    # Copies are compared, because they have no gradients and no gaps in their memory.
    returned = [Contents(copy_of(array)) for array in _arrays(_output_of(case))]
    old_contents = [Contents(copy_of(array)) for array in old]
    return any(one.equals(other) for one in returned for other in old_contents)


@contextlib.contextmanager
def _overwritten(arrays: list[Array]) -> Iterator[Contents]:
    """Fill the arrays with unlikely values within the block, and yield those contents."""
    originals = [copy_of(array) for array in arrays]
    try:
        for array in arrays:
            # An activation or a sort would change these negative, descending values. Integer arrays
            # may hold indices, so they are filled with 0.
            ramp = -0.5 - np.arange(int(np.prod(array.shape))).reshape(array.shape)
            if isinstance(array, np.ndarray):
                np.copyto(array, ramp if array.dtype.kind == "f" else 0, casting="unsafe")
            else:
                overwrite(array, torch.as_tensor(ramp if array.is_floating_point() else 0))
        yield Contents(arrays)
    finally:
        for array, original in zip(arrays, originals, strict=True):
            overwrite(array, original)
