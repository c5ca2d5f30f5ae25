"""A temporary folder that also goes away if its owner is killed."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_folder(prefix: str = "benchlib-") -> Iterator[Path]:
    """Yield a temporary folder. Except on Windows, a shell deletes it if this process is killed."""
    with contextlib.ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)
        folder = stack.enter_context(temporary)
        if sys.platform != "win32":
            # `read` returns when the pipe closes, which happens when this process dies.
            remover = subprocess.Popen(
                ["/bin/sh", "-c", 'read line; rm -rf "$0"', folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.enter_context(remover)
            stack.callback(remover.kill)
        yield Path(folder)
