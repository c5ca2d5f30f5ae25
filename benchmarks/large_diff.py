"""How `benchlib diff` grows with a run: `python benchmarks/large_diff.py`, when idle.

One case is measured twice with the default settings, and its records are copied for all the others.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import benchlib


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
        command = [sys.executable, "-m", "benchlib", "diff", *(multiplied(r, count) for r in runs)]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds = time.perf_counter() - start
        print(
            f"{count:,} cases: {seconds:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB, status {status}"
        )
