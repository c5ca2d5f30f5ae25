"""Tells whether a workload runs under torch.compile, which would also compile what watches it."""

import types
from typing import Any

from benchlib.machine import compiling
from benchlib.values.reach import reach


def runs_compiled_code(workload: Any, before_set_up: compiling.Activity) -> bool:
    """It may have been compiled since then, or earlier in the caller."""
    if compiling.activity().since(before_set_up).frames:
        return True
    values = (found.value for found in reach(workload)) if before_set_up.frames else ()
    functions = (value for value in values if type(value) is types.FunctionType)
    return any("_torchdynamo_orig_callable" in vars(function) for function in functions)
