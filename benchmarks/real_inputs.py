"""Does `compare` agree with a plain loop over 1,000 new inputs? Run it on an idle machine.

`python benchmarks/real_inputs.py [NAME ...]` takes about ten minutes for all five comparisons. The
first needs transformers and all-MiniLM-L6-v2. Its sentences are those of Python's own help topics.
"""

import functools
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import benchlib

CALLS = 1000
TURN_S = 0.05
SEEDS = range(5)
SLACK = 1.05
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Pair(NamedTuple):
    baseline: Callable[..., Any]
    candidate: Callable[..., Any]
    inputs: Callable[[], tuple[Any, ...]]


def padding() -> Pair:
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(MODEL).eval(), AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(" ".join(topics.values()).split())
    sentences = [s for s in re.split(r"(?<=[.?!]) ", text) if len(s) > 10]
    tokens = tokenizer(sentences, truncation=True, max_length=128)["input_ids"]

    @torch.no_grad()
    def embed(batch: list[list[int]], length: int) -> torch.Tensor:
        ids = torch.tensor([row + [0] * (length - len(row)) for row in batch])
        return model(input_ids=ids, attention_mask=(ids != 0).long()).last_hidden_state[:, 0]

    return Pair(
        lambda batch: embed(batch, 128),
        lambda batch: embed(batch, max(map(len, batch))),
        lambda: (random.sample(tokens, 2),),
    )


def sorts() -> Pair:
    return Pair(
        np.sort,
        lambda values: torch.from_numpy(values).sort().values,
        lambda: (np.random.randint(0, 1 << 30, 1000),),
    )


def early_exit() -> Pair:
    def by_chunks(values: np.ndarray) -> bool:
        return any((np.sin(chunk) > 0.99999999).any() for chunk in values.reshape(20, -1))

    return Pair(
        lambda values: bool((np.sin(values) > 0.99999999).any()),
        by_chunks,
        lambda: (np.random.rand(20_000) * 3,),
    )


def memoised() -> Pair:
    def digits(number: int) -> int:
        return sum(map(int, str(number**300)))

    return Pair(digits, functools.cache(digits), lambda: (random.randrange(10**9, 10**10),))


def plain_loop(pair: Pair) -> float:
    """Each input is drawn just before its call. The sides take turns, as the machine's speed moves.

    A turn is long, because the first calls after a change of sides are slow.
    """

    def seconds(side: int, first: int, calls: int) -> float:
        random.seed(first), np.random.seed(first), torch.manual_seed(first)
        total = 0.0
        for _ in range(calls):
            arguments, start = pair.inputs(), time.perf_counter()
            pair[side](*arguments)
            total += time.perf_counter() - start
        return total

    offset, totals = time.time_ns() % 10**9, [0.0, 0.0]
    seconds(1, offset - 2, 10), seconds(0, offset - 2, 10)  # a warm-up
    calls = min(CALLS, max(10, round(10 * TURN_S / seconds(0, offset - 1, 10))))
    for turn, first in enumerate(range(0, CALLS, calls)):
        for side in (turn % 2, 1 - turn % 2):
            totals[side] += seconds(side, offset + first, calls)
    return totals[0] / totals[1]


class SlowItems(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 10 * CALLS

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.008)  # as for reading a file
        return torch.full((128, 256), index / 1e4)


def training_step(workers: int) -> Callable[[], None]:
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batches = iter(DataLoader(SlowItems(), batch_size=None, num_workers=workers))

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := model(next(batches)).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return step


def loader_loop() -> float:
    torch.set_num_threads(1)
    totals = []
    for workers in (0, 1):
        (step := training_step(workers))()
        start = time.perf_counter()
        for _ in range(CALLS):
            step()
        totals.append(time.perf_counter() - start)
    return totals[0] / totals[1]


def loader_answers() -> Iterator[tuple[float, Any]]:
    cases, truth = benchlib.grid(workers=[0, 1]), loader_loop()
    for seed in SEEDS:
        yield (
            truth,
            benchlib.measure(
                training_step, cases, compare="workers", seed=seed, threads=1, progress=False
            ),
        )


def answers(make: Callable[[], Pair]) -> Iterator[tuple[float, Any]]:
    """A loop runs beside each comparison, since the ratio too moves with the machine."""
    pair = make()
    for seed in SEEDS:
        yield plain_loop(pair), benchlib.compare(*pair, seed=seed, progress=False).run


COMPARISONS = {
    **{
        make.__name__: functools.partial(answers, make)
        for make in (padding, sorts, early_exit, memoised)
    },
    "loader": loader_answers,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or COMPARISONS:
        for truth, run in COMPARISONS[name]():
            row = run.results[1]
            agrees = row.gain and row.speedup_low / SLACK <= truth <= row.speedup_high * SLACK
            found = (
                "{:.3f} [{:.3f}, {:.3f}]".format(*vars(row.gain).values())
                if row.gain
                else row.reason
            )
            print(
                f"{name}: loop {truth:.3f}, benchlib {found}, {row.inputs} inputs:",
                "agrees" if agrees else "DIFFERS",
                *row.warnings,
            )
