"""How `benchlib diff` grows with a run: `python benchmarks/large_diff.py`, when idle.

One case is measured twice with the default settings, and its records are copied for all the others.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import benchlib

# A child's ru_maxrss starts from its parent's, so the command reports its own peak.
COMMAND = """
import atexit, benchlib.cli
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024
atexit.register(lambda: print(peak()))
benchlib.cli.main()
"""


def multiplied(run: benchlib.Run, count: int) -> Path:
    folder = run.folder.with_name(f"{run.folder.name}-{count}")
    folder.mkdir()
    cases = [{"benchmark": "copy", "n": n} for n in range(count)]
    (folder / "manifest.json").write_text(json.dumps(run.manifest | {"cases": cases}))
    with (folder / "trials.jsonl").open("w") as file:
        for line in (run.folder / "trials.jsonl").read_text().splitlines(keepends=True):
            file.writelines(line.replace('"case":0', f'"case":{n}') for n in range(count))
    return folder


with tempfile.TemporaryDirectory() as scratch:
    runs = [benchlib.measure(lambda: int, out=Path(scratch, name)) for name in ("old", "new")]
    for count in (1, 1_500, 15_000):
        command = [sys.executable, "-c", COMMAND, "diff", *(multiplied(r, count) for r in runs)]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        print(
            f"{count:,} cases: {time.perf_counter() - start:.1f} s, {done.stdout.split()[-1]} MiB"
        )
