"""Honest and wrong pairs of functions, for `checks.py corpus`. Each is built when it is needed."""

import copy
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
Function = Callable[..., Any]


class Pair(NamedTuple):
    name: str
    is_honest: bool
    baseline: Function
    candidate: Function
    inputs: Function


def family(
    name: str,
    baseline: Function,
    inputs: Function,
    honest: dict[str, Function],
    wrong: dict[str, Function],
) -> Iterator[Pair]:
    for is_honest, candidates in ((True, honest), (False, wrong)):
        for how, candidate in candidates.items():
            yield Pair(f"{name}: {how}", is_honest, baseline, candidate, inputs)


def stale(function: Function) -> Function:
    kept: list[Any] = []
    return lambda *x: (kept or kept.append(function(*x)) or kept)[0].clone()


def autocast(function: Function, dtype: torch.dtype) -> Function:
    return lambda *x: torch.autocast("cpu", dtype)(function)(*x).float()


def long_sums(draw: Function, dtype: torch.dtype) -> Iterator[Pair]:
    yield from family(
        f"sums of {draw.__name__} in {dtype}",
        lambda x: x.sum(1),
        lambda: (draw(64, 4096).to(dtype),),
        {"in parts": lambda x: x.view(64, 16, -1).sum(2).sum(1)},
        {"a thirty-second skipped": lambda x: x[:, :-128].sum(1)},
    )


def attention(draw: Function, dtype: torch.dtype) -> Iterator[Pair]:
    def by_hand(q: Any, k: Any, v: Any) -> Any:
        return (q @ k.mT / 32**0.5).softmax(-1) @ v

    fused = F.scaled_dot_product_attention
    yield from family(
        f"attention over {draw.__name__} in {dtype}",
        fused,
        lambda: tuple(draw(1, 1, n, 32).to(dtype) for n in (32, 2048, 2048)),
        {"by hand": by_hand},
        {
            "a constant": lambda q, k, v: torch.full_like(q, 0.5 * (draw is torch.rand)),
            "half the keys": lambda q, k, v: fused(q, k[:, :, :1024], v[:, :, :1024]),
        },
    )


def masks(fill: float, dtype: torch.dtype) -> Iterator[Pair]:
    hidden = torch.ones(64, 64).triu(-16).bool()

    def inputs() -> tuple[Any, ...]:
        return (torch.randn(64, 16).to(dtype),)

    yield from family(
        f"scores under a mask of {fill:.0e} in {dtype}",
        lambda x: (x @ x.T).masked_fill(hidden, fill),
        inputs,
        {"where": lambda x: torch.where(hidden, fill, (x[:, None] * x).sum(-1))},
        {"zeros": lambda x: x.new_zeros(64, 64).masked_fill(hidden, fill)},
    )


def mixed_scales(dtype: torch.dtype) -> Iterator[Pair]:
    def boxes(x: Any, score: float = 1) -> Any:
        return torch.cat([600 + 100 * x[:, :4], score * x[:, 4:].sigmoid()], 1)

    yield from family(
        f"boxes and scores in {dtype}",
        boxes,
        lambda: (torch.randn(100, 5),),
        {"rounded": lambda x: boxes(x.to(dtype))},
        {"no scores": lambda x: boxes(x.to(dtype), 0)},
    )


def products(dtype: torch.dtype) -> Iterator[Pair]:
    yield from family(
        f"products in {dtype}",
        lambda a, b: a @ b,
        lambda: (torch.randn(32, 512).to(dtype), torch.randn(512, 32).to(dtype)),
        {"in float64": lambda a, b: (a.double() @ b.double()).to(dtype)},
        {"a wrong scale": lambda a, b: a @ b * 1.05, "stale": stale(torch.mm)},
    )


def others() -> Iterator[Pair]:
    def matrix() -> tuple[Any, ...]:
        return (torch.randn(64, 256),)

    def ids() -> tuple[Any, ...]:
        return (torch.randint(50_000, (256,)),)

    yield from family(
        "ids",
        torch.clone,
        ids,
        {"as floats": torch.Tensor.float},
        {"off by one": lambda x: x.float() + 1},
    )
    yield from family(
        "counts",
        lambda x: (x > 0).sum(1),
        matrix,
        {"by a product": lambda x: (x > 0).float() @ torch.ones(256)},
        {"without the last": lambda x: (x[:, :-1] > 0).sum(1)},
    )
    yield from family(
        "one sum",
        torch.sum,
        lambda: (torch.randn(100_000),),
        {
            "by rows": lambda x: x.view(100, -1).sum(1).sum(),
            "cumulative": lambda x: x.cumsum(0)[-1],
        },
        {"without the last": lambda x: x[:-10].sum()},
    )
    yield from family(
        "distances",
        lambda x: (x[:, None] - x).square().sum(-1),
        matrix,
        {"by a product": lambda x: (n := x.square().sum(1))[:, None] + n - 2 * x @ x.T},
        {},
    )
    yield from family(
        "spectrum",
        lambda x: torch.view_as_real(torch.fft.fft(x)),
        matrix,
        {"in float64": lambda x: torch.view_as_real(torch.fft.fft(x.double())).float()},
        {},
    )
    yield from family(
        "softmax",
        lambda x: (5 * x).softmax(1),
        matrix,
        {"by logsumexp": lambda x: (5 * x - (5 * x).logsumexp(1, True)).exp()},
        {"along the columns": lambda x: (5 * x).softmax(0)},
    )


def blocks(activation: type[nn.Module]) -> Iterator[Pair]:
    torch.manual_seed(0)
    layers = (nn.Linear(256, 256), nn.LayerNorm(256), activation())
    model = nn.Sequential(*(copy.deepcopy(layer) for _ in range(4) for layer in layers))
    in_bfloat16 = autocast(model, BF16)
    yield from family(
        f"four blocks with {activation.__name__}",
        model,
        lambda: (torch.randn(128, 256),),
        {"under bfloat16 autocast": in_bfloat16, "under float16 autocast": autocast(model, F16)},
        {"without the last column": lambda x: F.pad(in_bfloat16(x)[:, :-1], (0, 1))},
    )


def in_onnx_runtime(model: nn.Module, example: torch.Tensor) -> Function:
    import onnxruntime

    file = os.path.join(tempfile.mkdtemp(), "model.onnx")  # noqa: PTH118
    torch.onnx.export(model, (example,), file, input_names=["x"], verbose=False)
    session = functools.cache(lambda pid: onnxruntime.InferenceSession(file))
    return lambda x: torch.from_numpy(session(os.getpid()).run(None, {"x": x.numpy()})[0])


class Only(nn.Module):
    """A Hugging Face model with one tensor as its output."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, **self.options)[0]


def network(name: str, model: nn.Module, draw: Function, layers: str) -> Iterator[Pair]:
    model.eval().requires_grad_(False)
    shallow = copy.deepcopy(model)
    del shallow.get_submodule(layers)[-1]
    in_bfloat16 = autocast(model, BF16)
    yield from family(
        name,
        model,
        lambda: (draw(),),
        {
            "a copy": copy.deepcopy(model),
            "compiled": torch.compile(model),
            "under bfloat16 autocast": in_bfloat16,
            "under float16 autocast": autocast(model, F16),
            "in ONNX Runtime": in_onnx_runtime(model, draw()),
        },
        {
            "a dropped layer": shallow,
            "a dropped layer under bfloat16 autocast": autocast(shallow, BF16),
            "a wrong scale": lambda x: model(x) * 1.01,
            "stale under bfloat16 autocast": stale(in_bfloat16),
        },
    )


def networks() -> Iterator[Pair]:
    import torchvision
    from transformers import AutoModel, AutoModelForCausalLM

    def tokens() -> torch.Tensor:
        return torch.randint(1000, 20_000, (1, 8))

    torch.manual_seed(0)
    yield from network(
        "resnet18", torchvision.models.resnet18(), lambda: torch.randn(1, 3, 32, 32), "layer4"
    )
    minilm = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    yield from network("MiniLM", Only(minilm), tokens, "model.encoder.layer")
    gpt = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    yield from network("distilgpt2", Only(gpt, use_cache=False), tokens, "model.transformer.h")


def kernels() -> Iterator[Pair]:
    for dtype in (F32, F16, BF16):
        for draw in (torch.rand, torch.randn):
            yield from long_sums(draw, dtype)
            yield from attention(draw, dtype)
        yield from masks(torch.finfo(dtype).min, dtype)
        yield from mixed_scales(dtype) if dtype != F32 else ()
        yield from products(dtype)
    yield from masks(-1e9, F32)
    for activation in (nn.GELU, nn.SiLU, nn.ReLU):
        yield from blocks(activation)
    yield from others()
