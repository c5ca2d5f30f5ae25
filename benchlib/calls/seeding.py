"""Calls an `inputs` function so that equal seeds give equal values, in every process."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchlib.machine.global_state import seed_everything
from benchlib.values.reach import reach
from benchlib.values.saved_state import GENERATORS, generator_state, set_generator_state


class SeededFunction:
    """Calls a function with seeded random generators.

    Generators that the function holds are seeded too. Otherwise each new fork would start from
    the same state, and draw the same inputs again.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self.held = [found.value for found in reach(function)]
        self._generators = [value for value in self.held if type(value) in GENERATORS]

    def __call__(self, seed: int) -> Any:
        seed_everything(seed)
        with contextlib.ExitStack() as stack:
            for number, generator in enumerate(self._generators, 1):
                stack.callback(set_generator_state, generator, generator_state(generator))
                _reseed(generator, seed + number)
            return self._function()


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        set_generator_state(generator, type(generator.bit_generator)(seed).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
