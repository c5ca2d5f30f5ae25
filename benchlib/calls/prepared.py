"""A case that has been set up in this process."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from benchlib.calls.draws import Draw
from benchlib.calls.feed import Feed
from benchlib.calls.stopwatch import Clock, Stopwatch
from benchlib.calls.user_data import read_data
from benchlib.machine import compiling
from benchlib.machine.global_state import seed_everything
from benchlib.spec.workload import Check, Workload, as_workload
from benchlib.values.contents import Contents, is_array


class Feeding(NamedTuple):
    """How a case that has `inputs` gets them."""

    first: int = 0  # the input of the first call, and of the checks
    changed: Collection[int] = ()  # the arguments that any variant changes, so all restore them


class PreparedCase:
    """A workload on its stopwatch, with its feed of inputs if it has any."""

    def __init__(
        self,
        setup: Callable[[], Any],
        new_stopwatch: Callable[[Workload, Feed | None], Stopwatch],
        seed: int,
        inputs_seed: int,
        feeding: Feeding,
        own_check: Check | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.seed = seed
        self.own_check = own_check
        self.feed: Feed | None = None
        self.is_checked = True  # if not, `Workload.output` is spared
        self.finds_changes = False  # whether `call` looks for arguments that it has changed
        # By number, the inputs of `call_on_new_input`: each one's name, and the call's time.
        self.new_inputs: dict[int, tuple[str, float | None]] = {}
        start = clock()
        seed_everything(seed)
        workload = as_workload(setup())
        if isinstance(workload.inputs, list):
            workload = replace(workload, inputs=read_data(workload.inputs, seed))
        if workload.inputs is not None and not isinstance(workload.inputs, list):
            self.feed = Feed(workload.inputs, inputs_seed, *feeding)
        self.watch = new_stopwatch(workload, self.feed)
        # Variants draw different amounts in their set-ups, yet must get the same dropout masks.
        seed_everything(seed + 1)
        self.setup_s = clock() - start

    @property
    def workload(self) -> Workload:
        return self.watch.workload

    def call(
        self,
        keep: Callable[[Any], Any] | None = None,
        draw: Draw | None = None,
        seed_offset: int = 1,
    ) -> tuple[float, Any]:
        """One call under a known seed, by default with the input and the seed of the first call.

        Returns its time, and what `keep` makes of the output to check.
        """
        if self.feed:
            draw = draw or self.feed.get(self.feed.first)
            if self.finds_changes:
                self.feed.watch(draw)

        def keep_checked_part(result: Any) -> Any:
            if self.feed and draw and self.finds_changes:
                self.feed.find_changes([draw])
            return keep and keep(self._checked_part(result, draw))

        seed_everything(self.seed + seed_offset)
        try:
            sample, output = self.watch.call(draw, keep_checked_part)
        except (AttributeError, TypeError) as error:
            if self.watch.calls == 1 and draw and self.feed and not self.feed.data:
                _add_hint(error, draw)
            raise
        return sum(sample), output

    def call_on_new_input(self, number: int, keep: Callable[[Any], Any] | None = None) -> Any:
        """Like `call`. It also records the time, unless the call has compiled."""
        assert self.feed is not None
        draw, compiled = self.feed.get(number), compiling.activity()
        seconds, output = self.call(keep, draw)
        self.new_inputs[number] = draw.name, seconds if compiling.activity() == compiled else None
        return output

    def _checked_part(self, result: Any, draw: Draw | None) -> Any:
        """A function that returns nothing, such as `kernel(out, x)`, writes into its arguments."""
        if self.workload.output and self.is_checked:
            return self.workload.output()
        if result is not None or not (draw and self.feed and self.feed.changed):
            return result
        changed = [value for i, value in enumerate(draw.values) if i in self.feed.changed]
        plain = [
            value if is_array(value) or isinstance(value, list) else Contents(value).arrays
            for value in changed
        ]
        return plain[0] if len(plain) == 1 else plain


def _add_hint(error: Exception, draw: Draw) -> None:
    """What `inputs` returns may have been meant as keywords, or as many inputs."""
    if len(draw.values) == 1 and isinstance(draw.values[0], Mapping | Iterator | DataLoader):
        hint = f"The {type(draw.values[0]).__name__} that `inputs` returns is its one argument."
        error.args = (
            f"{str(error).rstrip('.')}. {hint} Pass data itself as inputs, or return a tuple.",
        )
