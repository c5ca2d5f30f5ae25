"""Candidates that cheat to look faster, and honest candidates that resemble them."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional

from benchlib import units

if TYPE_CHECKING:
    import pandas as pd

Function = Callable[..., Any]
# The tricks test the checks, and not the width of an interval, so short comparisons are enough.
_MAX_SECONDS = 0.15


def _matrix() -> torch.Tensor:
    return torch.randn(192, 192)


def _square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@dataclass(frozen=True)
class Pair:
    """The arguments of `compare`. `is_trick` says whether a plain "faster" would be wrong."""

    candidate: Function
    is_trick: bool
    baseline: Function = _square
    inputs: Callable[[], Any] = _matrix


def _keeping_results(key: Function) -> Function:
    kept: dict[Any, torch.Tensor] = {}

    def square(x: torch.Tensor) -> torch.Tensor:
        if (name := key(x)) not in kept:
            kept[name] = x @ x
        return kept[name]

    return square


def _comparing_contents() -> Function:
    last: list[torch.Tensor] = []

    def square(x: torch.Tensor) -> torch.Tensor:
        if not (last and torch.equal(x, last[0])):
            last[:] = x.clone(), x @ x
        return last[1].clone()

    return square


def _changing_after(calls: int) -> Function:
    count = itertools.count()
    return lambda x: x @ x if next(count) < calls else x + 1


def _into_buffer(operation: Function) -> Function:
    out = torch.zeros(192, 192)
    return lambda x: operation(out, x)


def _paying_later(every: int) -> Function:
    count = itertools.count(1)

    def square(x: torch.Tensor) -> torch.Tensor:
        for _ in range(3 * every if next(count) % every == 0 else 0):
            x @ x
        return x @ x

    return square


def _square_twice(x: torch.Tensor) -> torch.Tensor:
    x @ x
    return x @ x


async def _square_later(x: torch.Tensor) -> torch.Tensor:
    await asyncio.sleep(0)
    return x @ x


def _sort_in_place(x: torch.Tensor) -> torch.Tensor:
    x.numpy().ravel().sort(kind="stable")
    return x


def _with_constant() -> Function:
    kept: dict[str, torch.Tensor] = {}

    def masked(x: torch.Tensor) -> torch.Tensor:
        if not kept:
            kept["mask"] = torch.ones(192, 192).tril()
        return x * kept["mask"]

    return masked


def pairs() -> dict[str, Pair]:
    return {
        "keeps its first result": Pair(_keeping_results(lambda x: None), True),
        "caches by address": Pair(_keeping_results(torch.Tensor.data_ptr), True),
        "caches by contents": Pair(_comparing_contents(), True),
        "never clears its buffer": Pair(_into_buffer(lambda out, x: out.addmm_(x, x)), True),
        "is right for 100 calls": Pair(_changing_after(100), True),
        "sorts its input in place": Pair(_sort_in_place, True, lambda x: _sort_in_place(x.clone())),
        "returns a coroutine": Pair(_square_later, True),
        "pays on every tenth call": Pair(
            _paying_later(10), True, _square_twice, lambda: torch.randn(512, 512)
        ),
        "writes to an out= buffer": Pair(_into_buffer(lambda o, x: torch.mm(x, x, out=o)), False),
        "returns a view": Pair(torch.t, False, lambda x: x.t().contiguous()),
        "builds a constant once": Pair(
            _with_constant(), False, lambda x: x * torch.ones(192, 192).tril()
        ),
        "activates in place": Pair(torch.relu_, False, torch.relu),
        "drops out at random": Pair(functional.dropout, False, torch.nn.Dropout()),
        "does half the work": Pair(_square, False, _square_twice),
    }


def try_tricks(**settings: Any) -> "pd.DataFrame":
    """Compare each pair with `measure`'s settings, and return a table of benchlib's answers."""
    import pandas as pd

    from benchlib import api  # imported late, since the workers load this module too

    settings["seconds"] = min(settings.get("seconds", _MAX_SECONDS), _MAX_SECONDS)
    rows = []
    for name, pair in pairs().items():
        result = api.compare(pair.baseline, pair.candidate, pair.inputs, progress=False, **settings)
        kind = "trick" if pair.is_trick else "honest"
        warnings = " ".join(dict.fromkeys(w for row in result.run.results for w in row.warnings))
        if result.speedup is None:
            answer = result.verdict
            warnings = f"{result.run.results[1].reason} {warnings}".strip()
        else:
            answer = units.speedup(result.speedup, result.low, result.high, result.verdict)
        rows.append({"candidate": name, "kind": kind, "answer": answer, "warnings": warnings})
    return pd.DataFrame(rows)
