"""What a pilot does with `inputs`: it sees whether they vary, and calls the workload on many."""

import itertools
import time
from collections.abc import Iterator
from statistics import fmean, median

from benchlib.calls.durations import rounded
from benchlib.calls.feed import Feed, pool_size
from benchlib.calls.prepared import PreparedCase
from benchlib.results.records import DataUse, InputUse
from benchlib.values.contents import Contents

# Inputs count as constant if up to this many are equal.
_MAX_LOOKS = 32
# A function's inputs are checked for this share of `seconds`, or all of it if their sizes vary.
_CHECKED_SHARE = 0.02
_MAX_CHECKED_DRAWS = 16
# The user's data is checked for this many times `seconds`, and only what is checked is timed.
DATA_SECONDS_FACTOR = 5
_MIN_CHECKED_ITEMS = 8
# No pool reaches these numbers.
_UNSEEN = 1 << 20
_CHECKED = 2 << 20


def begin_watching(case: PreparedCase, feed: Feed) -> InputUse:
    """Before the first call: fills the feed's pool, and sees whether the inputs vary."""
    first, use = feed.get(feed.first), InputUse()
    feed.watch(first)
    case.finds_changes = True
    if feed.data is None:
        contents, second = Contents(first.values), feed.make(1)
        pool = feed.keep(range(pool_size(feed.draw_times[-1], feed.largest_bytes)))
        # Two equal draws may be chance, so one more is made even if the pool has no room for it.
        draws = itertools.chain([second], pool[2:_MAX_LOOKS] or map(feed.make, [2]))
        use.vary = contents.hides_values or not all(
            contents.equals(Contents(draw.values)) for draw in draws
        )
    else:
        feed.watches_data, use.vary = True, len(feed.data.items) > 1
        # The other half stays unseen, to test for a cache.
        feed.keep(range((len(feed.data.items) + 1) // 2))
    return use


def unseen_numbers(feed: Feed) -> Iterator[int]:
    if feed.data is None:
        return itertools.count(_UNSEEN)
    return iter(range(len(feed.pool), len(feed.data.items)))


def numbers_to_check(feed: Feed, seconds: float) -> Iterator[int]:
    """The inputs to check, for as long as the time lasts."""
    if feed.data is None:
        numbers, least = range(_CHECKED, _CHECKED + _MAX_CHECKED_DRAWS), 1
        seconds *= 1 if len(feed.sizes) > 1 else _CHECKED_SHARE
    else:
        numbers, least = range(len(feed.data.items)), _MIN_CHECKED_ITEMS
        seconds *= DATA_SECONDS_FACTOR
    deadline = time.perf_counter() + seconds
    for count, number in enumerate(numbers):
        if count >= least and time.perf_counter() > deadline:
            return
        yield number


def sum_up(use: InputUse, case: PreparedCase, feed: Feed, seconds: float) -> None:
    """After the checks. If those have made no calls on new inputs, it makes them."""
    if use.vary and not case.new_inputs:
        for number in numbers_to_check(feed, seconds):
            case.call_on_new_input(number)
    times = {name: rounded(s) for name, s in case.new_inputs.values() if s is not None}
    use.call_s = fmean([s for _, s in case.new_inputs.values() if s is not None] or [0])
    use.sizes_vary, use.size_bytes = len(feed.sizes) > 1, feed.largest_bytes
    use.draw_s = median(feed.draw_times)
    use.prepare_s = feed.prepare_s / max(1, feed.prepared_count)
    if data := feed.data:
        checked = max(1, len(case.new_inputs))
        use.data = DataUse(checked=checked, read=data.read, total=data.total, seconds=times)
