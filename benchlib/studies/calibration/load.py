"""Other work on the machine, in bursts."""

import contextlib
import math
import subprocess
import sys
from collections.abc import Iterator

from benchlib.machine.quotas import usable_cores

# It exits when its input is closed, so that a killed caller leaves no load behind.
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
    """A process for each core, working and sleeping for 0.1 to 1 s by turns. Yields the ids."""
    command, pipe = [sys.executable, "-I", "-S", "-c", _NEIGHBOUR], subprocess.PIPE
    with contextlib.ExitStack() as stack:
        neighbours = []
        for _ in range(math.ceil(usable_cores())):
            neighbours.append(
                stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
            )
            stack.callback(neighbours[-1].kill)
        for neighbour in neighbours:
            assert neighbour.stdout is not None
            neighbour.stdout.readline()
        yield [neighbour.pid for neighbour in neighbours]
