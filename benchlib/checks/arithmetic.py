"""Finds the precision in which a call computes, which may be lower than that of its output."""

import contextlib
import re
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchlib.checks.operators import product_kind
from benchlib.results.records import Arithmetic

_PRECISIONS = ("bfloat16", "float16", "float32")  # the least precise first
# Operators with a kink, which is a point where the derivative jumps.
_KINKS = re.compile(r"relu|threshold|^hard|clamp|^abs|max_pool|^a?(max|min)|topk|sort|^[gl][te]$")


class _RoundingWatch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[str] = Counter()  # counts, by the dtype that they round to
        self.has_kinks = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first_output: Any = next(iter(tree_leaves(result)), None)
        name = func.overloadpacket.__name__
        self.has_kinks |= bool(_KINKS.search(name)) and any(map(_is_float, args))
        # Creating a view, a mask or a new buffer involves no rounding.
        is_computed = not (func.is_view or name.endswith("_like") or name.startswith("new_"))
        if is_computed and _is_float(first_output) and any(map(_is_float, tree_leaves(args))):
            self.operators[_rounds_to(first_output, product_kind(name))] += 1
        return result


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _rounds_to(result: torch.Tensor, product: str | None) -> str:
    """Return the name of the dtype to which an operator has rounded its result.

    That is usually the result's dtype, but oneDNN may be allowed to compute a float32 product in
    bfloat16.
    """
    if product and result.is_cpu and result.dtype == torch.float32:
        allowed = getattr(getattr(torch.backends.mkldnn, product, None), "fp32_precision", "")
        if allowed == "bf16" and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return "bfloat16"
    return str(result.dtype).removeprefix("torch.")


def watch_arithmetic(call: Callable[[], Any], is_compiled: bool, tf32: bool) -> Arithmetic:
    """Make one call, and return the precision in which its operators computed.

    Compiled code runs eagerly during this call. That needs torch 2.6, so on an older torch a
    compiled workload is not called.
    """
    watch = _RoundingWatch()
    can_run_eagerly = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    if can_run_eagerly or not is_compiled:
        stance = torch.compiler.set_stance("force_eager") if can_run_eagerly else None
        # An operator that can't be watched must not make a correct workload fail.
        with contextlib.suppress(Exception), stance or contextlib.nullcontext(), watch:
            call()
    counts = watch.operators
    dtype = next((name for name in _PRECISIONS if counts[name]), "")
    operators = counts["bfloat16"] + counts["float16"]
    return Arithmetic(dtype=dtype, operators=operators, tf32=tf32, has_kinks=watch.has_kinks)


def least_precise(one: Arithmetic, other: Arithmetic) -> Arithmetic:
    dtype = next((name for name in _PRECISIONS if name in (one.dtype, other.dtype)), "")
    operators = max(one.operators, other.operators)
    return Arithmetic(dtype=dtype, operators=operators, tf32=one.tf32 or other.tf32)
