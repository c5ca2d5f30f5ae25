"""Imports optional libraries, and tells the user's own code from installed ones."""

import importlib
import os
import site
import sys
import sysconfig
import warnings
from pathlib import Path
from types import ModuleType

from benchlib.errors import InputError

LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
# Another Python environment imports these packages from the caller's environment, so it needs only
# torch and NumPy itself.
SHARED_PACKAGES = ("benchlib", "cloudpickle", "psutil", "threadpoolctl")
_NOT_THE_USERS = (*LIBRARY_FOLDERS, f"{Path(__file__).parents[1]}{os.sep}", "<frozen")


def is_library(module_name: str | None) -> bool:
    """Return whether a module belongs to an installed library, and not to the user's own code."""
    if module_name is None or module_name == "__main__" or module_name not in sys.modules:
        return False
    if module_name.partition(".")[0] in (*SHARED_PACKAGES, "torch", "numpy"):
        return True
    file = getattr(sys.modules[module_name], "__file__", None)
    return file is None or file.startswith(LIBRARY_FOLDERS)


def is_users_file(name: str) -> bool:
    """Return whether code with this file name is the user's. That includes notebook cells."""
    return not name.startswith(_NOT_THE_USERS)


def require(package: str, needed_by: str = "This notebook") -> ModuleType:
    """Import an optional package, or raise InputError with the command that installs it."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's, without ipywidgets
            return importlib.import_module(package)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise InputError(f"{needed_by} needs {package}. Run: pip install {package}") from None
        message = f"{needed_by} needs {package}, which is installed but can't be imported: {error}"
        raise InputError(message) from error
