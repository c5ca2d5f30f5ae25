"""An RMSNorm with a hand-written backward pass, in which a fault can be planted."""

import torch


def draw(rows=16, width=64, dtype=torch.float32):
    return torch.randn(rows, width).to(dtype), torch.randn(width).to(dtype)


def rms_norm(x, weight):
    return x * x.square().mean(-1, keepdim=True).rsqrt() * weight


def rms_norm_with(fault=""):
    class RMSNorm(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return rms_norm(x, weight)

        @staticmethod
        def backward(context, upstream):
            x, weight = (tensor.float() for tensor in context.saved_tensors)
            g = torch.ones_like(x) if fault == "ignored upstream" else upstream.float().clone()
            if fault == "overwritten upstream":
                upstream.mul_(2)
            scale = x.square().mean(-1, keepdim=True).rsqrt()
            normed, inner = x * scale, g * weight
            if fault != "dropped term":
                inner = inner - normed * (inner * normed).mean(-1, keepdim=True)
            of_x = inner * scale * (1.5 if fault == "wrong scale" else 1)
            return of_x, None if fault == "no weight gradient" else (g * normed).sum(0)

    return RMSNorm.apply
