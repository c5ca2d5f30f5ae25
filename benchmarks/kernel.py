"""`%%compare` in a real kernel: `python benchmarks/kernel.py OTHER [large|MiniLM] [REPEATS]`.

OTHER is the folder of another version's checkout. The two versions take turns, each time in a new
kernel, on a model of 250 MB or on all-MiniLM-L6-v2. It needs Linux for the memory figures.
"""

import contextlib
import os
import re
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import psutil
from jupyter_client.manager import run_kernel

# The batch is chosen so that a call takes about 50 ms.
LARGE = """
import timeit, torch
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(15))).requires_grad_(False)
def distance(x):
    return abs(min(timeit.repeat(lambda: model(x), number=1, repeat=3)) - 0.05)
x = min((torch.randn(n, 2048) for n in (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)), key=distance)
"""
MINILM = """
import torch, transformers
model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
model, x = model.eval().requires_grad_(False), torch.randint(1000, 2000, (4, 64))
"""
MODELS = {"large": LARGE, "MiniLM": MINILM}
CELL = "%%compare\nmodel(x)\nmodel(x.clone())"


def used_bytes(kernel: psutil.Process, scratch: Path) -> tuple[int, int]:
    """The private memory of the kernel and all its workers, and the size of its temporary files."""
    memory = files = 0
    for process in (kernel, *kernel.children(recursive=True)):
        with contextlib.suppress(OSError, TypeError):
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            memory += 1024 * int(re.search(r"Pss_Anon: +(\d+)", text)[1])
    with contextlib.suppress(OSError):
        files = sum(file.stat().st_size for file in scratch.rglob("*"))
    return memory, files


def one_kernel(checkout: Path, scratch: Path, model: str) -> list[float]:
    """Two comparisons' seconds, and the MB that a third adds in memory and in files."""
    variables = os.environ | {"PYTHONPATH": str(checkout), "TMPDIR": str(scratch)}
    with run_kernel(cwd=scratch, env=variables) as client:

        def run(code: str) -> float:
            start = time.perf_counter()
            reply = client.execute_interactive(code, output_hook=lambda _: None)
            assert reply["content"]["status"] == "ok", reply["content"]
            return time.perf_counter() - start

        run("%load_ext benchlib")
        run(MODELS[model])
        seconds = [run(CELL), run(CELL)]

        # Reading the memory disturbs the timing, so it has a comparison of its own.
        kernel = psutil.Process(client.parent.provisioner.pid)
        readings = [used_bytes(kernel, scratch)]
        (third := threading.Thread(target=run, args=(CELL,))).start()
        while third.is_alive():
            readings.append(used_bytes(kernel, scratch))
            time.sleep(0.05)
    memory, files = ((max(each) - each[0]) / 1e6 for each in zip(*readings, strict=True))
    return [*seconds, memory, files]


def main(other: Path, model: str = "large", repeats: str = "3") -> None:
    checkouts = {"other": other.resolve(), "this": Path(__file__).resolve().parents[1]}
    results: dict[str, list[list[float]]] = {name: [] for name in checkouts}
    line = "{:6} {:.1f} s, then {:.1f} s; {:.0f} MB in memory and {:.0f} MB in files"
    for _ in range(int(repeats)):
        for name, checkout in checkouts.items():
            with tempfile.TemporaryDirectory() as scratch:
                results[name].append(one_kernel(checkout, Path(scratch), model))
            print(line.format(name, *results[name][-1]), flush=True)
    theirs, ours = (list(map(median, zip(*rows, strict=True))) for rows in results.values())
    print(f"This over the other: {ours[0] / theirs[0]:.2f}, then {ours[1] / theirs[1]:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
