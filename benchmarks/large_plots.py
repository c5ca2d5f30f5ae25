"""Times each plot, with both of its images, on 15,000 cases: `python benchmarks/large_plots.py`."""

import random
import sys
import time
from pathlib import Path

from benchlib import grid, notebook, plots

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from invented_runs import invented

cases = grid(function=[f"f{i}" for i in range(75)], n=range(1, 21), k=range(5), v=["old", "new"])
rng = random.Random(0)
times = [[rng.uniform(1, 1.2) * 1e-3 for _ in range(5)] for _ in cases]
run = invented(cases, times, compare="v", phases={"forward": 0.4, "backward": 0.6})
for name, show in {
    "the statistics, once": run.table,
    "phases": lambda: plots.phases(run)._repr_mimebundle_(),
    "speedups": lambda: plots.speedups(run)._repr_mimebundle_(),
    "heat_map": lambda: plots.heat_map(run, "function", "n")._repr_mimebundle_(),
    "scaling": lambda: plots.scaling(run, "n")._repr_mimebundle_(),
    "samples": lambda: plots.samples(run)._repr_mimebundle_(),
    "findings": lambda: notebook.findings(run, []),
    "table": lambda: notebook.table(run),
}.items():
    start = time.perf_counter()
    show()
    print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)
