"""Free memory that stays resident would let a call allocate unseen."""

import subprocess
import sys

import pytest

# A meter changes the allocator for good, so each test has a new process.
SCRIPT = """
import mmap, threading
from benchlib.machine.memory import HostMeter

def print_peak(has_gap):
    bytes(30 << 20)  # raises glibc's limits, so that smaller blocks stay in the heap
    blocks = [b"x" * (size << 20) for size in ([24, 1] if has_gap else [24])]
    del blocks[0]
    meter = HostMeter()
    meter.held()
    print(meter.peak(lambda: len(b"x" * (16 << 20))) / 2**20)
"""
STARTS = {
    "in a thread": "threading.Thread(target=print_peak, args=[False]).start()",
    "with many mappings": "maps = [mmap.mmap(-1, 1) for _ in range(5000)]; print_peak(True)",
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the meter")
@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_free_memory_in_the_heap_hides_no_peak(start):
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT + start])
    assert float(printed) == pytest.approx(16, abs=1)
