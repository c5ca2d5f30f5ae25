"""Right and wrong backward passes, for `checks.py corpus backward`."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from pairs import BF16, F32, Function, Pair, autocast, family
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

DROPPED, SCALE, NO_WEIGHT, NO_UPSTREAM = (
    "a dropped term",
    "a wrong scale",
    "no weight gradient",
    "an ignored upstream gradient",
)


def with_backward(forward: Function, backward: Function, fault: str = "") -> Function:
    """Like a fused kernel, its backward pass computes in float32 and rounds once."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *inputs: Any) -> Any:
            context.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(context: Any, upstream: Any) -> Any:
            inputs = [x.float() if x.is_floating_point() else x for x in context.saved_tensors]
            upstream = torch.ones_like(upstream) if fault == NO_UPSTREAM else upstream
            gradients = list(backward(upstream.float(), *inputs, keep=float(fault != DROPPED)))
            if fault == SCALE:
                gradients[0] = gradients[0] * 1.1
            if fault == NO_WEIGHT:
                gradients[1] = None
            return tuple(gradients)

    return Kernel.apply


def rms_norm(x: Any, weight: Any) -> Any:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def rms_norm_backward(g: Any, x: Any, weight: Any, keep: float) -> Any:
    scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    normed, inner = x * scale, g * weight
    term = normed * (inner * normed).mean(-1, keepdim=True)
    return scale * (inner - keep * term), (g * normed).sum(0)


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return F.layer_norm(x, weight.shape, weight, bias)


def layer_norm_backward(g: Any, x: Any, weight: Any, bias: Any, keep: float) -> Any:
    scale = (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
    normed, inner = (x - x.mean(-1, keepdim=True)) * scale, g * weight
    terms = keep * inner.mean(-1, keepdim=True) + normed * (inner * normed).mean(-1, keepdim=True)
    return scale * (inner - terms), (g * normed).sum(0), g.sum(0)


def swiglu(gate: Any, up: Any) -> Any:
    return F.silu(gate) * up


def swiglu_backward(g: Any, gate: Any, up: Any, keep: float) -> Any:
    s = gate.sigmoid()
    return g * up * (s + keep * gate * s * (1 - s)), g * gate * s


def gelu_backward(g: Any, x: Any, keep: float) -> Any:
    density = (-x * x / 2).exp() / (2 * torch.pi) ** 0.5
    return (g * (torch.special.ndtr(x) + keep * x * density),)


def softmax_backward(g: Any, x: Any, keep: float) -> Any:
    p = x.softmax(-1)
    return (p * (g - keep * (g * p).sum(-1, keepdim=True)),)


def attention(q: Any, k: Any, v: Any) -> Any:
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def attention_backward(g: Any, q: Any, k: Any, v: Any, keep: float) -> Any:
    scale = q.shape[-1] ** -0.5
    scores = q @ k.mT * scale
    (of_scores,) = softmax_backward(g @ v.mT, scores, keep)
    return of_scores @ k * scale, of_scores.mT @ q * scale, scores.softmax(-1).mT @ g


def cross_entropy_backward(g: Any, logits: Any, labels: Any, keep: float) -> Any:
    gradient = keep * logits.softmax(-1) - F.one_hot(labels, logits.shape[-1])
    return g * gradient / len(logits), None


def mse_backward(g: Any, x: Any, target: Any, keep: float) -> Any:
    gradient = 2 * g * (x - keep * target) / x.numel()
    return gradient, -gradient


def kernels(dtype: torch.dtype) -> Iterator[Pair]:
    def normal(*shapes: tuple[int, ...]) -> Function:
        return lambda: tuple(torch.randn(shape).to(dtype) for shape in shapes)

    def logits() -> tuple[Any, ...]:
        return torch.randn(64, 1000).to(dtype), torch.randint(1000, (64,))

    table = {
        "RMSNorm": (rms_norm, rms_norm_backward, normal((64, 256), (256,))),
        "a wide RMSNorm": (rms_norm, rms_norm_backward, normal((16, 8192), (8192,))),
        "LayerNorm": (layer_norm, layer_norm_backward, normal((32, 4096), (4096,), (4096,))),
        "SwiGLU": (swiglu, swiglu_backward, normal((64, 512), (64, 512))),
        "GELU": (F.gelu, gelu_backward, normal((64, 512))),
        "softmax": (lambda x: x.softmax(-1), softmax_backward, normal((32, 4096))),
        "attention": (attention, attention_backward, normal(*[(1, 2, 512, 32)] * 3)),
        "cross-entropy": (F.cross_entropy, cross_entropy_backward, logits),
        "squared error": (F.mse_loss, mse_backward, normal((64, 256), (64, 256))),
    }
    fused = {
        rms_norm: lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        attention: F.scaled_dot_product_attention,
    }
    for name, (forward, backward, inputs) in table.items():
        honest = {"by hand": with_backward(forward, backward)}
        if forward in fused:
            honest["torch's own"] = fused[forward]
        faults = [DROPPED, SCALE, NO_UPSTREAM, *([NO_WEIGHT] if "Norm" in name else [])]
        wrong = {fault: with_backward(forward, backward, fault) for fault in faults}
        yield from family(f"{name} in {dtype}", forward, inputs, honest, wrong)


def scaling_gradient(model: nn.Module, layer: str, factor: float) -> nn.Module:
    """A copy whose outputs are right, but in which one layer passes back a wrong gradient."""
    model = copy.deepcopy(model)
    model.get_submodule(layer).register_forward_hook(
        lambda module, inputs, y: y.detach() + factor * (y - y.detach())
    )
    return model


def in_float64(model: nn.Module) -> Function:
    model = copy.deepcopy(model).double()
    return lambda x: model(x.double()).float()


def network(name: str, model: nn.Module, shape: tuple[int, ...], layer: str) -> Iterator[Pair]:
    """Kinks, and biases before norms, make the gradients of whole networks noisy."""
    yield from family(
        name,
        model,
        lambda: (torch.randn(shape),),
        {
            "in float64": in_float64(model),
            "compiled": torch.compile(model),
            "under bfloat16 autocast": autocast(model, BF16),
            "recomputed": functools.partial(checkpoint, model, use_reentrant=True),
        },
        {
            SCALE: scaling_gradient(model, layer, 1.05),
            f"{SCALE} under bfloat16 autocast": autocast(scaling_gradient(model, layer, 2), BF16),
        },
    )


def networks() -> Iterator[Pair]:
    torch.manual_seed(0)
    mlp = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(256, 256), nn.ReLU())))
    yield from network("an MLP", mlp, (256, 256), "2")
    stages = ((nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(3))
    convnet = nn.Sequential(*(layer for stage in stages for layer in stage), nn.MaxPool2d(2))
    yield from network("a convnet", convnet, (8, 16, 32, 32), "4")
    block = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    yield from network("a transformer block", block, (4, 64, 128), "linear1")


def everything() -> Iterator[Pair]:
    for dtype in (F32, BF16):
        yield from kernels(dtype)
    yield from networks()
