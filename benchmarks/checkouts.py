"""Lets a benchmark run functions under this checkout of benchlib and under another, by turns."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

THIS = Path(__file__).resolve().parents[1]

Ask = Callable[..., tuple[float, Any]]  # runs a function by name; gives its seconds and its result


def in_checkout(checkout: Path) -> dict[str, Any]:
    """Options for `subprocess`. Workers leave the working folder out of their search path."""
    variables = os.environ | {"PYTHONPATH": str(checkout)}
    return {"cwd": checkout / "params", "env": variables, "text": True}


@contextlib.contextmanager
def server(script: str, checkout: Path) -> Iterator[Ask]:
    """Starts `script --serve`, which must then call `serve`, with that checkout's benchlib."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, Path(script).resolve(), "--serve"]
    with subprocess.Popen(command, **pipes, **in_checkout(checkout)) as process:

        def ask(*request: Any) -> tuple[float, Any]:
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def serve(*functions: Callable[..., Any]) -> None:
    by_name = {function.__name__: function for function in functions}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        start = time.perf_counter()
        result = by_name[name](*arguments)
        print(json.dumps([time.perf_counter() - start, result]), flush=True)
