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
