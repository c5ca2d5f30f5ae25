"""Starts a Python, the caller's or another, that runs a function of `worker.serve`."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

from benchlib.runner.processes import Peer
from benchlib.runner.shipping import LIBRARY_FOLDERS
from benchlib.spec.environments import Environment
from benchlib.spec.errors import InputError
from benchlib.worker.channel import Channel

# Another environment needs only torch and NumPy. A whole search path would lend it our torch too.
_LENT = ("benchlib", "cloudpickle", "psutil", "threadpoolctl")
_LENDER = """
import importlib.machinery
class Lender:
    def find_spec(name, path=None, target=None):
        if name in {0!r}:
            return importlib.machinery.PathFinder.find_spec(name, [{0!r}[name]])
sys.meta_path.insert(0, Lender)
sys.path[:] = [folder for folder in sys.path if folder]
"""
_ASK_VERSION = "import sys; print('Python %d.%d' % sys.version_info[:2])"


def _home(name: str) -> str:
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    return str(Path(spec.origin).parents[bool(spec.submodule_search_locations)])


def users_folders() -> list[str]:
    """The part of the search path that holds the caller's own modules, and no library."""
    return [
        folder
        for folder in sys.path
        if not folder.startswith(LIBRARY_FOLDERS) and not Path(folder, "torch").is_dir()
    ]


def check_version(name: str, environment: Environment) -> None:
    """Functions travel as bytecode, which another Python version would misread."""
    if environment.python is None:
        return
    ours = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    try:
        done = subprocess.run(
            [environment.python, "-c", _ASK_VERSION], env=os.environ | dict(environment.variables),
            stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=30,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"The environment {name!r} can't be started: {error}.") from None
    theirs = done.stdout.strip().rpartition("\n")[2]
    if not theirs.startswith("Python "):
        said = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"The environment {name!r} is no working Python. {said}".strip())
    if theirs != ours:
        raise InputError(f"The environment {name!r} has {theirs}, and needs {ours}, like this one.")


def start_interpreter(entry: str, argument: str, log: Path, environment: Environment) -> Peer:
    """It never imports the caller's `__main__`."""
    ours, theirs = socket.socketpair()
    if environment == Environment():
        # Less the working folder, where a file may shadow a library.
        path = [folder for folder in sys.path if folder and Path(folder) != Path.cwd()]
        opening = f"sys.path[:] = {[*path, _home('benchlib')]!r}"
    else:
        opening = _LENDER.format({name: _home(name) for name in _LENT})
    code = f"import sys\n{opening}\nfrom benchlib.worker.serve import {entry}\n{entry}(sys.argv[1])"
    with theirs, log.open("ab") as output:
        process = subprocess.Popen(
            [environment.python or sys.executable, "-u", "-c", code, argument],
            env=os.environ | dict(environment.variables),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=() if sys.platform == "win32" else (theirs.fileno(),),
            # Out of reach of the terminal's Ctrl-C, which the caller handles.
            start_new_session=entry == "template_main",
        )
        assert process.stdin is not None
        with process.stdin:
            if sys.platform == "win32":
                process.stdin.write(theirs.share(process.pid))
            else:
                process.stdin.write(str(theirs.fileno()).encode())
    return Peer(process.pid, Channel(ours), process.wait, log)
