"""Watches the operators of a call, for their arithmetic and for the streams that they use."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Under inference mode, operators such as `linear` and `conv2d` arrive whole.
_KINDS = {
    "conv": re.compile(r"conv(olution|[123]d|_transpose)"),
    "rnn": re.compile(r"cudnn_rnn|^(lstm|gru|rnn_tanh|rnn_relu)$"),
    "matmul": re.compile(
        r"^_?(add|badd)?b?mm(_|$)|matmul|linear$|einsum|tensordot|attention|transformer|_cell$"
    ),
}


def product_kind(operator: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(operator)), None)


def allows_tf32(kind: str) -> bool:
    """Return whether torch's current settings let a float32 "conv", "rnn" or "matmul" use TF32."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    on_cudnn = kind != "matmul" and cudnn.enabled
    try:
        return (getattr(cudnn, kind) if on_cudnn else matmul).fp32_precision == "tf32"
    except (AttributeError, AssertionError):  # before torch 2.9
        return bool((cudnn if on_cudnn else matmul).allow_tf32)


class OperatorWatch(TorchDispatchMode):
    """Records the streams and the precision of the operators that run under it.

    It can't see into a CUDA graph, or a kernel that is launched from outside torch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.may_use_tf32 = False
        self.streams: set[torch.cuda.Stream] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = tree_leaves((args, kwargs))
        on_gpu = [value for value in operands if isinstance(value, torch.Tensor) and value.is_cuda]
        if on_gpu and not func.is_view:
            self.streams.add(torch.cuda.current_stream(on_gpu[0].device))
        if any(tensor.dtype in (torch.float32, torch.complex64) for tensor in on_gpu[:2]):
            kind = product_kind(func.overloadpacket.__name__)
            self.may_use_tf32 |= kind is not None and allows_tf32(kind)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def watching_operators(has_compiled: bool) -> Iterator[OperatorWatch]:
    """Watch the operators that run within the block.

    Compiled code runs eagerly within the block. Before torch 2.6 that is not possible, and a
    compiled workload is not watched.
    """
    watch = OperatorWatch()
    set_stream = torch.cuda.set_stream

    def note_stream(stream: torch.cuda.Stream) -> None:
        """Record a stream that `torch.cuda.stream` selects.

        This also finds the stream of a Triton kernel, which is not an operator.
        """
        watch.streams.add(stream)
        set_stream(stream)

    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        elif has_compiled:
            yield watch
            return
        torch.cuda.set_stream = note_stream
        stack.callback(setattr, torch.cuda, "set_stream", set_stream)
        with watch:
            yield watch
