"""Digests of the code and data that a run measures, which tell whether it may be resumed.

They must stay the same from one interpreter to the next. Pickled bytes would not, because they
contain cell numbers, line numbers and object ids.
"""

import contextlib
import dis
import hashlib
import importlib.util
import os
import re
import sys
import types
from collections.abc import Container, Iterable, Iterator, Mapping
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._library.custom_ops import CustomOpDef

from benchlib.files import content_digest
from benchlib.machine.libraries import LIBRARY_FOLDERS, is_library

# These attributes of a class say nothing about what it computes.
_BOOKKEEPING = (
    *("__module__", "__dict__", "__weakref__", "__doc__", "__firstlineno__"),
    *("__slotnames__", "__annotations__", "_abc_impl"),
)
# For a package with more Python files than this, only the source files are hashed. Walking through
# its functions and classes would take minutes.
_MAX_WALKED_FILES = 200
# Imports are found by a pattern, because compiling a large package would take minutes too.
_IMPORT = re.compile(rb"\b(?:from[ \t]+([\w.]+)[ \t]+import\b|import[ \t]+([\w., \t]+))")


def fingerprints(values: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest for each value, and for each helper, global and input file that it uses."""
    walker = _Walker({getattr(value, "__module__", None) for value in values.values()})
    for name, value in values.items():
        walker.add(name, value)
    return walker.digests


def _hash(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _names_used_by(code: types.CodeType, *operations: str) -> Iterator[str]:
    """Yield the names that the code, and any code nested in it, uses with these opcodes."""
    for instruction in dis.get_instructions(code):  # `co_names` would also include attributes
        if instruction.opname in operations:
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_used_by(constant, *operations)


def _files(folders: Iterable[str], endings: str | tuple[str, ...]) -> list[Path]:
    found = (file for folder in folders for file in Path(folder).rglob("*"))
    return sorted(file for file in found if file.name.endswith(endings))


def _imported_by(source: bytes) -> Iterator[str]:
    """Yield the names of the modules that the source imports.

    The pattern also matches a few words in comments. They name no module, so they do no harm.
    """
    for module, listed in _IMPORT.findall(source):
        for name in (module or listed).decode().split(","):
            yield name.strip().partition(" ")[0]


class _Walker:
    """Turns values into canonical text, and keeps a digest of that text for each name."""

    def __init__(self, always_walked: Container[str | None]) -> None:
        self.digests: dict[str, str] = {}
        self._always_walked = always_walked  # the modules of the set-ups
        self._seen_values: set[tuple[str, int]] = set()
        self._seen_packages: set[str] = set()
        self._file_counts: dict[str, int] = {}  # by package
        self._seen_files: set[str] = set()
        # Keyed by id. The value is kept alive, so that its id can't be reused.
        self._texts: dict[int, tuple[Any, str]] = {}
        self._enclosing: list[int] = []  # the ids of the values that enclose the current one

    def add(self, name: str, value: Any) -> None:
        """Add the value to the digest of this name. Several values may have the same name."""
        if (name, id(value)) not in self._seen_values:
            self._seen_values.add((name, id(value)))
            outer = self._enclosing
            self._enclosing = []
            text = self._text(value)
            self._enclosing = outer
            self.digests[name] = _hash((self.digests.get(name, "") + text).encode())

    def _text(self, value: Any) -> str:
        """Return the description of a string, int or float, or else a hash of the description."""
        if id(value) in self._enclosing:
            return "cycle"
        if id(value) not in self._texts:
            self._enclosing.append(id(value))
            text = self._describe(value)
            self._enclosing.pop()
            if isinstance(value, str | int | float):
                return text
            self._texts[id(value)] = value, _hash(text.encode())
        return self._texts[id(value)][1]

    def _describe(self, value: Any) -> str:
        """Return the value's canonical text, and add digests for the files and globals it uses."""
        if isinstance(value, str | os.PathLike):
            self._add_file(f"the file {Path(value).name}", value)
            if isinstance(value, str) and value in sys.modules:  # it may be passed to import_module
                self._add_source(value)
            return repr(os.fspath(value))
        if value is None or isinstance(value, int | float | complex | bytes | torch.dtype):
            return repr(value)
        if isinstance(value, list | tuple):
            return f"[{','.join(map(self._text, value))}]"
        if isinstance(value, set | frozenset):
            return f"{{{','.join(sorted(map(self._text, value)))}}}"
        if isinstance(value, Mapping) and not self._is_large(type(value).__module__):
            return self._text(list(value.items()))
        if isinstance(value, torch.Tensor):
            return self._tensor_layout(value) + self._tensor_values(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype}{value.shape}{value.strides}{_hash(value.tobytes())}"
        if isinstance(value, types.ModuleType):
            is_compiled = isinstance(vars(value).get("__loader__"), ExtensionFileLoader)
            if is_compiled and not is_library(value.__name__):
                self._add_file(f"the module {value.__name__}", value.__file__)
            return self._module(value.__name__)
        if isinstance(value, types.BuiltinFunctionType) and value.__module__ in sys.modules:
            return f"{self._text(sys.modules[value.__module__])}.{value.__qualname__}"
        if isinstance(value, types.CodeType):
            return self._text([value.co_code.hex(), value.co_names, value.co_consts])
        if isinstance(value, types.FunctionType | type) and self._is_identified_by_name(value):
            return f"{self._module(value.__module__)}.{value.__qualname__}"
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING}
            return self._text([value.__qualname__, value.__bases__, members])
        if hasattr(type(value), "for_fingerprint"):
            return self._text(value.for_fingerprint())
        if isinstance(value, property):
            return self._text(value.fget)
        if wrapped := getattr(value, "__wrapped__", None):
            return self._text(wrapped)
        if isinstance(value, CustomOpDef):
            return self._text([value._qualname, value._init_fn, value._backward_fn])
        try:
            parts = value.__reduce_ex__(4)  # what pickle would store
        except Exception:
            if isinstance(value, torch.nn.Module):  # such as TorchScript's
                return self._text([type(value).__name__, value.state_dict()])
            return type(value).__qualname__
        return self._text([list(part) if isinstance(part, Iterator) else part for part in parts])

    def _is_identified_by_name(self, value: Any) -> bool:
        """Return whether a function or class is identified by its name instead of its code."""
        is_named = "<" not in value.__qualname__  # neither <lambda> nor <locals>
        return is_library(value.__module__) or (is_named and self._is_large(value.__module__))

    def _is_large(self, module: str | None) -> bool:
        if module is None or module in self._always_walked or is_library(module):
            return False
        if (top := module.partition(".")[0]) not in self._file_counts:
            folders = getattr(sys.modules.get(top), "__path__", ())
            self._file_counts[top] = len(_files(folders, ".py"))
        return self._file_counts[top] > _MAX_WALKED_FILES

    def _function(self, function: types.FunctionType) -> str:
        for name in _names_used_by(function.__code__, "IMPORT_NAME"):
            self._add_source(name)
        used = set(_names_used_by(function.__code__, "LOAD_GLOBAL", "LOAD_NAME"))
        for name in sorted(used & function.__globals__.keys()):
            self.add(name, function.__globals__[name])
        captured = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # the variable has no value yet
                captured.append(cell.cell_contents)
        return self._text(
            [function.__code__, function.__defaults__, function.__kwdefaults__, captured]
        )

    def _module(self, name: str) -> str:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and name.startswith("benchlib."):
            self._add_file(f"the module {name}", file)
        elif not is_library(name):
            self._add_source(name)
        package = sys.modules.get(name.partition(".")[0])
        return f"{name} {getattr(package, '__version__', '')}"

    def _add_source(self, name: str) -> None:
        """Add one of the user's modules and the modules that it imports, without importing any."""
        top = name.partition(".")[0]
        if top in self._seen_packages or not top or (top in sys.modules and is_library(top)):
            return
        self._seen_packages.add(top)
        with contextlib.suppress(ImportError, ValueError, OSError):
            spec = importlib.util.find_spec(top)
            if spec is None or (spec.origin or "").startswith(LIBRARY_FOLDERS):
                return
            folders = spec.submodule_search_locations or ()
            for extension in _files(folders, tuple(EXTENSION_SUFFIXES)):
                self._add_file(f"the module {top}", extension)
            files = _files(folders, ".py")
            for file in files or [Path(spec.origin or "")]:
                self._add_file(f"the module {top}", file)
                for imported in _imported_by(file.read_bytes()):
                    self._add_source(imported)

    def _tensor_layout(self, tensor: torch.Tensor) -> str:
        """Describe what affects the speed of work on a tensor, other than its shape and values."""
        has_strides = tensor.layout == torch.strided and not tensor.is_nested
        strides = tensor.stride() if has_strides and not torch.nn.parameter.is_lazy(tensor) else ()
        return f"{tensor.layout} {tensor.device} {tensor.requires_grad} {strides}"

    def _tensor_values(self, tensor: torch.Tensor) -> str:
        if torch.nn.parameter.is_lazy(tensor):
            return f"lazy {tensor.dtype}"
        tensor = tensor.detach()
        if tensor.is_meta:
            return f"meta {tensor.dtype}{tuple(tensor.shape)}"
        if tensor.is_nested:
            return self._text(tensor.unbind())
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            # Such as a quantized weight, which holds its data in other tensors.
            return self._text([type(tensor), vars(tensor)])
        tensor = tensor.to_dense() if tensor.is_mkldnn else tensor.cpu()
        if tensor.layout != torch.strided:
            coo = tensor.to_sparse_coo().coalesce()
            return self._text([str(tensor.layout), list(coo.shape), coo.indices(), coo.values()])
        plain = tensor.dequantize() if tensor.is_quantized else tensor.resolve_conj().resolve_neg()
        # `contiguous` keeps the stride of a single element, with which `view` would fail.
        flat = plain.flatten().contiguous().as_strided([plain.numel()], [1])
        data = flat.view(torch.uint8).numpy()
        return f"{tensor.dtype}{tuple(tensor.shape)}{_hash(data)}"

    def _add_file(self, name: str, path: Any) -> None:
        """Add a file's content to the digest. Do nothing if the string is not a file's path."""
        if os.fspath(path) in self._seen_files:
            return
        self._seen_files.add(os.fspath(path))
        with contextlib.suppress(OSError, ValueError):
            if Path(path).is_file():
                self.digests[name] = self.digests.get(name, "") + content_digest(Path(path))
