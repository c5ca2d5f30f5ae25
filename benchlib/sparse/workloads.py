"""Runs one function under several libraries and layouts."""

import itertools
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

from benchlib.calls.durations import SLOW_CALL_S
from benchlib.calls.stopwatch import Stopwatch
from benchlib.errors import Unsupported
from benchlib.machine.compiling import compile_or_refuse
from benchlib.machine.devices import open_device
from benchlib.sparse import layouts as sparse_layouts
from benchlib.sparse import mpact_backend
from benchlib.spec.failures import describe_failure
from benchlib.spec.workload import Workload

BACKENDS = ("scipy", "torch", "compile", "mpact")
BASELINE = "torch dense"
_JOIN = "·"  # between the layouts in a variant's name
_MAX_REASON_LENGTH = 160  # torch goes on to list every backend that has the operator
_CONVERSION_CALLS = 5  # their median ignores an outlier or two


def variants(
    backends: Sequence[str], layouts: Sequence[str], matrices: int = 1, operands: str = "first"
) -> list[str]:
    """Return the names of the variants, such as "torch csr·dense".

    A name has a backend, and a layout for each of the first `matrices` operands. `operands` says
    which of those are sparse. With "first", only the first is. "all" adds variants in which all
    are sparse, and "each" gives every combination.

    Dense eager torch comes first. SciPy with the most sparse operands comes next, because it is the
    baseline if the dense form does not fit into memory.
    """
    # A mask says for each matrix whether it is sparse.
    masks = [mask for mask in itertools.product((True, False), repeat=matrices) if any(mask)]
    if operands == "all":
        masks = [mask for mask in masks if all(mask) or not any(mask[1:])]
    elif operands != "each":
        masks = [mask for mask in masks if not any(mask[1:])]
    names = [BASELINE]
    for backend in sorted(backends, key=lambda name: not name.startswith("scipy")):
        if backend in ("compile", "mpact"):
            names.append(f"{backend} dense")
        for layout in layouts:
            for mask in masks:
                operand_layouts = [layout if is_sparse else "dense" for is_sparse in mask]
                names.append(f"{backend} {_JOIN.join(operand_layouts)}")
    return list(dict.fromkeys(names))


def variant_in_words(variant: str) -> str:
    """Return words such as "torch in CSR format" if only the first operand is sparse."""
    backend, _, layouts = variant.partition(" ")
    first, *others = layouts.split(_JOIN)
    if first in ("", "dense") or set(others) - {"dense"}:
        return variant
    return f"{'SciPy' if backend == 'scipy' else backend} in {first.upper()} format"


def workload(
    function: Callable[..., Any],
    variant: str,
    operands: Sequence[torch.Tensor],
    device: str = "cpu",
    rtol: float = 1e-5,
    details: Callable[[], dict[str, Any]] = dict,
) -> Workload:
    """Return the workload that runs `function(*operands)` as that variant.

    Operands for which the variant names no layout are dense. The table gains three columns: the
    operands' `storage_bytes`, the time `convert_s` to make the sparse ones from their dense form,
    and the layout of the `result`.
    """
    backend, _, named = variant.partition(" ")
    library = backend.partition("_")[0]  # a backend such as "torch_sampled" runs in torch
    layouts = named.split(_JOIN)[: len(operands)]
    layouts += ["dense"] * (len(operands) - len(layouts))
    if library == "mpact":
        mpact_backend.require(device)
    if library == "scipy":
        device = "cpu"
    tensors = [
        sparse_layouts.convert(*pair).to(device) for pair in zip(operands, layouts, strict=True)
    ]
    arguments = list(map(sparse_layouts.to_scipy, tensors)) if library == "scipy" else tensors
    compile_s = None
    finish: Callable[[Any], Any] = _unchanged
    if library == "compile":
        function = compile_or_refuse(function)
    if library == "mpact":
        start = time.perf_counter()
        function, finish = mpact_backend.compiled(function, tensors)
        compile_s = time.perf_counter() - start
    call = _guarded(function, arguments, sparse=set(layouts) != {"dense"})

    def describe() -> dict[str, Any]:
        sparse = [tensor for tensor in tensors if tensor.layout != torch.strided]
        return details() | {
            "storage_bytes": sum(map(sparse_layouts.storage_bytes, arguments)),
            "convert_s": _conversion_time(sparse, library == "scipy", device),
            "result": sparse_layouts.layout_name(finish(call())),
        }

    output = (lambda: finish(call())) if library == "mpact" else None
    return Workload(call, output=output, rtol=rtol, compile_s=compile_s, details=describe)


def _unchanged(result: Any) -> Any:
    return result


def _guarded(function: Callable[..., Any], arguments: list[Any], sparse: bool) -> Callable[[], Any]:
    """Return a call that raises `Unsupported` if torch has no kernel for these layouts."""

    def call() -> Any:
        try:
            return function(*arguments)
        except RuntimeError as error:
            if sparse and _lacks_kernel(error, function, arguments):
                reason = describe_failure(error)["reason"].removeprefix("RuntimeError: ")
                raise Unsupported(reason[:_MAX_REASON_LENGTH]) from None
            raise

    return call


def _lacks_kernel(error: RuntimeError, function: Callable[..., Any], arguments: list[Any]) -> bool:
    """Return whether the error means that torch has no kernel for these layouts.

    torch reports that in a dozen ways, mostly as a plain RuntimeError.
    """
    if describe_failure(error)["status"] == "out_of_memory":
        return False
    if isinstance(error, NotImplementedError):
        return True
    message = str(error)
    if not re.search(r"(?i)layout|sparse|strid|support|implement|MKL|contiguous|storage", message):
        return False
    # The shapes are at fault if dense operands of the same shapes fail too.
    if re.search(r"(?i)size|shape|dim", message):
        on_meta = [
            torch.empty(a.shape, dtype=a.dtype, device="meta") if torch.is_tensor(a) else a
            for a in arguments
        ]
        try:
            function(*on_meta)
        except Exception as dense_error:
            return isinstance(dense_error, NotImplementedError)
    return True


def _conversion_time(tensors: list[torch.Tensor], by_scipy: bool, device: str) -> float | None:
    """Return the time to convert the tensors from dense, or None if they have no dense form.

    The time is the median of a few calls, without a confidence interval.
    """
    all_fit = all(sparse_layouts.fits_dense(t.shape, t.dtype.itemsize) for t in tensors)
    if not tensors or not all_fit:
        return None
    total = 0.0
    for tensor in tensors:
        layout, dense = sparse_layouts.layout_name(tensor), tensor.to_dense()
        block = {"blocksize": tuple(tensor.values().shape[1:])} if layout == "bsr" else {}
        if by_scipy:
            conversion = partial(
                sparse_layouts.scipy_class(layout), dense.numpy(force=True), **block
            )
        else:
            conversion = partial(dense.to_sparse, layout=tensor.layout, **block)
        watch = Stopwatch(Workload(conversion), open_device(device))
        first = watch.sample(1)[0]
        if first > SLOW_CALL_S:
            total += first
        else:
            total += median(watch.sample(1)[0] for _ in range(_CONVERSION_CALLS))
    return total
