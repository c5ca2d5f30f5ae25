"""Holds the model notebook to its promises: `python benchmarks/tuning.py PART [RUNS]`.

`minilm`, `resnet50` and `mobilenet` run the notebook's inference at one batch size. Its recipes
are then pasted into fresh scripts, which take turns with the unchanged model at its best, timed
without benchlib.
`minilm` downloads sentence-transformers/all-MiniLM-L6-v2. `nothing RUNS` counts the
recommendations for a model that no change can help.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import papermill
import torch
from bs4 import BeautifulSoup

import benchlib
from benchlib.studies import model as own_model
from benchlib.studies.model import tuning
from benchlib.studies.model.changes import threads_of

NOTEBOOK = Path(__file__).resolve().parents[1] / "notebooks/model.ipynb"
TURNS = 25
MINILM = """
from transformers import AutoModel, AutoTokenizer
NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat sat quietly on the warm windowsill all afternoon.",
    "Interest rates rose again after the central bank met on Tuesday.",
    "How do I reset the password of my account?",
    "A new study links regular sleep to better memory in older adults.",
    "The train to Lyon leaves at half past nine.",
    "She repaired the bicycle with a borrowed wrench.",
    "Heavy rain is expected along the coast this weekend.",
    "This recipe needs two eggs, some flour and a little patience.",
]
def build():
    return AutoModel.from_pretrained(NAME)
def inputs(batch):
    texts = (SENTENCES * batch)[:batch]
    return dict(AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt"))
"""
RESNET = """
import torch, torchvision
def build():
    return torchvision.models.resnet50()
def inputs(batch):
    return {"x": torch.randn(batch, 3, 224, 224)}
"""
PARTS = {
    "minilm": (MINILM, 8, {"model": "net.py:build", "inputs": "net.py:inputs"}),
    "resnet50": (RESNET, 1, {"model": "resnet50"}),
    "mobilenet": (
        RESNET.replace("resnet50", "mobilenet_v3_small"),
        1,
        {"model": "mobilenet_v3_small"},
    ),
}
SCRIPT = """
import statistics, sys, time, torch
from net import build, inputs
model, example_inputs = build().eval(), inputs({batch})
{recipe}
print("ready", flush=True)
for _ in sys.stdin:
    times = []
    while len(times) < 4 or sum(times) < 0.2:
        start = time.perf_counter()
        with torch.no_grad():
            model(**example_inputs)
        times.append(time.perf_counter() - start)
    time.sleep(0.15)  # idle threads spin for a while
    print(statistics.fmean(times[len(times) // 4 :]), flush=True)
"""


def run_notebook(folder: Path, parameters: dict[str, object]) -> dict[str, str]:
    """Prints its findings, and returns its recipes."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")  # so that it is empty
    start, out = time.monotonic(), folder / "out.ipynb"
    papermill.execute_notebook(NOTEBOOK, out, parameters, cwd=folder, progress_bar=False)
    print(f"The notebook took {time.monotonic() - start:.0f} s.")
    outputs = [o for cell in json.loads(out.read_text())["cells"] for o in cell.get("outputs", ())]
    markup = "".join("".join(o.get("data", {}).get("text/html", "")) for o in outputs)
    page = BeautifulSoup(markup, "html.parser")
    print(*(item.get_text() for item in page.select(".benchlib-findings li")), sep="\n")
    blocks = page.select(".benchlib-recipe")
    return {
        f"pasted, {block.find_previous('b').get_text()[:-1]}": block.get_text() for block in blocks
    }


def time_scripts(folder: Path, batch: int, recipes: dict[str, str]) -> None:
    scripts = {}
    for number, (name, recipe) in enumerate(recipes.items()):
        (own := folder / f"script-{number}").mkdir()
        (own / "net.py").write_text((folder / "net.py").read_text())
        (own / "script.py").write_text(SCRIPT.format(batch=batch, recipe=recipe))
        scripts[name] = subprocess.Popen(
            [sys.executable, "script.py"], cwd=own, text=True, bufsize=1,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
        )  # fmt: skip
        if "ready\n" not in scripts[name].stdout:
            sys.exit(f"This script failed: {name}")
    times: dict[str, list[float]] = {name: [] for name in scripts}
    for _ in range(TURNS):
        for name, script in scripts.items():
            script.stdin.write("\n")
            times[name].append(float(script.stdout.readline()))
    for name, script in scripts.items():
        script.communicate()
        ratios = [old / new for old, new in zip(times["unchanged"], times[name], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        spread = f"half of the turns gave {low:.2f} to {high:.2f}"
        print(f"{name}: {1000 * statistics.median(times[name]):.2f} ms, {middle:.2f}x; {spread}")


class OneProduct(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ x


def nothing(runs: int) -> None:
    changes = ["allocator", "fuse", lambda model, _: model, lambda model, _: model.forward]
    subject = own_model.Subject(OneProduct, shape="512x512")
    search, quiet = own_model.Search(subject, changes, "inference", 1), 0
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as out:
            settings = {"out": out, "progress": False}
            tuned = tuning.tune(search.workload, search.candidates(1), settings, 6, search)
            quiet += tuned.winner is None
            print(tuned.sentences("one product")[0], flush=True)
    print(f"Nothing was recommended in {quiet} of {runs} runs.")


if __name__ == "__main__":
    if sys.argv[1] == "nothing":
        nothing(int(sys.argv[2]))
    else:
        source, batch, parameters = PARTS[sys.argv[1]]
        with tempfile.TemporaryDirectory() as name:
            (Path(name) / "net.py").write_text(source)
            fixed = {"batch": batch, "modes": "inference", "out": "run"}
            recipes = run_notebook(Path(name), parameters | fixed)
            confirmed = benchlib.load(Path(name) / "run/confirmation").table()
            print(confirmed[["changes", "mean_s", "speedup", "speedup_low", "speedup_high"]])
            threads = threads_of(confirmed.changes[0])
            unchanged = f"torch.set_num_threads({threads})" if threads else ""
            time_scripts(Path(name), batch, {"unchanged": unchanged, **recipes})
