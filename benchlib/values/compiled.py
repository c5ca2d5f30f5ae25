"""Detects a workload that uses torch.compile, which would also compile code that watches it."""

import types
from typing import Any

from benchlib.machine import compiling
from benchlib.values.reach import reach


def runs_compiled_code(workload: Any, before_set_up: compiling.Activity) -> bool:
    """Return whether the workload uses code compiled since its set-up began, or earlier."""
    if compiling.activity().since(before_set_up).frames:
        return True
    if not before_set_up.frames:
        return False
    values = (found.value for found in reach(workload))
    functions = (value for value in values if type(value) is types.FunctionType)
    return any("_torchdynamo_orig_callable" in vars(function) for function in functions)
