"""The functions with which a new interpreter starts. `processes/interpreters.py` launches them."""

import contextlib
import gc
import os
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection

import psutil

from benchlib.spec.job import Job
from benchlib.timing.host_state import HostKind
from benchlib.timing.processes import serving
from benchlib.timing.processes.pages import pass_on_library_pages
from benchlib.timing.processes.process import answer_command, kill_descendants
from benchlib.timing.processes.template import Template
from benchlib.timing.user_code import UserCode


def template_main() -> None:
    """Run a base template, which has imported torch and none of the user's code."""
    connection = _inherited_connection()
    gc.freeze()
    pass_on_library_pages()
    Template(connection).serve()
    os._exit(0)


def host_main() -> None:
    """Run a host that is not forked, for systems on which forking is unsafe."""
    connection = _inherited_connection()
    if hasattr(os, "setpgid"):
        # If the caller dies while this host is suspended, the kernel then sends it SIGHUP.
        os.setpgid(0, 0)
    threading.Thread(target=_exit_with_parent, args=(int(sys.argv[1]),), daemon=True).start()
    answer_command(connection, server=connection)  # the command is `become_host`
    os._exit(0)


def become_host(connection: Connection, job: Job, code: UserCode, kind: HostKind, log: str) -> None:
    """Turn this process into a host, and serve until the connection closes.

    This is the first command that `host_main` receives. It never returns, so it sends its own
    answer.
    """
    serving.apply_job(job)
    connection.send(None)
    serving.serve_as_host(connection, job, code, kind, log)
    os._exit(0)


def _inherited_connection() -> Connection:
    """Return the connection to the caller. Standard input says which socket to use."""
    if sys.platform == "win32":
        end = socket.fromshare(sys.stdin.buffer.read())
    else:
        end = socket.socket(fileno=int(sys.stdin.read()))
    end.set_inheritable(False)
    end.setblocking(True)
    return Connection(end.detach())


def _exit_with_parent(parent: int) -> None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    kill_descendants(psutil.Process())
    os._exit(1)
