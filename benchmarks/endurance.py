"""Does a busy kernel survive? `python benchmarks/endurance.py [COMPARISONS [INTERRUPTS]]`.

The kernel holds a model, a DataLoader with workers, and a thread that keeps computing. Each
interrupt comes at a random moment of a comparison. It goes to the kernel alone, since
Jupyter's own would also end the DataLoader's workers. It needs Linux.
"""

import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter

import psutil
from jupyter_client.manager import run_kernel

TIMEOUT_S = 60
KERNEL = """
%load_ext benchlib
import threading, time, torch
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
x, weights = torch.randn(64, 256), [p.detach().clone() for p in model.parameters()]
loader = torch.utils.data.DataLoader(range(8), 2, num_workers=2, persistent_workers=True)
batches, steps = [batch.tolist() for batch in loader], 0

def keep_computing():
    global steps
    while True:
        steps += torch.randn(200, 200).sum().isfinite().item()
        time.sleep(0.002)

threading.Thread(target=keep_computing, daemon=True).start()
"""
CELL = "%%compare rounds=3 seconds=0.03\nmodel(x)\nmodel(x.clone())"
IS_WHOLE = """
before = steps; time.sleep(0.5); assert steps > before
assert [batch.tolist() for batch in loader] == batches
assert all(map(torch.equal, model.parameters(), weights))
"""


def main(comparisons: int = 200, interrupts: int = 20) -> None:
    with tempfile.TemporaryDirectory() as folder, run_kernel(cwd=folder) as client:

        def run(code: str) -> str:
            reply = client.execute_interactive(code, timeout=TIMEOUT_S, output_hook=lambda _: None)
            return reply["content"].get("ename", "ok")

        assert run(KERNEL) == "ok"
        kernel = psutil.Process(client.parent.provisioner.pid)
        children, outcomes, seconds = set(kernel.children(recursive=True)), Counter(), 0.5
        plan = [False] * comparisons + [True] * interrupts
        for is_interrupted in random.sample(plan, len(plan)):
            start = time.perf_counter()
            if is_interrupted:
                delay_s = random.uniform(0.02, seconds)
                threading.Timer(delay_s, kernel.send_signal, [signal.SIGINT]).start()
                outcomes[f"interrupted: {run(CELL.replace('rounds=3', 'rounds=300'))}"] += 1
            else:
                outcomes[f"compared: {run(CELL)}"] += 1
                seconds = time.perf_counter() - start
            outcomes["processes left"] += len(set(kernel.children(recursive=True)) - children)
        print(dict(outcomes), "The kernel's own objects:", run(IS_WHOLE))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
