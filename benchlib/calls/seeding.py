"""Calls an `inputs` function so that equal seeds give equal values, in every process."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchlib.machine.global_state import seed_everything
from benchlib.values.reach import reach

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


class SeededFunction:
    """It also seeds the function's own generators, whose state every fork would repeat."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        found = (each.value for each in reach(function))
        self._generators = [value for value in found if type(value) in _GENERATORS]

    def __call__(self, seed: int) -> Any:
        seed_everything(seed)
        undo = [_reseed(each, seed + number) for number, each in enumerate(self._generators, 1)]
        try:
            return self._function()
        finally:
            for step in reversed(undo):
                step()


def _reseed(generator: Any, seed: int) -> Callable[[], Any]:
    """Returns the step that undoes it."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        old, bits.state = bits.state, type(bits)(seed).state
        return lambda: setattr(bits, "state", old)
    if isinstance(generator, random.Random):
        state = generator.getstate()
        generator.seed(seed)
        return lambda: generator.setstate(state)
    before = generator.get_state()
    (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)
    return lambda: generator.set_state(before)
