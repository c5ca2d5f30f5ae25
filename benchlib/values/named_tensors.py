"""Finds the floating-point tensors of a workload, with the names by which the user knows them."""

import contextlib
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from benchlib.machine.libraries import is_users_file
from benchlib.values.contents import is_array
from benchlib.values.leaves import leaves
from benchlib.values.reach import MAX_SEARCHED_ITEMS, globals_of, reach

# torch.compile and activation checkpointing put these into the names of a module's parameters.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


class NamedTensor(NamedTuple):
    tensor: torch.Tensor
    label: str  # for messages, such as "x" or "model.fc.weight"
    name: str  # the same in all variants, such as "argument 1" or "fc.weight"


def is_float_tensor(value: Any) -> bool:
    is_tensor = issubclass(type(value), torch.Tensor) and is_array(value)
    return is_tensor and (value.is_floating_point() or value.is_complex())


def tensors_in(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the floating-point tensors in a value's containers and modules, with their paths."""
    for path, leaf in leaves(value, ""):
        if isinstance(leaf, nn.Module):
            for name, parameter in _parameters(leaf):
                yield f"{path}.{name}", parameter
        elif is_float_tensor(leaf):
            yield path, leaf


def argument_tensors(
    function: Callable[..., Any], values: list[Any], keywords: list[str]
) -> list[NamedTensor]:
    """Return the floating-point tensors among a call's arguments.

    `values` are all the arguments. The last ones are passed by name, and `keywords` are those
    names.
    """
    positions = [f"argument {n}" for n in range(1, len(values) - len(keywords) + 1)]
    known = _positional_parameters(function)[: len(positions)]
    labels = [*known, *positions[len(known) :], *keywords]
    return [
        NamedTensor(tensor, label + path, name + path)
        for value, label, name in zip(values, labels, [*positions, *keywords], strict=True)
        for path, tensor in tensors_in(value)
    ]


def held_tensors(roots: Iterable[Any]) -> list[NamedTensor]:
    """Return the parameters and other tensors that these functions or modules can reach."""
    values = [found.value for found in reach(*roots)]
    variables = _variable_names(values)
    modules = [value for value in values if issubclass(type(value), nn.Module)]
    children = {id(child) for module in modules for child in module.children()}
    found: dict[int, NamedTensor] = {}
    for module in modules:
        if id(module) not in children:
            prefix = f"{variables[id(module)]}." if id(module) in variables else ""
            for name, parameter in _parameters(module):
                found.setdefault(id(parameter), NamedTensor(parameter, prefix + name, name))
    for tensor in filter(is_float_tensor, values):
        name = variables.get(id(tensor)) or describe_unnamed(tensor)
        found.setdefault(id(tensor), NamedTensor(tensor, name, name))
    return list(found.values())


def describe_unnamed(tensor: torch.Tensor) -> str:
    return "a nested tensor" if tensor.is_nested else f"a tensor of shape {tuple(tensor.shape)}"


def _parameters(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in module.named_parameters():
        if is_float_tensor(parameter):
            yield _WRAPPERS.sub("", name), parameter


def _positional_parameters(function: Callable[..., Any]) -> list[str]:
    if isinstance(function, nn.Module):
        function = getattr(function, "_orig_mod", function).forward
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a built-in with no signature
        return []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [each.name for each in parameters if each.kind in positional]


def _variable_names(values: list[Any]) -> dict[int, str]:
    """Return a name for each object by its id: a variable, or else a dict key or a list index."""
    names: dict[int, str] = {}
    for value in values:
        if type(value) is types.FunctionType:
            for name, held in _variables_of(value):
                names.setdefault(id(held), name)
    for value in values:
        if type(value) is functools.partial:
            value = value.keywords
        if type(value) is dict:
            for key, held in value.items():
                if isinstance(key, str):
                    names.setdefault(id(held), key)
        elif type(value) in (list, tuple) and id(value) in names:
            for index, held in enumerate(value[:MAX_SEARCHED_ITEMS]):
                names.setdefault(id(held), f"{names[id(value)]}[{index}]")
    return names


def _variables_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    if not is_users_file(code.co_filename):
        return
    for namespace, name in globals_of(function):
        yield name, namespace.get(name)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents
    parameters = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
