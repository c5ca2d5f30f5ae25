"""Pickles functions from a notebook cell, a script or a test, so that workers can run them."""

import contextlib
import functools
import importlib
import inspect
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch._library.custom_ops import CustomOpDef

from benchlib import errors, timing
from benchlib.errors import InputError
from benchlib.timing.machine.libraries import is_library
from benchlib.timing.spec.failures import IN_PROCESS_ADVICE
from benchlib.timing.transfer import find_extensions, rebuilding
from benchlib.timing.transfer.blocks import BlockWriter
from benchlib.timing.transfer.culprit import path_to
from benchlib.timing.transfer.reducers import Call, reduce_misnamed_class, reduce_object

_CACHED_FUNCTION = type(functools.cache(int))
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch._ops.HigherOrderOperator)


def _compiler_of(function: types.FunctionType) -> Any:
    """The context that torch.compile wrapped this function in, if it did."""
    if "_torchdynamo_orig_callable" not in vars(function):
        return None
    captured = inspect.getclosurevars(function).nonlocals.values()
    return next((value for value in captured if type(value).__name__ == "OptimizeContext"), None)


class _Pickler(cloudpickle.Pickler):
    """Handles what cloudpickle gets wrong, and collects the modules and sources that it meets."""

    def __init__(self, file: io.BytesIO, into: "CodePickler") -> None:
        super().__init__(file)
        self._imports = into.imports
        self._sources = into.sources
        self._built_models = into.built_models
        self._blocks = into.blocks
        self._by_value = into.by_value
        self._operator_names = into.operator_names
        self._classes = into.classes
        self._scripted: list[torch.nn.Module] = []
        self._tensor_ids: set[int] = set()
        self.latest: Any = None  # after a failure, this is the object that has caused it

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        if isinstance(value, types.ModuleType):
            self._imports.add(value.__name__)
            if isinstance(value, torch._ops._OpNamespace):
                self._operator_names.update([value.name, *vars(value)])
            # Modules such as torch.backends.cudnn are subclasses, on which cloudpickle fails.
            if type(value) is not types.ModuleType:
                return pkgutil.resolve_name, (value.__name__,)
            if find_extensions.is_compiled(value):
                return importlib.import_module, (value.__name__,)
        elif isinstance(value, types.BuiltinFunctionType):
            self._imports.add(value.__module__ or "builtins")
            owner = value.__self__
            if isinstance(owner, types.ModuleType) and owner.__name__ not in sys.modules:
                return getattr, (owner, value.__name__)
        elif isinstance(value, types.CodeType):
            if "ops" in value.co_names:  # as in torch.ops.mine.twice(x)
                self._operator_names.update(value.co_names)
            if (name := value.co_filename) not in self._sources:
                self._sources[name] = linecache.getlines(name)
            # cloudpickle may drop the file name, by which a traceback finds those lines.
            return marshal.loads, (marshal.dumps(value),)
        elif isinstance(value, types.FunctionType) and (compiler := _compiler_of(value)):
            # torch.compile's wrapper can't be pickled, so the worker applies its options again.
            return type(compiler).__call__, (compiler, vars(value)["_torchdynamo_orig_callable"])
        elif value is torch._utils._rebuild_tensor_v3:
            return getattr, (rebuilding, rebuilding.tensor_of_newer_dtype.__name__)
        elif isinstance(value, types.FunctionType | type):
            self._imports.add(value.__module__ or "builtins")
            if isinstance(value, type):
                self._classes.append(value)
                if is_library(value.__module__):
                    return reduce_misnamed_class(value) or super().reducer_override(value)
        elif isinstance(value, _CACHED_FUNCTION):
            return self._cached_function(value)
        elif isinstance(value, CustomOpDef):
            return find_extensions.reduce_custom_operator(value, self._is_imported)
        elif isinstance(value, _OPERATORS):
            self._imports.add(type(value).__module__)
            self._operator_names.update(str(value).split("."))
            return find_extensions.reduce_operator(value)
        else:
            self._note(value)
            return self._blocks.reduce(value) or reduce_object(value) or NotImplemented
        return super().reducer_override(value)

    def dump_with_links(self, value: Any) -> None:
        """TorchScript saves its own copies of tensors, which an optimizer would never update."""
        self.dump(value)
        self.dump(
            [
                Call(rebuilding.replace_tensor, model, name, tensor)
                for model in self._scripted
                for name, tensor in (*model.named_parameters(), *model.named_buffers())
                if id(tensor) in self._tensor_ids
            ]
        )

    def _note(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._tensor_ids.add(id(value))
        elif isinstance(value, torch.jit.ScriptModule):
            self._scripted.append(value)
        elif isinstance(value, torch.fx.GraphModule):
            if type(value).__mro__[1].__module__.startswith("torch.export"):
                self._imports.add("torch._export")  # torch 2.4 needs this one imported first
        elif isinstance(value, torch.nn.Module) and not is_library(type(value).__module__):
            self._built_models.add(type(value))

    def _cached_function(self, function: Any) -> Any:
        """If its code travels, it gets a new, empty cache. Otherwise it is imported."""
        if not self._is_imported(function):
            return rebuilding.cached_function, (function.__wrapped__, function.cache_parameters())
        self._imports.add(function.__module__)
        return NotImplemented

    def _is_imported(self, function: Any) -> bool:
        has_module = function.__module__ in sys.modules.keys() - {"__main__", *self._by_value}
        return has_module and "<" not in function.__qualname__


class CodePickler:
    """Pickles values, and notes the modules and source lines that they rely on."""

    def __init__(
        self,
        functions: Iterable[Any],
        data_file: Path,
        by_name: Callable[[Any], bool] = lambda function: False,
    ) -> None:
        """The modules of these functions are pickled by value: importing a script would run it.

        A function for which `by_name` holds is left for the workers to import.
        """
        self.imports: set[str] = set()
        self.sources: dict[str, list[str]] = {}  # of all the code that travels by value, by file
        self.built_models: set[type] = set()  # the user's own classes of the models that travel
        self.classes: list[type] = []
        self.operator_names: set[str] = set()  # all that may follow `torch.ops` in that code
        self.blocks = BlockWriter(data_file)
        self.by_value = {
            name
            for function in map(_unwrap_partial, functions)
            if (name := getattr(function, "__module__", None)) in sys.modules
            if name and not is_library(name) and not by_name(function)
        }

    def dumps(self, value: Any, what: str) -> bytes:
        """For `DataFile.load`. `what` names the value in an error message."""
        self.blocks.used.clear()
        pickler = _Pickler(file := io.BytesIO(), self)
        try:
            with self._modules_by_value(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they are about benchlib's ways of saving
                pickler.dump_with_links(value)
        except InputError:
            raise
        except Exception as error:
            path = path_to(pickler.latest, value)
            raise InputError(
                f"Can't send {f'`{path}`' if path else what} to a worker process: "
                f"{str(error).rstrip('.')}. {IN_PROCESS_ADVICE}"
            ) from None
        return pickle.dumps(list(self.blocks.used)) + file.getvalue()

    def write_setups(self, setups: Any, own_check: Any, path: Path, with_operators: bool) -> None:
        """Writes the file that `UserCodeLoader` reads.

        `with_operators` adds whatever registers the operators that the code takes from `torch.ops`.
        """
        # Unpickled functions of one module share their globals, so this one leads to all of them.
        empty = compile("", "<empty>", "exec")
        from_main = types.FunctionType(empty, vars(sys.modules["__main__"]))
        names: set[str] = set()
        while True:  # an operator's own code may name further ones
            providers = find_extensions.providers_of_operators(names)
            packed = self.dumps((providers, setups, own_check, from_main), "the benchmark")
            if not with_operators or names == self.operator_names:
                break
            names = set(self.operator_names)
        try:
            path.write_bytes(pickle.dumps(self.sources) + packed)
        except OSError as error:
            raise InputError(f"Can't write {path}: {error.strerror}. Set TMPDIR.") from None

    def modules_to_preload(self) -> tuple[str, ...]:
        """Modules that every worker would import, and that the base template lacks."""
        names = self.imports - self.by_value - {"__main__", "torch", "numpy", "benchlib"}
        return tuple(
            sorted(
                name
                for name in names
                if name in sys.modules
                and name.partition(".")[0] not in (*sys.stdlib_module_names, "cloudpickle")
                and not name.startswith((timing.__name__, errors.__name__))
            )
        )

    @contextlib.contextmanager
    def _modules_by_value(self) -> Iterator[None]:
        names = self.by_value - cloudpickle.list_registry_pickle_by_value()
        with contextlib.ExitStack() as stack:
            for name in names:
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            yield


def _unwrap_partial(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function
