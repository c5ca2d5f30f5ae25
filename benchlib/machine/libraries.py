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
# Another environment needs only torch and NumPy, because it imports these packages from ours.
SHARED_PACKAGES = ("benchlib", "cloudpickle", "psutil", "threadpoolctl")
_NOT_THE_USERS = (*LIBRARY_FOLDERS, f"{Path(__file__).parents[1]}{os.sep}", "<frozen")


def is_library(module_name: str | None) -> bool:
    """Whether a module is an installed library, and not the user's own work in progress."""
    if module_name is None or module_name == "__main__" or module_name not in sys.modules:
        return False
    if module_name.partition(".")[0] in (*SHARED_PACKAGES, "torch", "numpy"):
        return True
    file = getattr(sys.modules[module_name], "__file__", None)
    return file is None or file.startswith(LIBRARY_FOLDERS)


def is_users_file(name: str) -> bool:
    """Whether code with this file name is the user's. A notebook's cell is."""
    return not name.startswith(_NOT_THE_USERS)


def require(package: str, needed_by: str = "This notebook") -> ModuleType:
    """Imports an optional package."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's, without ipywidgets
            return importlib.import_module(package)
    except ImportError:
        raise InputError(f"{needed_by} needs {package}. Run: pip install {package}") from None
