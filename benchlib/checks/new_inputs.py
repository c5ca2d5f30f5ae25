"""Handles `inputs` in a pilot: tests whether they vary, and calls the workload on many of them."""

import itertools
import time
from collections.abc import Iterator
from statistics import fmean, median

from benchlib.calls.durations import rounded
from benchlib.calls.feed import Feed, pool_size
from benchlib.calls.prepared import PreparedCase
from benchlib.results.records import DataUse, InputUse
from benchlib.values.contents import Contents

# Inputs count as constant if the first draws are all equal. At most this many are compared.
_MAX_COMPARED_DRAWS = 32
# Drawn inputs are checked for this share of `seconds`, or for all of it if their sizes vary.
_CHECKED_SHARE = 0.02
_MAX_CHECKED_DRAWS = 16
# The user's data is checked for this many times `seconds`, and only what is checked is timed.
DATA_SECONDS_FACTOR = 5
_MIN_CHECKED_ITEMS = 8
# The first numbers of the unseen inputs and of the checked inputs. No pool's numbers get this high.
_FIRST_UNSEEN = 1 << 20
_FIRST_CHECKED = 2 << 20


def begin_watching(case: PreparedCase, feed: Feed) -> InputUse:
    """Fill the feed's pool and test whether the inputs vary. This runs before the first call."""
    first = feed.get(feed.first)
    use = InputUse()
    feed.watch(first)
    case.finds_changes = True
    if feed.data is None:
        contents = Contents(first.values)
        second = feed.make(1)
        pool = feed.keep(range(pool_size(feed.draw_times[-1], feed.largest_bytes)))
        # Two draws may be equal by chance, so a third is made even if the pool has no room for it.
        further = pool[2:_MAX_COMPARED_DRAWS] or map(feed.make, [2])
        draws = itertools.chain([second], further)
        use.vary = contents.hides_values or not all(
            contents.equals(Contents(draw.values)) for draw in draws
        )
    else:
        feed.watches_data = True
        use.vary = len(feed.data.items) > 1
        # The other half stays unseen, to test for a cache.
        feed.keep(range((len(feed.data.items) + 1) // 2))
    return use


def unseen_numbers(feed: Feed) -> Iterator[int]:
    if feed.data is None:
        return itertools.count(_FIRST_UNSEEN)
    return iter(range(len(feed.pool), len(feed.data.items)))


def numbers_to_check(feed: Feed, seconds: float) -> Iterator[int]:
    """Yield the numbers of the inputs to check, until the time for checking is up."""
    if feed.data is None:
        numbers = range(_FIRST_CHECKED, _FIRST_CHECKED + _MAX_CHECKED_DRAWS)
        min_count = 1
        if len(feed.sizes) <= 1:
            seconds *= _CHECKED_SHARE
    else:
        numbers = range(len(feed.data.items))
        min_count = _MIN_CHECKED_ITEMS
        seconds *= DATA_SECONDS_FACTOR
    deadline = time.perf_counter() + seconds
    for count, number in enumerate(numbers):
        if count >= min_count and time.perf_counter() > deadline:
            return
        yield number


def sum_up(use: InputUse, case: PreparedCase, feed: Feed, seconds: float) -> None:
    """Record the sizes and the times of the inputs in `use`, after the checks.

    If the checks have made no calls on new inputs, this function makes them.
    """
    if use.vary and not case.new_inputs:
        for number in numbers_to_check(feed, seconds):
            case.call_on_new_input(number)
    timed = [(name, call_s) for name, call_s in case.new_inputs.values() if call_s is not None]
    use.call_s = fmean(call_s for _, call_s in timed) if timed else 0.0
    use.sizes_vary = len(feed.sizes) > 1
    use.size_bytes = feed.largest_bytes
    use.draw_s = median(feed.draw_times)
    use.prepare_s = feed.prepare_s / max(1, feed.prepared_count)
    if data := feed.data:
        times = {name: rounded(call_s) for name, call_s in timed}
        checked = max(1, len(case.new_inputs))
        use.data = DataUse(checked=checked, read=data.read, total=data.total, seconds=times)
