"""Ways to multiply two matrices of ±1, each with the best kernel available on this machine."""

from collections.abc import Callable
from functools import partial

import torch

from benchlib.backends import has_bfloat16
from benchlib.binary.cpu import kernel
from benchlib.binary.product import Packed, kernel_for, matmul, pack
from benchlib.errors import InputError, Unsupported, suggestion
from benchlib.spec.workload import Workload

VARIANTS = ("float32", "bfloat16", "float16", "int8", "xnor", "xnor_packed", "float8")


def workload(variant: str, a: torch.Tensor, b: torch.Tensor, emulate: bool = False) -> Workload:
    """Return the workload that multiplies `a` by `b` as that variant.

    Only `xnor` converts its operands inside the timed call. `emulate` allows a 16-bit type on a CPU
    that has no kernels for it.
    """
    rtol = 0.0
    name = "torch.mm"
    if variant == "int8":
        call, name = _int8(a, b)
    elif variant in ("xnor", "xnor_packed"):
        if a.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"The XNOR product does not exist on {a.device.type}.")
        operands = (a, b) if variant == "xnor" else (pack(a, 1), pack(b, 0))
        call = partial(_xnor, *operands)
        name = kernel() if a.is_cpu else kernel_for(a.device).name
    elif variant == "float8":
        call = _float8(a, b)
        name = "torch._scaled_mm"
        rtol = torch.finfo(torch.bfloat16).eps
    elif variant in VARIANTS:
        dtype = getattr(torch, variant)
        if a.is_cpu and not (emulate or _has_kernels(dtype)):
            raise Unsupported(f"This CPU has no {variant} kernels, and emulation is very slow.")
        # 16-bit floats round large sums; the others are exact.
        rtol = torch.finfo(dtype).eps if dtype.itemsize == 2 else 0.0
        call = partial(torch.mm, a.to(dtype), b.to(dtype))
    else:
        raise InputError(f"There is no variant {variant!r}. {suggestion(variant, VARIANTS)}")
    products = a.numel() * b.shape[1]
    return Workload(call, flops=2 * products, rtol=rtol, details=lambda: {"kernel": name})


def _xnor(a: torch.Tensor | Packed, b: torch.Tensor | Packed) -> torch.Tensor:
    """Multiply into a new tensor, as the other variants do.

    `matmul` alone would reuse a freed result's memory, which would be an unfair advantage.
    """
    out = torch.empty(a.shape[0], b.shape[1], dtype=torch.float32, device=a.device)
    return matmul(a, b, out=out)


def _has_kernels(dtype: torch.dtype) -> bool:
    if dtype == torch.float16:
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype == torch.float32 or has_bfloat16()


def _float8(a: torch.Tensor, b: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Return a call that multiplies in float8. Its result is bfloat16, as is usual for float8."""
    if not a.is_cuda or torch.cuda.get_device_capability(a.device) < (8, 9):
        raise Unsupported("A float8 product needs a GPU of compute capability 8.9 or more.")
    if b.shape[0] % 16 or b.shape[1] % 16:
        raise Unsupported("A float8 product needs sizes that are multiples of 16.")
    rows, columns = (x.contiguous().to(torch.float8_e4m3fn) for x in (a, b.T))
    one = torch.ones((), dtype=torch.float32, device=a.device)
    call = partial(
        torch._scaled_mm, rows, columns.T, scale_a=one, scale_b=one, out_dtype=torch.bfloat16
    )
    if isinstance(call(), tuple):  # torch 2.4 also returns the maximum
        return lambda: call()[0]
    return call


def _int8(a: torch.Tensor, b: torch.Tensor) -> tuple[Callable[[], torch.Tensor], str]:
    columns = b.T.contiguous().to(torch.int8)
    has_vnni = hasattr(torch.cpu, "_is_vnni_supported") and torch.cpu._is_vnni_supported()
    try:
        if not a.is_cpu or has_vnni:
            call = partial(torch._int_mm, a.to(torch.int8), columns.T)
            name = "torch._int_mm"
        else:
            # Without VNNI, torch._int_mm is a scalar loop that anything would beat.
            weights = torch.ops.onednn.qlinear_prepack(columns, None)
            scale_and_zero = (torch.ones(1), torch.zeros(1, dtype=torch.long))
            # No bias, an unscaled float32 result, and no activation after it.
            output: tuple[object, ...] = (None, 1.0, 0, torch.float32, "none", [], "")
            shifted = (a + 1).to(torch.uint8)  # the input must be unsigned, so its zero point is 1
            linear = torch.ops.onednn.qlinear_pointwise
            call = partial(linear, shifted, 1.0, 1, weights, *scale_and_zero, *output)
            name = "oneDNN qlinear"
        call()
    except (AttributeError, RuntimeError) as error:
        if "memory" in str(error):
            raise
        raise Unsupported(f"torch has no int8 product for these operands: {error}") from None
    return call, name
