"""Lets the user's own function judge two outputs."""

from typing import Any

import numpy as np
import torch

from benchlib.checks.outputs import Agreement
from benchlib.spec.workload import Check

# The message of a failed assertion may print whole tensors.
_MAX_REASON_LENGTH = 300


def ask_own_check(check: Check, expected: Any, actual: Any) -> Agreement:
    try:
        agrees = check(expected, actual)
    except AssertionError as error:
        reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH]
        return Agreement(reason or "your check function raised an AssertionError", informative=True)
    if agrees is None:
        raise TypeError(
            "The check function must return True or False, not None. If it only makes assertions, "
            "as torch.testing.assert_close does, return True after them."
        )
    is_scalar = isinstance(agrees, torch.Tensor | np.ndarray) and agrees.ndim == 0
    if not isinstance(agrees.item() if is_scalar else agrees, bool | np.bool_):
        raise TypeError(f"The check function must return True or False, not {agrees!r:.60}.")
    return Agreement("" if agrees else "your check function rejects the output", informative=True)
