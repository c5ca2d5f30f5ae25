"""Detects a workload that uses torch.compile.

Watching the operators of such a workload would make torch compile it again.
"""

import types
from typing import Any

from benchlib.machine import compiling
from benchlib.values.reach import reach


def runs_compiled_code(workload: Any, before_set_up: compiling.Activity) -> bool:
    """Return whether the workload uses compiled code."""
    if compiling.activity().since(before_set_up).frames:
        return True
    if not before_set_up.frames:
        return False
    # Something was compiled before the set-up, so look for a compiled function in the workload.
    values = (found.value for found in reach(workload))
    functions = (value for value in values if type(value) is types.FunctionType)
    return any("_torchdynamo_orig_callable" in vars(function) for function in functions)
