"""Tensors that claim to be on a GPU. Operators run on the CPU, and queue a kernel's time."""

import collections
import re
import weakref

import timeline
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# It is a slow GPU, so that the real work behind a simulated second stays small.
BYTES_PER_S = 1e10
FLOPS_PER_S = {"float32": 2e10, "tf32": 1e11, "others": 2e11}
WORKSPACE_BYTES = 1 << 20
# Products of more operations are not computed, since 16-bit types are very slow on some CPUs.
_MAX_COMPUTED_FLOPS = 1 << 26

_PRODUCTS = re.compile(r"_*(mm|matmul|linear|int_mm|scaled_mm|conv2d)_*")
_WAITS = ("item", "tolist", "__bool__", "__float__", "__int__", "equal", "nonzero")
_NO_KERNEL = re.compile(r"empty.*|detach|requires_grad_|__get__|__set__")


class Memory:
    segments = ()
    counts = collections.Counter()  # noqa: RUF012  (of allocations, by GPU)
    allocated = peak = workspace = 0

    @classmethod
    def add(cls, size):
        cls.allocated += size
        cls.peak = max(cls.peak, cls.allocated)

    @classmethod
    def reset_peak(cls):
        cls.peak = cls.allocated

    @classmethod
    def set_workspace(cls, size):
        cls.add(size - cls.workspace)
        cls.workspace = size

    @classmethod
    def clear_workspace(cls):
        cls.set_workspace(0)


def _owner(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _gpu_of(tensor):
    return getattr(_owner(tensor), "gpu", None) if type(tensor) in _PLAIN else None


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _place(tensor, device):
    if _gpu_of(tensor) is None:
        (owner := _owner(tensor)).gpu = device
        if owner is not tensor:
            Memory.add(owner.nbytes())
            Memory.counts[device.index] += 1
            weakref.finalize(owner, Memory.add, -owner.nbytes())


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _rounds_to_tf32(name, operands):
    switch = torch.backends.cudnn if name == "conv2d" else torch.backends.cuda.matmul
    is_able = timeline.settings()["capability"][0] >= 8
    return is_able and operands[0].dtype == torch.float32 and switch.allow_tf32


def _product(name, func, args, kwargs):
    """The result and the time. TF32's error depends on the layout, as cuDNN's kernels do."""
    a, b = args[:2]
    Memory.set_workspace(WORKSPACE_BYTES)
    flops = 2 * a.numel() * (b.shape[0] if name in ("conv2d", "linear") else b.shape[-1])
    kind = "tf32" if _rounds_to_tf32(name, args) else str(a.dtype).removeprefix("torch.")
    if flops > _MAX_COMPUTED_FLOPS and ("out" in kwargs or b.shape[2:] == (1, 1)):
        result = kwargs.get("out", a)
    elif name == "_scaled_mm":
        result = (a.float() @ b.float()).to(kwargs["out_dtype"])
    else:
        result = func(*args, **kwargs)
        if kind == "tf32":
            error = 1e-3 if b.is_contiguous() else -1e-3
            result.data.mul_(1 + error * (1e4 * result.data).sin())
    return result, flops / FLOPS_PER_S.get(kind, FLOPS_PER_S["others"])


class _Mode(TorchFunctionMode):
    def __init__(self, current_stream):
        super().__init__()
        self._current_stream = current_stream

    def __torch_function__(self, func, types, args=(), kwargs=None):
        began, name, kwargs = timeline.now(), getattr(func, "__name__", ""), dict(kwargs or {})
        operands = _tensors((args, kwargs))
        source = next(filter(None, map(_gpu_of, operands)), None)
        target = kwargs.get("device")
        if name in ("cuda", "cpu"):
            target = name
        elif name == "to":
            target = torch._C._nn._parse_to(*args[1:], **_without(kwargs, "copy"))[0]
        target = source if target is None else torch.device(target)
        if name in ("device", "_parse_to") or not (source or (target and target.type == "cuda")):
            return func(*args, **kwargs)
        if target.type == "cuda":
            target = self._current_stream(target).device

        is_product = _PRODUCTS.fullmatch(name)
        work_s, is_copy = None, name in ("cuda", "cpu", "to") and target != source
        if name in ("cuda", "cpu", "to"):
            dtypes = [v for v in (*args, *kwargs.values()) if isinstance(v, torch.dtype)]
            options = _without(kwargs, "device", "dtype") | {"copy": is_copy or "copy" in kwargs}
            result = args[0].to(dtypes[0] if dtypes else args[0].dtype, **options)
        elif name == "_assert_async":
            timeline.fault = "" if args[0] else "CUDA error: device-side assert triggered"
            return None
        elif is_product:
            result, work_s = _product(name, func, args, kwargs)
        else:
            result = func(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

        outputs = _tensors(result)
        is_new = any(_gpu_of(output) is None for output in outputs)
        for output in outputs if target.type == "cuda" else ():
            _place(output, target)
        if work_s is None:
            dense = [t for t in (*operands, *outputs) if t.layout == torch.strided]
            work_s = sum({id(t): t.nbytes for t in dense}.values()) / BYTES_PER_S
        queue = self._current_stream(target if target.type == "cuda" else source).queue
        timeline.set_clock(began)
        writes = (
            is_new
            or is_product
            or "out" in kwargs
            or (name.endswith("_") and not name.endswith("__"))
        )
        if writes and not _NO_KERNEL.fullmatch(name):
            queue.launch(work_s)
        if is_copy or name in _WAITS:
            timeline.wait_until(queue.free_at)
        return result


def _without(options, *names):
    return {name: value for name, value in options.items() if name not in names}


def install(current_stream):
    real = torch._C.TensorBase
    torch.Tensor.device = property(lambda self: _gpu_of(self) or real.device.__get__(self))
    torch.Tensor.is_cuda = property(lambda self: _gpu_of(self) is not None)
    torch.Tensor.is_cpu = property(lambda self: self.device.type == "cpu")
    _Mode(current_stream).__enter__()
