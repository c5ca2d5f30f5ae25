"""Keeps numba's compiled loops on disk, since every new process would compile them again."""

import atexit
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from benchlib.binary import tiles

# numba notices a change only in a function's own file, but the loops include code from tiles.py.
_TILES_VERSION = f"{zlib.crc32(Path(tiles.__file__).read_bytes()):08x}"


def cached_jit(**options: Any) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        function.__qualname__ += f"_{_TILES_VERSION}"  # this names its file in the cache
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # neither the package's folder nor the home folder is writable
            _use_temporary_cache()
            return numba.njit(cache=True, **options)(function)

    return decorate


def _use_temporary_cache() -> None:
    """Cache in a temporary folder, which child processes inherit through NUMBA_CACHE_DIR."""
    os.environ["NUMBA_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="benchlib-numba-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    numba.config.reload_config()
