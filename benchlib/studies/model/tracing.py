"""Finds out whether a trace would freeze a decision that depends on the inputs' values."""

import traceback
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from benchlib.errors import Unsupported
from benchlib.studies.model.back_ends import Flat, tensors_in

# These turn a tensor's values into Python values.
_TO_PYTHON = {
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__complex__",
    "__array__",
    "__contains__",
    "item",
    "tolist",
    "numpy",
    "equal",
    "allclose",
    "is_nonzero",
}
# These depend only on a tensor's shape, which the recipe checks.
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
# These return a tensor whose shape depends on the values of their arguments.
_SELECTING = {"nonzero", "masked_select", "unique", "unique_consecutive", "argwhere", "bincount"}


class _ValueWatch(TorchFunctionMode):
    """Tracks the tensors derived from the inputs, and records where Python first reads one."""

    def __init__(self, inputs: tuple[torch.Tensor, ...]) -> None:
        super().__init__()
        self.source_line = ""
        self._derived = {id(tensor): tensor for tensor in inputs}
        self._shapes_vary = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        used = [leaf for leaf in tree_leaves((args, kwargs)) if id(leaf) in self._derived]
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property, such as `shape`
            name = getattr(func.__self__, "__name__", "")
        if not used:
            return result
        if name in _TO_PYTHON or (name == "__len__" and self._shapes_vary):
            self.source_line = self.source_line or _users_line()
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
    """Return the innermost line on the stack that is neither in torch nor in this file."""
    torch_folder = Path(torch.__file__).parent
    frame = next(
        frame
        for frame in reversed(traceback.extract_stack())
        if frame.filename != __file__ and torch_folder not in Path(frame.filename).parents
    )
    return f"{Path(frame.filename).name}, line {frame.lineno}"


class _Watched(Flat):
    watch: _ValueWatch

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self.watch = _ValueWatch(tensors)
        with self.watch:
            return super().forward(*tensors)


def require_no_branch_on_values(model: Any, example_inputs: Any) -> None:
    """Raise Unsupported if the model's Python code reads the values of its inputs.

    The check runs under `torch.jit.trace`, since libraries skip their own such branches there.
    """
    flat = _Watched(model, example_inputs).eval()
    with torch.no_grad():
        torch.jit.trace(flat, tensors_in(example_inputs), check_trace=False)
    if flat.watch.source_line:
        raise Unsupported(
            f"The model's Python code reads its inputs' values ({flat.watch.source_line}), so a "
            "trace could be wrong for other inputs. Try: -p changes compile"
        )
