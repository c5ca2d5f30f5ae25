"""Finds the precision in which a call computes, which may be less than that of its output."""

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
# The derivatives of these operators jump.
_KINKS = re.compile(r"relu|threshold|^hard|clamp|^abs|max_pool|^a?(max|min)|topk|sort|^[gl][te]$")


class _RoundingWatch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[str] = Counter()  # by the type to which they round
        self.has_kinks = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made: Any = next(iter(tree_leaves(result)), None)
        name = func.overloadpacket.__name__
        self.has_kinks |= bool(_KINKS.search(name)) and any(map(_is_float, args))
        # A view, a mask and a new buffer have rounded nothing.
        is_computed = not (func.is_view or name.endswith("_like") or name.startswith("new_"))
        if is_computed and _is_float(made) and any(map(_is_float, tree_leaves(args))):
            self.operators[_rounds_to(made, product_kind(name))] += 1
        return result


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _rounds_to(result: torch.Tensor, product: str | None) -> str:
    """oneDNN may be allowed to compute a float32 product in 16 bits."""
    if product and result.is_cpu and result.dtype == torch.float32:
        allowed = getattr(getattr(torch.backends.mkldnn, product, None), "fp32_precision", "")
        if allowed == "bf16" and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return "bfloat16"
    return str(result.dtype).removeprefix("torch.")


def watch_arithmetic(call: Callable[[], Any], is_compiled: bool, tf32: bool) -> Arithmetic:
    """Makes one call. Compiled code runs eagerly meanwhile, which takes torch 2.6."""
    watch = _RoundingWatch()
    can_run_eagerly = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    if can_run_eagerly or not is_compiled:
        stance = torch.compiler.set_stance("force_eager") if can_run_eagerly else None
        # An operator that can't be watched must not fail an honest workload.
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
