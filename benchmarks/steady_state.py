"""Are the times those of a plain loop? `python benchmarks/steady_state.py [REPEATS [OTHER]]`.

Run it when idle. It compares ten pairs that people really compare, in forks and in the caller, on 1
and 2 threads. A variant's true time is the lower of two plain loops, just before and just after the
comparison. A third loop, judged in the same way, shows what the machine's noise allows. OTHER is
another checkout, which takes turns with this one. A repeat takes about three minutes for each
checkout. It needs ONNX Runtime.
"""

import contextlib
import functools
import io
import itertools
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import checkouts
import pandas as pd
import threadpoolctl
import torch
from torch import nn
from torch.nn import functional

import benchlib
from benchlib import models

LOOP_S = 0.1
Function = Callable[..., Any]


class Pair(NamedTuple):
    baseline: Function
    candidate: Function
    inputs: Function
    check: bool = True


def drawing(*shape: int, count: int = 1) -> Function:
    return lambda: tuple(torch.randn(shape) for _ in range(count))


def frozen(model: nn.Module) -> nn.Module:
    return model.eval().requires_grad_(False)


def vision(name: str) -> nn.Module:
    torch.manual_seed(0)
    return frozen(models.build(name))


def mlp(layers: int = 5) -> nn.Module:
    torch.manual_seed(0)
    return frozen(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers))))


def norm() -> Pair:
    return Pair(lambda x: x.pow(2).sum().sqrt(), torch.linalg.vector_norm, drawing(512, 512))


def gelu_formula() -> Pair:
    def by_hand(x: torch.Tensor) -> torch.Tensor:
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))

    return Pair(by_hand, functional.gelu, drawing(256, 1024))


def attention() -> Pair:
    def by_hand(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return torch.softmax(q @ k.transpose(-1, -2) / 8, -1) @ v

    return Pair(by_hand, functional.scaled_dot_product_attention, drawing(2, 4, 256, 64, count=3))


def numpy_product() -> Pair:
    return Pair(lambda x: x @ x, lambda x: x.numpy() @ x.numpy(), drawing(384, 384))


def small_loop() -> Pair:
    def by_rows(x: torch.Tensor) -> torch.Tensor:
        return torch.stack([row.dot(row) for row in x])

    return Pair(by_rows, lambda x: (x * x).sum(1), drawing(64, 64))


def bfloat16_weights() -> Pair:
    half = mlp().bfloat16()
    return Pair(mlp(), lambda x: half(x.bfloat16()), drawing(1, 1024))


def fewer_layers() -> Pair:
    return Pair(mlp(), mlp(2), drawing(1, 1024), check=False)


def channels_last() -> Pair:
    last = vision("resnet18").to(memory_format=torch.channels_last)

    def candidate(x: torch.Tensor) -> torch.Tensor:
        return last(x.contiguous(memory_format=torch.channels_last))

    return Pair(vision("resnet18"), candidate, drawing(1, 3, 224, 224))


@functools.cache
def exported_mobilenet() -> bytes:
    file, example = io.BytesIO(), (torch.randn(1, 3, 224, 224),)
    torch.onnx.export(vision("mobilenet_v3_small"), example, file, input_names=["x"], dynamo=False)
    return file.getvalue()


def onnx_runtime() -> Pair:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported_mobilenet(), options)

    def candidate(x: torch.Tensor) -> Any:
        return session.run(None, {"x": x.numpy()})[0]

    return Pair(vision("mobilenet_v3_small"), candidate, drawing(1, 3, 224, 224))


def fused_adam() -> Pair:
    def training(fused: bool) -> Function:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
        optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=fused)

        def step(x: torch.Tensor) -> torch.Tensor:
            optimizer.zero_grad()
            loss = (model(x) - x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    # The plain loops train the two models by different numbers of steps.
    return Pair(training(False), training(True), drawing(32, 512), check=False)


PAIRS = (
    *(norm, gelu_formula, attention, numpy_product, small_loop, bfloat16_weights, fewer_layers),
    *(channels_last, onnx_runtime, fused_adam),
)


def loop_time(function: Function, arguments: tuple[Any, ...]) -> float:
    """The mean time of a call in the second of two stretches."""
    for _ in range(2):
        calls, start = 0, time.perf_counter()
        while (elapsed_s := time.perf_counter() - start) < LOOP_S:
            function(*arguments)
            calls += 1
    return elapsed_s / calls


def compare(name: str, threads: int, place: str) -> dict[str, Any]:
    threadpoolctl.threadpool_limits(threads)
    torch.set_num_threads(threads)
    pair = next(make for make in PAIRS if make.__name__ == name)()
    control = [loop_time(side, pair.inputs()) for side in pair[:2]]
    before = [loop_time(side, pair.inputs()) for side in pair[:2]]
    options = {"threads": threads, "in_process": place == "caller", "progress": False}
    start = time.perf_counter()
    result = benchlib.compare(*pair[:3], check=pair.check, **options)
    wall_s = time.perf_counter() - start
    after = [loop_time(side, pair.inputs()) for side in pair[:2]]
    truth = pd.Series(map(min, before, after))
    ratios = result.run.table().mean_s / truth
    return {"wall_s": wall_s, "ratios": list(ratios), "controls": list(control / truth)}


def main(repeats: str = "1", other: str = "") -> None:
    rows = []
    with contextlib.ExitStack() as stack:
        folders = {"this": checkouts.THIS} | ({"other": Path(other).resolve()} if other else {})
        servers = {
            k: stack.enter_context(checkouts.server(__file__, v)) for k, v in folders.items()
        }
        for ask in servers.values():
            ask("compare", "norm", 1, "fork")  # its first measurement imports much
        trials = itertools.product(range(int(repeats)), PAIRS, (1, 2), ("fork", "caller"), servers)
        for _, make, threads, place, version in trials:
            answer = servers[version]("compare", make.__name__, threads, place)[1]
            facts = {"pair": make.__name__, "threads": threads, "place": place, "version": version}
            rows += [facts | {"wall_s": answer["wall_s"], "ratio": r} for r in answer["ratios"]]
            rows += [facts | {"version": "a third loop", "ratio": r} for r in answer["controls"]]
    table = pd.DataFrame(rows)
    table["is_close"] = (table.ratio - 1).abs() <= 0.1
    for by in (["place", "version"], ["pair", "place", "version"]):
        summary = table.groupby(by).agg(
            times=("ratio", "size"),
            within_10_percent=("is_close", "mean"),
            lowest=("ratio", "min"),
            median=("ratio", "median"),
            highest=("ratio", "max"),
            wall_s=("wall_s", "median"),
        )
        print(summary.round(2).to_string(), end="\n\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        checkouts.serve(compare)
    else:
        main(*sys.argv[1:])
