"""Finds what `file.py:name` or `package.module:name` stands for, and reads checkpoints."""

import contextlib
import importlib
import pickle
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from benchlib.runner.shipping import LIBRARY_FOLDERS
from benchlib.spec.errors import InputError, suggestion
from benchlib.spec.paths import expanded

_NOT_THE_USERS = (*LIBRARY_FOLDERS, str(Path(__file__).parents[1]), "<frozen")
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")  # as training scripts save them
_PREFIXES = ("module.", "_orig_mod.", "model.")  # as DataParallel, compile and Lightning add them

_imported_as: dict[Path, bytes] = {}


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turns a failure of the user's code into one line, with its place in that code."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not f.filename.startswith(_NOT_THE_USERS)]
        place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{what}: {type(error).__name__}: {cause}{place}") from None


def resolve(text: str) -> Any:
    source, _, name = (part.strip() for part in text.rpartition(":"))
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"Write {text!r} as file.py:function or package.module:function.")
    if source.lower().endswith(".py") or "/" in source or "\\" in source:
        found: Any = _from_file(expanded(source).absolute())
    else:
        with blaming(f"Can't import {source}"):
            found = importlib.import_module(source)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [n for n, value in vars(found).items() if callable(value) and n[0] != "_"]
            raise InputError(f"{source} has no {part!r}. {suggestion(part, known)}")
        found = getattr(found, part)
    return found


def _from_file(path: Path) -> ModuleType:
    """By a name under which the workers find it too, beside its neighbours."""
    if not path.is_file():
        others = [other.name for other in path.parent.glob("*.py")]
        raise InputError(f"There is no file {path}. {suggestion(path.name, others) * bool(others)}")
    if "." in path.stem or path.suffix != ".py":
        raise InputError(f"Python can't import {path.name}. Name it NAME.py, with one dot.")
    root, names = path.parent, [path.stem] * (path.stem != "__init__")
    while (root / "__init__.py").exists():
        root, names = root.parent, [root.name, *names]
    sys.path[:0] = [str(folder) for folder in {root, path.parent} if str(folder) not in sys.path]
    importlib.invalidate_caches()
    known = sys.modules.get(name := ".".join(names))
    with blaming(f"Can't import {path.name}"):
        module = known or importlib.import_module(name)
        if Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
            raise InputError(f"Another module is already called {name!r}. Rename {path.name}.")
        # In JupyterLab the file may have been edited. A needless reload would orphan its classes.
        source = path.read_bytes()
        if known and _imported_as.get(path, source) != source:
            module = importlib.reload(module)
        _imported_as[path] = source
        return module


def load_checkpoint(model: torch.nn.Module, path: Path) -> None:
    """Reads tensors alone, so a checkpoint can run no code."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint {path}.")
    with blaming(f"Can't read the checkpoint {path.name}"):
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                f"{path.name} is no checkpoint of plain weights. "
                "Write one with torch.save(model.state_dict(), path)."
            ) from None
    if not isinstance(state, Mapping):
        raise InputError(f"{path.name} holds a {type(state).__name__}, and no state dict.")
    state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping)), state)
    for prefix in 2 * _PREFIXES:
        if state.keys().isdisjoint(model.state_dict()):
            state = {str(key).removeprefix(prefix): value for key, value in state.items()}
    with blaming(f"The checkpoint {path.name} does not fit the model"):
        model.load_state_dict(state)
