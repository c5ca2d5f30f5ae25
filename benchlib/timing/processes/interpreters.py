"""Starts a new Python, the caller's or another, as a template or as a host."""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from benchlib.errors import InputError
from benchlib.machine.libraries import LIBRARY_FOLDERS, SHARED_PACKAGES
from benchlib.machine.quotas import given_cores
from benchlib.spec.environments import Environment
from benchlib.timing.host import Host
from benchlib.timing.processes.logs import FileLog
from benchlib.timing.processes.main import host_main, template_main
from benchlib.timing.processes.process import Process
from benchlib.timing.processes.template import TemplateProcess

# This start-up code lets another environment import benchlib and a few helper packages from the
# caller's environment. With the caller's whole search path, it would get the caller's torch too.
_SHARE_PACKAGES = """
import importlib.machinery
class SharedPackageFinder:
    def find_spec(name, path=None, target=None):
        if name in {folders!r}:
            return importlib.machinery.PathFinder.find_spec(name, [{folders!r}[name]])
sys.meta_path.insert(0, SharedPackageFinder)
sys.path[:] = [folder for folder in sys.path if folder]
"""
_PRINT_VERSION = "import sys; print('Python %d.%d' % sys.version_info[:2])"
# That program imports nothing, so only something that is not Python takes this long.
_VERSION_TIMEOUT_S = 30


def users_folders() -> list[str]:
    """Return the folders of the search path that hold the caller's own modules and no library."""
    return [
        folder
        for folder in _search_path()
        if not folder.startswith(LIBRARY_FOLDERS) and not Path(folder, "torch").is_dir()
    ]


def _search_path() -> list[str]:
    """Return `sys.path` without the entries that imports ignore, such as a `pathlib.Path`."""
    return [folder for folder in sys.path if isinstance(folder, str)]


def check_python_version(name: str, environment: Environment) -> None:
    """Raise InputError if the environment has a different minor version of Python.

    Functions are sent as bytecode, which another version of Python would misread.
    """
    if environment.python is None:
        return
    ours = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    try:
        done = subprocess.run(
            [environment.python, "-c", _PRINT_VERSION],
            env=os.environ | dict(environment.variables),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_VERSION_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"The environment {name!r} can't be started: {error}.") from None
    theirs = done.stdout.strip().rpartition("\n")[2]
    if not theirs.startswith("Python "):
        message = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"The environment {name!r} has no working Python. {message}".strip())
    if theirs != ours:
        raise InputError(
            f"The environment {name!r} has {theirs}, but this process runs {ours}. "
            "Use the same version of Python in both."
        )


def start_template(environment: Environment, log: Path) -> TemplateProcess:
    child, pid, connection = _start(template_main, log, environment)
    return TemplateProcess(pid, connection, child.wait, FileLog(log))


def start_host(environment: Environment, log: Path) -> Process[Host]:
    child, pid, connection = _start(host_main, log, environment)
    return Process(pid, connection, child.wait, FileLog(log))


def _start(
    main: Callable[[], None], log: Path, environment: Environment
) -> tuple["subprocess.Popen[bytes]", int, Connection]:
    """Start an interpreter that runs `main`, and return it with its process id and connection.

    Unlike multiprocessing, this never imports `__main__`.
    """
    prelude = ""
    pid_file = log.with_suffix(".pid")
    if sys.platform == "linux":
        # The child inherits this thread's cores, which OpenMP may have narrowed to one.
        prelude = f"os.sched_setaffinity(0, {given_cores()})"
    elif sys.platform == "win32":
        prelude = f"with open({str(pid_file)!a}, 'w') as file: print(os.getpid(), file=file)"
    program = (
        f"import os, sys\n{prelude}\n{_search_path_code(environment)}\n"
        f"from {main.__module__} import {main.__name__}\n{main.__name__}()"
    )
    ours, theirs = socket.socketpair()
    with theirs, log.open("ab") as output:
        child = subprocess.Popen(
            [environment.python or sys.executable, "-u", "-c", program, str(os.getpid())],
            env=os.environ | dict(environment.variables),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=() if sys.platform == "win32" else (theirs.fileno(),),
            # A template must not get the terminal's Ctrl-C, which the caller handles.
            start_new_session=main is template_main,
        )
        assert child.stdin is not None
        with child.stdin:
            if sys.platform == "win32":
                pid = _interpreters_pid(child, pid_file, log)
                child.stdin.write(theirs.share(pid))
            else:
                pid = child.pid
                child.stdin.write(str(theirs.fileno()).encode())
    ours.setblocking(True)
    return child, pid, Connection(ours.detach())


def _interpreters_pid(child: "subprocess.Popen[bytes]", pid_file: Path, log: Path) -> int:
    """Return the process id that the interpreter writes to `pid_file`.

    On Windows, a virtual environment's python.exe only launches the real interpreter.
    """
    while child.poll() is None:
        with contextlib.suppress(OSError):
            if (text := pid_file.read_text()).endswith("\n"):
                return int(text)
        time.sleep(0.01)
    raise InputError(
        f"The new Python process exited during start-up. {FileLog(log).close()}".strip()
    )


def _search_path_code(environment: Environment) -> str:
    """Return the code that lets a new interpreter import benchlib."""
    if environment != Environment():
        return _SHARE_PACKAGES.format(folders={name: _folder_of(name) for name in SHARED_PACKAGES})
    # The working folder is left out, because a file there may have a library's name.
    path = [folder for folder in _search_path() if folder and Path(folder) != Path.cwd()]
    return f"sys.path[:] = {[*path, _folder_of('benchlib')]!r}"


def _folder_of(name: str) -> str:
    """Return the entry of the search path under which a module or package is found."""
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    folder = Path(spec.origin).parent
    return str(folder.parent if spec.submodule_search_locations else folder)
