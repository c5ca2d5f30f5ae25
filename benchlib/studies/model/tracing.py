"""Finds out whether a trace would freeze a decision that depends on the inputs' values."""

import traceback
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from benchlib.errors import Unsupported
from benchlib.studies.model.back_ends import Flat, tensors_in

_TO_PYTHON = {
    *("__bool__", "__int__", "__float__", "__index__", "__complex__", "__array__", "__contains__"),
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
}
# These tell only of a tensor's shape, which the recipe guards.
_OF_SHAPE = {
    "size",
    "shape",
    "numel",
    "dim",
    "__len__",
    "zeros_like",
    "ones_like",
    "new_zeros",
    "new_ones",
}
# The shapes of their results depend on values.
_SELECTING = {"nonzero", "masked_select", "unique", "unique_consecutive", "argwhere", "bincount"}


class _ValueWatch(TorchFunctionMode):
    """Follows the values of the inputs, and notes the first that becomes a Python value."""

    def __init__(self, inputs: tuple[torch.Tensor, ...]) -> None:
        super().__init__()
        self.place = ""
        self._derived = {id(tensor): tensor for tensor in inputs}
        self._shapes_vary = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        used = [leaf for leaf in tree_leaves((args, kwargs)) if id(leaf) in self._derived]
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if not used:
            return result
        if name in _TO_PYTHON or (name == "__len__" and self._shapes_vary):
            self.place = self.place or _users_line()
        is_masking = name == "__getitem__" and any(
            getattr(index, "dtype", None) == torch.bool for index in tree_leaves(args[1:])
        )
        self._shapes_vary |= (
            is_masking or name in _SELECTING or (name == "where" and len(args) == 1)
        )
        if name not in _OF_SHAPE or self._shapes_vary:
            written = args[:1] if name == "__setitem__" else result
            self._derived |= {id(tensor): tensor for tensor in tensors_in(written)}
        return result


def _users_line() -> str:
    frames = (f for f in traceback.extract_stack() if f.filename != __file__)
    frame = [f for f in frames if Path(torch.__file__).parent not in Path(f.filename).parents][-1]
    return f"{Path(frame.filename).name}, line {frame.lineno}"


class _Watched(Flat):
    watch: _ValueWatch

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self.watch = _ValueWatch(tensors)
        with self.watch:
            return super().forward(*tensors)


def require_no_branch_on_values(model: Any, example_inputs: Any) -> None:
    """It traces, since libraries skip their own such branches while they are traced."""
    flat = _Watched(model, example_inputs).eval()
    with torch.no_grad():
        torch.jit.trace(flat, tensors_in(example_inputs), check_trace=False)
    if flat.watch.place:
        raise Unsupported(
            f"The model's Python code reads its inputs' values ({flat.watch.place}), and a trace "
            "would freeze what follows from them. Try: -p changes compile"
        )
