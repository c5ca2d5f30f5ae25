import platform
import subprocess
import sys

import pytest

import benchlib


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it knows that layout alone"
)
def test_a_worker_has_the_constants_mapped_that_an_ordinary_process_has(measure):
    """With one of those pages missing, `sigmoid` takes 25 times as long on Zen 5."""
    count = (
        "import psutil, torch\n"
        "kept = max(m.rss for m in psutil.Process().memory_maps(grouped=False)\n"
        "    if 'libtorch_cpu' in m.path and m.perms == 'r--p' and m.size > 20 << 20)\n"
    )

    def setup():
        exec(count, found := {})
        return benchlib.Workload(int, details=lambda: {"kept": found["kept"]})

    ordinary = subprocess.run([sys.executable, "-c", f"{count}print(kept)"], capture_output=True)
    assert measure(setup).table().kept[0] >= 0.9 * int(ordinary.stdout)


SCRIPT_WITH_GAPS = """
import numpy as np
import benchlib

def setup(variant):
    return lambda: sum(part.sum() for part in [np.ones(1 << 17) for _ in range(4)])

np.ones(1 << 17).sum()  # glibc now keeps blocks of 1 MiB in its heap
blocks = [np.ones(1 << 17) for _ in range(40)][::10]
for is_cold in (False, True):
    options = {"rounds": 3, "seconds": 0.02, "threads": 1, "cold_allocator": is_cold}
    cases = benchlib.grid(variant="a b".split())
    row = benchlib.measure(setup, cases, compare="variant", **options).table().iloc[1]
    print(row.page_faults > 100)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="that is glibc's habit")
def test_a_cold_allocator_pays_a_new_scripts_faults_whatever_gaps_the_caller_has():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT_WITH_GAPS], text=True)
    assert printed.splitlines() == ["False", "True"]
