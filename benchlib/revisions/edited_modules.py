"""Finds the user's modules whose files have been edited since they were imported."""

import contextlib
import marshal
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, cache_from_source
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import psutil

from benchlib.machine.libraries import is_users_file

_BYTECODE_HEADER = 16  # bytes, as in PEP 552
# The import spec and source of each module that was found unedited. A reload replaces the spec.
_imported: dict[str, tuple[Any, bytes]] = {}


def edited_modules() -> list[str]:
    """Return the names of the user's modules whose files changed after they were imported."""
    started = psutil.Process().create_time()
    edited = []
    for name, module in sys.modules.copy().items():
        members = getattr(module, "__dict__", {})
        file = str(members.get("__file__"))
        is_source = file.endswith(".py")
        if is_source and members.get("__spec__") and name != "__main__" and is_users_file(file):
            with contextlib.suppress(OSError):
                if Path(file).stat().st_mtime > started and _is_edited(name, module, Path(file)):
                    edited.append(name)
    return edited


def _is_edited(name: str, module: ModuleType, path: Path) -> bool:
    source = path.read_bytes()
    spec, known_source = _imported.get(name, (None, b""))
    if spec is module.__spec__:
        return source != known_source
    if type(module.__loader__) is SourceFileLoader:  # other loaders, like pytest's, rewrite code
        try:
            file_code = compile(source, str(module.__file__), "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            return True
        if _cached_code(module, path) not in (None, file_code):
            return True
        # Also check the loaded functions, because another process may have rewritten the bytecode.
        if _has_stale_function(module, file_code):
            return True
    _imported[name] = module.__spec__, source
    return False


def _cached_code(module: ModuleType, path: Path) -> CodeType | None:
    """Return the cached bytecode that the module's import read or wrote, if there is any."""
    is_usual_import = module.__name__.rpartition(".")[2] in (path.stem, path.parent.name)
    if sys.dont_write_bytecode or not is_usual_import:
        return None
    try:
        data = Path(cache_from_source(str(path))).read_bytes()
        return marshal.loads(data[_BYTECODE_HEADER:]) if data.startswith(MAGIC_NUMBER) else None
    except (OSError, EOFError, ValueError, TypeError):
        return None


def _has_stale_function(module: ModuleType, file_code: CodeType) -> bool:
    """Return whether a loaded function of the module is missing from the file's present code."""
    known = [file_code]
    for code in known:  # the list grows, so the loop also visits nested code
        known += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    values = list(vars(module).values())
    classes = [value for value in values if issubclass(type(value), type)]
    values += [member for each in classes for member in vars(each).values()]
    loaded = [value.__code__ for value in values if type(value) is FunctionType]
    return any(code.co_filename == module.__file__ and code not in known for code in loaded)
