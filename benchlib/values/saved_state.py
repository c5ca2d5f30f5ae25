"""Saves and restores the kinds of state that can be restored safely.

Those are the values of tensors and arrays, the state of modules and optimizers, random generators
and the user's variables. Any other object may keep its state in places that only its own library
knows, and restoring a part of that state would corrupt it.
"""

import collections
import contextlib
import copy
import operator
import pickle
import random
import types
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from benchlib.machine.libraries import is_users_file
from benchlib.values.contents import (
    COMPRESSED_LAYOUTS,
    Array,
    digest,
    is_array,
    is_dense,
    overwrite,
    stop_gradients,
    version_of,
)
from benchlib.values.reach import HOLDS_STATE, MAX_SEARCHED_ITEMS, Reached, globals_of

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque)
# This depth covers an optimizer's attributes, its state, one parameter's state, and lists in that.
_CONTAINER_DEPTH = 4
# A copy may stay on a GPU if it takes at most this share of the free memory there.
_SHARE_OF_FREE_GPU_MEMORY = 0.25
_UNBOUND = object()


class Saved(ABC):
    """One piece of state. `save` records it, and `restore` returns it to what was recorded."""

    def __init__(self, target: Any) -> None:
        self.target = target

    @property
    def key(self) -> Hashable:
        """A value that is equal for all records of the same piece of state."""
        return type(self), id(self.target)

    @abstractmethod
    def save(self) -> None: ...

    @abstractmethod
    def has_changed(self) -> bool: ...

    @abstractmethod
    def restore(self) -> None: ...

    def holders(self) -> Iterable[Any]:
        """Return the objects whose references `restore` resets."""
        return [self.target]


def restorable_state(reached: Iterable[Reached]) -> dict[Hashable, Saved]:
    """Return the pieces of state among the objects, by key. Nothing is saved yet."""
    pieces = (piece for found in reached if not found.is_internal for piece in _pieces(found.value))
    return {piece.key: piece for piece in pieces}


def _pieces(value: Any) -> Iterator[Saved]:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        if value.flags.writeable and not value.dtype.hasobject:
            yield SavedValues(value)
    elif issubclass(kind, torch.Tensor):
        if is_array(value) and not value.is_meta:
            yield from (_SavedMetadata(value), SavedValues(value))
    elif issubclass(kind, torch.fx.GraphModule):
        yield _SavedGraphModule(value)
    elif issubclass(kind, HOLDS_STATE):
        # A lazy module's first call creates its parameters, and that can't be undone.
        if not (hasattr(kind, "has_uninitialized_params") and value.has_uninitialized_params()):
            yield from map(_SavedAttributes, _with_configs(value))
    elif kind in GENERATORS:
        yield _SavedGenerator(value)
    elif kind is types.FunctionType and is_users_file(value.__code__.co_filename):
        yield from map(_SavedGlobal, globals_of(value))
        yield from map(_SavedCell, value.__closure__ or ())


def _with_configs(value: Any, depth: int = 2) -> Iterator[Any]:
    """Yield the value and its configs, which decide what a model computes and so are state too."""
    yield value
    for name, part in vars(value).items():
        is_config = name.endswith("config") and type(part).__name__.endswith("Config")
        if is_config and hasattr(part, "__dict__") and depth:
            yield from _with_configs(part, depth - 1)


class SavedValues(Saved):
    """The values in an array's memory. All the views of that memory share one record."""

    def __init__(self, array: Array) -> None:
        while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray | torch.Tensor):
            array = array.base
        self._is_dense = isinstance(array, torch.Tensor) and is_dense(array)
        # A detached alias still refers to this memory if the tensor is given other data.
        super().__init__(array.detach() if self._is_dense else array)
        self._storage = array.untyped_storage() if self._is_dense else None
        self.copy: Array = None
        self.may_stay_on_gpu = False

    @property
    def key(self) -> Hashable:
        if self._storage is not None:
            return self._storage.data_ptr(), self._storage.nbytes()
        if isinstance(self.target, np.ndarray):
            return self.target.ctypes.data, self.target.nbytes
        return super().key

    @property
    def size_bytes(self) -> int:
        with contextlib.suppress(RuntimeError):  # a sparse or nested tensor has no `nbytes`
            return int(self._memory().nbytes)
        return 0

    def save(self) -> None:
        memory = self._memory()
        self._digest = digest(memory)
        if self.copy is not None and self._is_dense and self.copy.shape == memory.shape:
            overwrite(self.copy, memory)
        elif isinstance(memory, np.ndarray):
            self.copy = memory.copy("K")
        elif memory.is_cpu or (self.may_stay_on_gpu and _has_room_on_gpu(memory)):
            self.copy = memory.detach().clone()
        else:
            self.copy = memory.detach().cpu()

    def only_watch(self) -> None:
        """Watch the values without copying them. Only torch's version counter shows a change."""
        self.copy = None
        self._version = version_of(self.target)

    def has_changed(self) -> bool:
        if self.copy is None:
            return version_of(self.target) != self._version
        return digest(self._memory()) != self._digest

    def restore(self) -> None:
        if self.copy is None:
            return
        with contextlib.suppress(RuntimeError, ValueError):  # such as a resized NumPy array
            if self._storage is not None and self._storage.nbytes() != len(self.copy):
                self._storage.resize_(len(self.copy))
            if self._storage is None and _is_compressed(self.target):  # its size may have changed
                self.target.resize_as_sparse_(self.copy)
            overwrite(self._memory(), self.copy)
            if self._is_dense and not self.target.is_inference():
                torch.autograd.graph.increment_version(self.target)  # so that a cache notices

    def _memory(self) -> Array:
        if isinstance(self.target, np.ndarray):
            return np.asarray(self.target)  # it may be a subclass, such as a memmap
        if self._storage is None:
            return self.target
        return torch.empty(0, dtype=torch.uint8, device=self.target.device).set_(self._storage)


def _is_compressed(array: Array) -> bool:
    return torch.is_tensor(array) and array.layout in COMPRESSED_LAYOUTS


def _has_room_on_gpu(tensor: torch.Tensor) -> bool:
    if not (tensor.is_cuda and is_dense(tensor)):
        return False
    free_bytes, _ = torch.cuda.mem_get_info(tensor.device)
    return tensor.nbytes <= _SHARE_OF_FREE_GPU_MEMORY * free_bytes


class _SavedMetadata(Saved):
    """A tensor's state except its values: memory, dtype, device, strides, gradient and hooks."""

    def save(self) -> None:
        tensor = self.target
        self._view = tensor.detach()
        self._requires_grad = tensor.requires_grad
        self._gradient = tensor.grad if tensor.is_leaf else None
        self._hooks = [_items_of(hooks) for hooks in _hooks_of(tensor)]

    def has_changed(self) -> bool:
        tensor = self.target
        return (
            (tensor.is_leaf and tensor.grad is not self._gradient)
            or tensor.requires_grad != self._requires_grad
            or _metadata_of(tensor) != _metadata_of(self._view)
            or not all(map(_holds, _hooks_of(tensor), self._hooks))
        )

    def restore(self) -> None:
        tensor = self.target
        for hooks, items in zip(_hooks_of(tensor), self._hooks, strict=True):
            _refill(hooks, items)  # in place, as the hooks' handles do
        # A view can't be detached in place, and some subclasses refuse new data.
        with contextlib.suppress(RuntimeError), torch.inference_mode(tensor.is_inference()):
            if not self._requires_grad:
                stop_gradients(tensor)
            if _metadata_of(tensor) != _metadata_of(self._view):
                tensor.data = self._view
            if tensor.is_leaf:
                tensor.requires_grad_(self._requires_grad)
                tensor.grad = self._gradient

    def holders(self) -> Iterable[Any]:
        return [self.target, vars(self.target)]  # torch.compile leaves marks in the attributes


def _hooks_of(tensor: torch.Tensor) -> list[dict[int, Any]]:
    found = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [{} if hooks is None else hooks for hooks in found]


def _metadata_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    if not is_dense(tensor):
        return tensor.dtype, tensor.device
    return tensor.dtype, tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


class _SavedAttributes(Saved):
    """The class and the attributes of a module or an optimizer, with the containers among them.

    The containers are refilled in place, because the handle of a hook refers to one.
    """

    def save(self) -> None:
        self._class = type(self.target)
        self._training = getattr(self.target, "training", None)
        self._contents: list[tuple[Any, list[Any]]] = []
        containers = [vars(self.target)]
        for _ in range(_CONTAINER_DEPTH):
            level = [(container, _items_of(container)) for container in containers]
            self._contents += level
            containers = [
                item
                for _, items in level
                for item in items
                if type(item) in _CONTAINERS and len(item) <= MAX_SEARCHED_ITEMS
            ]

    def has_changed(self) -> bool:
        return (
            type(self.target) is not self._class
            or getattr(self.target, "training", None) != self._training
            or not all(_holds(container, items) for container, items in self._contents)
        )

    def restore(self) -> None:
        if type(self.target) is not self._class:  # as after a parametrization
            self.target.__class__ = self._class
        for container, items in self._contents:
            if not _holds(container, items):
                _refill(container, items)
        if getattr(self.target, "training", None) != self._training:
            self.target.training = self._training  # TorchScript keeps it outside Python

    def holders(self) -> Iterable[Any]:
        return [self.target, *(container for container, _ in self._contents)]


class _SavedGraphModule(_SavedAttributes):
    """An FX GraphModule, whose `forward` is generated from its graph and stored in its class."""

    def save(self) -> None:
        super().save()
        self._graph = copy.deepcopy(self.target.graph)
        self._code = self.target.code

    def restore(self) -> None:
        has_other_code = self.target.code != self._code
        super().restore()
        if has_other_code:
            self.target.graph = copy.deepcopy(self._graph)  # this compiles it again
            super().save()


def _items_of(container: Any) -> list[Any]:
    """Return a container's items. For a dict, these are its keys followed by its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _holds(container: Any, items: list[Any]) -> bool:
    now = _items_of(container)
    return len(now) == len(items) and all(map(operator.is_, now, items))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        count = len(items) // 2
        container.update(zip(items[:count], items[count:], strict=True))
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


class _SavedGenerator(Saved):
    def save(self) -> None:
        self._state = generator_state(self.target)

    def has_changed(self) -> bool:
        now = generator_state(self.target)
        if isinstance(now, torch.Tensor):
            return not torch.equal(now, self._state)
        return bool(pickle.dumps(now) != pickle.dumps(self._state))

    def restore(self) -> None:
        set_generator_state(self.target, self._state)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


class _SavedGlobal(Saved):
    """A global variable. The target is a module's namespace and a name in it."""

    @property
    def key(self) -> Hashable:
        namespace, name = self.target
        return _SavedGlobal, id(namespace), name

    def save(self) -> None:
        self._value = self._read()

    def has_changed(self) -> bool:
        return self._read() is not self._value

    def restore(self) -> None:
        namespace, name = self.target
        if self._value is _UNBOUND:
            namespace.pop(name, None)
        else:
            namespace[name] = self._value

    def _read(self) -> Any:
        namespace, name = self.target
        return namespace.get(name, _UNBOUND)


class _SavedCell(Saved):
    """A variable of an enclosing function."""

    def save(self) -> None:
        self._value = self._read()

    def has_changed(self) -> bool:
        return self._read() is not self._value

    def restore(self) -> None:
        if self._value is not _UNBOUND:
            self.target.cell_contents = self._value
        elif self._read() is not _UNBOUND:
            del self.target.cell_contents

    def _read(self) -> Any:
        try:
            return self.target.cell_contents
        except ValueError:
            return _UNBOUND
