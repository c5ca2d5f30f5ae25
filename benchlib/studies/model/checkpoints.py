"""Reads the weights in a checkpoint, and runs none of its code."""

import pickle
import types
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchlib.errors import InputError
from benchlib.models.factories import as_input_error

# The usual keys for the weights. They take priority over other weights, such as a moving average.
_STATE_KEYS = (
    "state_dict",
    "model_state_dict",
    "model",
    "net",
    "model_state",
    "params",
    "weights",
    "module",
)
# Nested dicts are searched for weights to this depth.
_MAX_DEPTH = 3
_COMPILED = "_orig_mod."  # torch.compile adds this to the name of whatever it wraps
_TENSOR_BUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


class _Skipped:
    """Replaces any class or function that is not allowed, and ignores all its arguments."""

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on the returned object, so never return the real one.
        if (module, name) == ("collections", "OrderedDict"):
            return partial(OrderedDict)
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            return partial(getattr(torch._utils, name))
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return type(name, (_Skipped,), {})


def load_checkpoint(model: torch.nn.Module, path: Path) -> None:
    if not path.is_file():
        raise InputError(f"There is no checkpoint {path}.")
    with as_input_error(f"Can't read the checkpoint {path.name}"):
        state = _read(path)
    if isinstance(state, _Skipped | None):
        raise InputError(
            f"{path.name} is not a checkpoint of plain weights. "
            "Write one with torch.save(model.state_dict(), path)."
        )
    if not isinstance(state, Mapping):
        raise InputError(f"{path.name} holds a {type(state).__name__} instead of a state dict.")
    state = next((state[key] for key in _STATE_KEYS if _holds_tensors(state.get(key))), state)
    state = {key.replace(_COMPILED, ""): value for key, value in _flattened(state)}
    names = {name.replace(_COMPILED, ""): name for name in model.state_dict()}
    prefix = _find_prefix(state, names, path)
    own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    weights: Any = OrderedDict((names.get(key, key), value) for key, value in own.items())
    # Some modules, such as MNASNet, refuse weights without version metadata. It is added only to a
    # complete checkpoint, because BatchNorm fills in missing keys only if there is no version.
    if own.keys() >= names.keys():
        weights._metadata = getattr(model.state_dict(), "_metadata", None)
    with as_input_error(f"The checkpoint {path.name} does not fit the model"):
        model.load_state_dict(weights)


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and any(torch.is_tensor(v) for _, v in _flattened(value))


def _flattened(state: Mapping[Any, Any], depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Yield the entries of nested dicts, with their keys joined by dots like a wrapper's prefix."""
    for key, value in state.items():
        if isinstance(value, Mapping) and depth and not str(key).endswith("_extra_state"):
            yield from ((f"{key}.{inner}", leaf) for inner, leaf in _flattened(value, depth - 1))
        else:
            yield str(key), value


def _read(path: Path) -> Any:
    """Load the checkpoint without running its code. Return None if it is not a pickle."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # there are other objects beside the weights, such as arguments
        reader: Any = types.ModuleType("tensors_only")
        reader.Unpickler = _TensorsOnly
        reader.load = lambda file, **options: _TensorsOnly(file, **options).load()
    try:
        return torch.load(path, map_location="cpu", pickle_module=reader, weights_only=False)
    except pickle.UnpicklingError:
        return None


def _find_prefix(keys: Collection[str], names: Collection[str], path: Path) -> str:
    """Return the prefix that a wrapper such as DataParallel or Lightning has added to the keys."""
    counts: Counter[str] = Counter({"": 0})
    for key in keys:
        starts = [0, *(i + 1 for i, letter in enumerate(key) if letter == ".")]
        counts.update(key[:start] for start in starts if key[start:] in names)
    complete = [prefix for prefix, count in counts.items() if count == len(names)]
    if len(complete) > 1 and "" not in complete:
        raise InputError(
            f"{path.name} holds weights for this model under both {complete[0]!r} and "
            f"{complete[1]!r}. Save the state dict of the one that you mean."
        )
    return max(counts, key=counts.__getitem__)
