"""A case that has been set up in this process."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from benchlib.timing.machine.global_state import seed_everything
from benchlib.timing.sampling.inputs import Inputs
from benchlib.timing.sampling.stopwatch import Stopwatch
from benchlib.timing.spec.workload import Application, Check, Workload, as_workload
from benchlib.timing.values.contents import Contents, is_array


class PreparedCase:
    """A workload on its stopwatch, with the inputs that `compare` made for it, if any."""

    def __init__(
        self,
        setup: Callable[[], Any],
        new_stopwatch: Callable[[Workload], Stopwatch],
        seed: int,
        own_check: Check | None = None,
    ) -> None:
        self.seed = seed
        self.own_check = own_check
        self.inputs: Inputs | None = None
        self._new_stopwatch = new_stopwatch
        start = time.perf_counter()
        seed_everything(seed)
        built = setup()
        if isinstance(built, Application):
            self._function, self.inputs = built.function, Inputs(built.make_inputs, seed)
            call = partial(self._function, *self.inputs.arguments)
            built = Workload(call, rtol=built.rtol, atol=built.atol)
        self.watch = new_stopwatch(as_workload(built))
        # Variants draw different amounts in their set-ups, yet must get the same dropout masks.
        seed_everything(seed + 1)
        self.setup_s = time.perf_counter() - start

    @property
    def workload(self) -> Workload:
        return self.watch.workload

    def restore_before_each_call(self, positions: Collection[int]) -> None:
        """From now on, every call gets those arguments as `Inputs.remember` found them."""
        if (inputs := self.inputs) is not None and positions:
            inputs.start_restoring(positions)
            function, calls = self._function, self.watch.calls
            self.watch = self._new_stopwatch(
                replace(
                    self.workload, call=lambda: function(*inputs.arguments), reset=inputs.restore
                )
            )
            self.watch.calls = calls

    def checked_part(self, result: Any) -> Any:
        """What to check after a call that returned `result`."""
        if self.inputs is not None:
            return self._or_changed_arguments(result, self.inputs.arguments)
        return self.workload.output() if self.workload.output else result

    def call(self, seed_offset: int = 1) -> Any:
        """One call under a known seed, by default that of the first call. Returns what to check."""
        seed_everything(self.seed + seed_offset)
        return self.checked_part(self.watch.call()[1])

    def call_on(self, arguments: list[Any]) -> tuple[float, Any]:
        """The time and the result of one call on other arguments. It needs `inputs`."""
        seed_everything(self.seed + 1)
        sample, result = self._new_stopwatch(Workload(partial(self._function, *arguments))).call()
        return sum(sample), self._or_changed_arguments(result, arguments)

    def _or_changed_arguments(self, result: Any, arguments: list[Any]) -> Any:
        """The result, or if that is None, the arguments that the call changes.

        A function that returns nothing, such as `kernel(out, x)`, writes into its arguments.
        """
        if result is not None or self.inputs is None or not self.inputs.restored:
            return result
        changed = [arguments[position] for position in self.inputs.restored]
        plain = [
            value if is_array(value) or isinstance(value, list) else Contents(value).arrays
            for value in changed
        ]
        return plain[0] if len(plain) == 1 else plain
