"""Puts the machine under load from other processes, in random bursts."""

import contextlib
import math
import subprocess
import sys
from collections.abc import Iterator

from benchlib.machine.quotas import usable_cores

# This script exits when its stdin is closed, so that a killed caller leaves no load behind.
_NEIGHBOUR = """
import os, random, sys, threading, time
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
print(flush=True)
working = random.random() < 0.5
while True:
    end = time.monotonic() + random.uniform(0.1, 1)
    while time.monotonic() < end:
        sum(range(10_000)) if working else time.sleep(max(0, end - time.monotonic()))
    working = not working
"""


@contextlib.contextmanager
def bursty_load() -> Iterator[list[int]]:
    """Start a process per core that alternates between work and sleep, and yield their ids.

    Each period lasts 0.1 to 1 s.
    """
    command = [sys.executable, "-I", "-S", "-c", _NEIGHBOUR]
    with contextlib.ExitStack() as stack:
        neighbours = []
        for _ in range(math.ceil(usable_cores())):
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            neighbours.append(stack.enter_context(process))
            stack.callback(neighbours[-1].kill)
        for neighbour in neighbours:
            assert neighbour.stdout is not None
            neighbour.stdout.readline()
        yield [neighbour.pid for neighbour in neighbours]
