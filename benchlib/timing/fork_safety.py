"""Decides, before any timing, whether forks of this process can do the work.

A fork has none of its parent's other threads, and must not share its sockets and child processes.
If the work may need one of those, it runs in the caller.
"""

import asyncio
import concurrent.futures
import io
import multiprocessing.connection
import multiprocessing.pool
import multiprocessing.process
import multiprocessing.queues
import os
import queue
import socket
import subprocess
import sys
import threading
import types
from collections.abc import Iterable
from typing import Any

import torch

from benchlib.machine.devices import has_started_cuda
from benchlib.machine.libraries import is_users_file
from benchlib.machine.threads import thread_names
from benchlib.values.reach import is_native, names_in

FORK_VARIABLE = "BENCHLIB_FORK"

_CONNECTIONS = (
    multiprocessing.process.BaseProcess,
    multiprocessing.connection._ConnectionBase,
    multiprocessing.pool.Pool,
    multiprocessing.queues.Queue,
    subprocess.Popen,
    socket.socket,
    io.BufferedRandom,
)
_THREAD_HANDLES = (
    threading.Thread,
    threading.Event,
    queue.Queue,
    queue.SimpleQueue,
    concurrent.futures.Executor,
    concurrent.futures.Future,
    asyncio.AbstractEventLoop,
)
# These libraries keep threads or connections for the whole process.
_LIBRARIES_WITH_THREADS = frozenset(
    {
        *("cupy", "cv2", "dask", "duckdb", "grpc", "jax", "jaxlib", "numexpr", "onnxruntime"),
        *("openvino", "polars", "pyarrow", "ray", "sqlite3", "tensorflow", "tokenizers"),
    }
)
# The compiled objects of these libraries are known to be plain data. Any other may own a thread.
_LIBRARIES_WITHOUT_THREADS = frozenset(
    {"PIL", "matplotlib", "numba", "numpy", "pandas", "pydantic_core", "regex", "scipy", "torch"}
)
_INTER_OP_THREAD_NAMES = frozenset({"pt_thread_pool", "PTThreadPool"})
_TORCHSCRIPT = (torch.jit.ScriptModule, torch.ScriptFunction, torch._C.CompilationUnit)


def system_can_fork() -> bool:
    return sys.platform == "linux" and os.environ.get(FORK_VARIABLE) != "0"


def obstacle_to_forking(values: Iterable[Any]) -> str:
    """Return why a fork cannot run the benchmark, or "" if it can.

    `values` are all the objects that the benchmark can reach.
    """
    if not system_can_fork():
        is_switched_off = sys.platform == "linux"
        return f"{FORK_VARIABLE} is 0" if is_switched_off else "this system has no safe fork"
    if has_started_cuda():
        return "the caller has opened CUDA"
    # A collective operation can be hidden in any library, so `values` would not reveal it.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "the caller has a torch.distributed process group, whose threads a fork would lose"
    threads = thread_names()
    if "pt_autograd_0" in threads:  # torch.compile starts it, even on a machine without a GPU
        return "autograd has started its threads, after which torch refuses a backward in a fork"
    has_inter_op_threads = not _INTER_OP_THREAD_NAMES.isdisjoint(threads)
    for value in values:
        kind = type(value)
        if issubclass(kind, _CONNECTIONS + _THREAD_HANDLES):
            return f"the work holds a {kind.__name__}, which a fork can't use"
        if has_inter_op_threads and issubclass(kind, _TORCHSCRIPT):
            return "the work may need torch's inter-op threads, which a fork would lose"
        if library := _library_with_threads(value):
            return f"the work uses {library}, whose threads or connections a fork would lose"
    return ""


def _library_with_threads(value: Any) -> str:
    """Return a library that the value comes from or imports and that may have threads, or ""."""
    kind = type(value)
    if is_native(kind) and _package(kind.__module__) not in _LIBRARIES_WITHOUT_THREADS:
        return _package(kind.__module__)
    modules = [kind.__module__]
    if issubclass(kind, types.ModuleType):
        modules.append(vars(value).get("__name__"))
    elif issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
        modules.append(value.__module__)
    if kind is types.FunctionType and is_users_file(value.__code__.co_filename):
        modules += [name for name in names_in(value.__code__).imported if name in sys.modules]
    return min(_LIBRARIES_WITH_THREADS.intersection(map(_package, modules)), default="")


def _package(module: object) -> str:
    return str(module).partition(".")[0]
