"""Sets the generation and training_loop notebooks against plain scripts. Run it when idle.

`python benchmarks/workloads.py generation` downloads three models, and takes turns with a
script that calls `model.generate`. `python benchmarks/workloads.py training` times real epochs of
three loops, before and after the recommended lines are pasted. Each part takes five to ten minutes.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

import nbformat
import torch
from torch import nn
from torch.utils.data import DataLoader

import benchlib

# The model, and how it decodes.
GENERATORS = (
    ("distilbert/distilgpt2", {}),
    ("distilbert/distilgpt2", {"do_sample": True, "top_p": 0.9}),
    ("google-t5/t5-small", {}),
    ("google/flan-t5-small", {"num_beams": 4}),
)
PROMPT, TOKENS, TURNS = 32, 12, 3
# The milliseconds that an example takes to load, the model's width, and the loader's workers.
LOOPS = {
    "bound by loading": (4, 256, 0),
    "bound by the step": (0.05, 1024, 0),
    "balanced": (None, 1024, 0),  # as long as the step takes on this machine
}


def run_cells(name: str, until: str, **values: Any) -> dict[str, Any]:
    """The notebook's variables, just before the first cell that holds the text `until`."""
    book = nbformat.read(Path(__file__).parents[1] / f"notebooks/{name}.ipynb", 4)
    first, *cells = (cell.source for cell in book.cells if cell.cell_type == "code")
    variables: dict[str, Any] = {"__name__": "__main__"}
    exec(first, variables)
    variables |= values | {"out": tempfile.mkdtemp()}
    for source in cells:
        if until in source:
            break
        exec(source, variables)
    return variables


def serve_generation(request: str) -> None:
    """A plain script. For each line of input, it times the first token and the others."""
    import transformers

    name, options = json.loads(request)
    kind = "AutoModelForSeq2SeqLM" if "t5" in name else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(name)

    def seconds(tokens: int) -> float:
        ids, start = torch.randint(1000, (1, PROMPT)), time.perf_counter()
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        model.generate(ids, attention_mask=torch.ones_like(ids), **lengths, **options)
        return time.perf_counter() - start

    for _ in sys.stdin:
        first, whole = (fmean([seconds(n) for _ in range(5)][1:]) for n in (1, TOKENS))
        print(json.dumps([first, whole - first]), flush=True)


def generation() -> None:
    for name, options in GENERATORS:
        values = {"prompt_length": PROMPT, "batch": 1, "new_tokens": TOKENS, "changes": None}
        decoding = [f"{key}={value}" for key, value in options.items()] or None
        book = run_cells("generation", "benchlib.measure", model=name, decoding=decoding, **values)
        command = [sys.executable, __file__, "generate", json.dumps([name, options])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, text=True, bufsize=1, **pipes) as script:
            plain, ratios = [ask(script)], []
            for _ in range(TURNS):
                cases = benchlib.grid(prompt=PROMPT, batch=1)
                row = benchlib.measure(book["generation"], cases, seconds=1).table().iloc[0]
                plain.append(ask(script))
                first_s, next_s = map(fmean, zip(*plain[-2:], strict=True))
                ratios.append((row.first_token_s / first_s, next_s / row.next_tokens_s))
        first, rate = map(median, zip(*ratios, strict=True))
        print(f"{name} by {row.decoding}, over the script's:")
        print(f"  first token {first:.2f}, tokens/s {rate:.2f}", flush=True)


def ask(script: Any) -> list[float]:
    script.stdin.write("\n")
    return json.loads(script.stdout.readline())


class Examples(torch.utils.data.Dataset):
    def __init__(self, load_ms: float) -> None:
        self.load_s = load_ms / 1000

    def __len__(self) -> int:
        return 16 * 60

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        end = time.thread_time() + self.load_s
        while time.thread_time() < end:
            pass
        return torch.rand(256), index % 4


def parts(load_ms: float, width: int, workers: int) -> dict[str, Any]:
    layers = nn.Linear(256, width), nn.ReLU(), nn.Linear(width, 2 * width), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(2 * width, 4))
    return {
        "model": model,
        "data": DataLoader(Examples(load_ms), 16, shuffle=True, num_workers=workers),
        "optimizer": torch.optim.AdamW(model.parameters()),
        "loss": nn.CrossEntropyLoss(),
    }


def print_epoch(request: str) -> None:
    """A plain script. Its first epoch is not counted."""
    shape, options, lines = json.loads(request)
    made = parts(*shape)
    loader = DataLoader(made["data"].dataset, 16, shuffle=True, **options)
    exec(lines, made)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for inputs, target in loader:
            made["optimizer"].zero_grad()
            made["loss"](made["model"](inputs), target).backward()
            made["optimizer"].step()
        times.append(time.perf_counter() - start)
    print(fmean(times[1:]))


def real_epoch(*request: Any) -> float:
    return float(subprocess.check_output([sys.executable, __file__, "epoch", json.dumps(request)]))


def training(*names: str) -> None:
    """The notebook's last measurement is repeated, by turns with the scripts."""
    for truth, shape in ((name, LOOPS[name]) for name in names or LOOPS):
        if shape[0] is None:
            shape = (1000 * real_epoch((0, *shape[1:]), {}, "") / len(Examples(0)), *shape[1:])
        values = {"workers": [0, 2], "changes": ["fused_optimizer", "allocator"], "seconds": 0.6}
        book = run_cells(
            "training_loop", "plots.phases", factory=lambda s=shape: parts(*s), **values
        )
        options = book["loaders"].settings[book["best_setting"]]
        lines = repr(book["tried"].recipe(book["best_change"]))
        confirmed = book["epochs"].predict(
            book["confirmation"].table(), "variant", book["epoch_length"]
        )
        predicted, ratios = confirmed.epoch_s, []
        for turn in range(3):
            if turn:
                settings = book["settings"] | {"out": None, "compare": "variant"}
                again = benchlib.measure(book["proposed"], book["cases"], **settings)
                predicted = (
                    book["epochs"].predict(again.table(), "variant", book["epoch_length"]).epoch_s
                )
            real = [real_epoch(shape, {}, ""), real_epoch(shape, options, lines)]
            ratios.append((predicted / real).round(2).tolist())
        before, after = zip(*ratios, strict=True)
        gain = confirmed.speedup.iloc[-1]
        print(f"{truth}: predicted over real {before}. {book['sentences'][0]}")
        print(f"  with {book['label']}, {gain:.2f}x: {after}", flush=True)


if __name__ == "__main__":
    commands = {"generation": generation, "training": training, "epoch": print_epoch}
    commands["generate"] = serve_generation
    commands[sys.argv[1]](*sys.argv[2:])
