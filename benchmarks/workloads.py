"""Sets the generation and training_loop notebooks against plain scripts. Run it when idle.

`python benchmarks/workloads.py generation` downloads two models, and takes turns with
`model.generate`. `python benchmarks/workloads.py training` times real epochs of three loops, before
and after the recommended lines are pasted. Each part takes five to ten minutes.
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

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT, TOKENS, TURNS = 32, 12, 4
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


def plain_generation(model: Any) -> tuple[float, float]:
    """The time to the first token, and that of the others."""
    moments = []

    def note(ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        moments.append(time.perf_counter())
        return torch.zeros(1, dtype=torch.bool)

    ids, start = torch.randint(1000, (1, PROMPT)), time.perf_counter()
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "pad_token_id": 0}
    model.generate(ids, attention_mask=torch.ones_like(ids), stopping_criteria=[note], **lengths)
    return moments[0] - start, moments[-1] - moments[0]


def wrong_position(model: Any, example_inputs: Any) -> Any:
    forward = model.forward

    def shifted(position_ids: torch.Tensor, **more: Any) -> Any:
        return forward(position_ids=position_ids + (position_ids.shape[1] == 1), **more)

    model.forward = shifted
    return model


def generation() -> None:
    for name in MODELS:
        values = {"prompt_length": PROMPT, "batch": 1, "new_tokens": TOKENS}
        changes = ["bfloat16", wrong_position]
        book = run_cells("generation", "benchlib.measure", model=name, changes=changes, **values)
        ratios = []
        for _ in range(TURNS):
            plain = [plain_generation(book["original"]) for _ in range(3)][1:]
            cases = benchlib.grid(prompt=PROMPT, batch=1)
            row = benchlib.measure(book["generation"], cases, rounds=3).table().iloc[0]
            plain += [plain_generation(book["original"]) for _ in range(3)][1:]
            first_s, next_s = map(fmean, zip(*plain, strict=True))
            ratios.append((row.first_token_s / first_s, next_s / row.next_tokens_s))
        first, rate = map(median, zip(*ratios, strict=True))
        print(f"{name}, over the script's: first token {first:.2f}, tokens/s {rate:.2f}")
        cases = benchlib.grid(change=["unchanged", *book["tried"].names])
        options = {"compare": "change", "check": book["same_logits"], "rounds": 1}
        table = benchlib.measure(book["changed_generation"], cases, **options).table()
        print(table[["change", "status", "error", "reason"]].to_string(), flush=True)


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
        options = book["SETTINGS"][book["best_setting"]]
        lines = repr(book["tried"].recipe(book["best_change"]))
        predicted, ratios = book["confirmed"].epoch_s, []
        for turn in range(3):
            if turn:
                settings = book["settings"] | {"out": None, "compare": "variant"}
                again = benchlib.measure(book["proposed"], book["both"], **settings)
                predicted = book["epochs"](again, "variant").epoch_s
            real = [real_epoch(shape, {}, ""), real_epoch(shape, options, lines)]
            ratios.append((predicted / real).round(2).tolist())
        before, after = zip(*ratios, strict=True)
        gain = book["confirmed"].speedup.iloc[-1]
        print(f"{truth}: called {book['bound']}; predicted over real {before}")
        print(f"  with {book['label']}, {gain:.2f}x: {after}", flush=True)


if __name__ == "__main__":
    commands = {"generation": generation, "training": training, "epoch": print_epoch}
    commands[sys.argv[1]](*sys.argv[2:])
