"""Process-wide state that changes a timing: threads, seeds and torch's global switches."""

import contextlib
import operator
import os
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import threadpoolctl
import torch

THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS"),
)

# torch.compile and its private cache set these variables, which change no other variant's speed.
_COMPILER_VARIABLES = ("TORCHINDUCTOR_", "TRITON_", "TMPDIR")

_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]  # a getter and a setter


def _backend_switch(path: str) -> _Switch:
    owner, _, name = path.rpartition(".")
    return (
        lambda: operator.attrgetter(path)(torch.backends),
        lambda value: setattr(operator.attrgetter(owner)(torch.backends), name, value),
    )


def _attention_switch(kind: str) -> _Switch:
    return (
        lambda: getattr(torch.backends.cuda, f"{kind}_sdp_enabled")(),
        lambda value: getattr(torch.backends.cuda, f"enable_{kind}_sdp")(value),
    )


_SWITCHES: dict[str, _Switch] = {
    "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
    "default_dtype": (
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "default_device": (lambda: str(torch.get_default_device()), torch.set_default_device),
    "deterministic": (
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
    ),
    "float32_matmul_precision": (
        torch.get_float32_matmul_precision,
        torch.set_float32_matmul_precision,
    ),
    "nnpack.enabled": (torch._C._get_nnpack_enabled, torch._C._set_nnpack_enabled),
    **{
        path: _backend_switch(path)
        for path in (
            *("mkldnn.enabled", "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic"),
            *("cudnn.allow_tf32", "cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision"),
            "cuda.matmul.allow_fp16_reduced_precision_reduction",
            "cuda.matmul.allow_bf16_reduced_precision_reduction",
        )
    },
    **{
        f"attention.{kind}": _attention_switch(kind)
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
}


def read_flags() -> dict[str, Any]:
    flags = {}
    for name, (read, _) in _SWITCHES.items():
        # Older torch lacks the fp32_precision switches; newer torch refuses to read the old
        # TF32 switches once the new ones were set.
        with contextlib.suppress(AttributeError, RuntimeError):
            flags[name] = read()
    return flags


def apply_flags(flags: dict[str, Any]) -> None:
    current = read_flags()
    for name, value in flags.items():
        if current.get(name) != value:
            _SWITCHES[name][1](value)
            current = read_flags()  # one switch may move another


def effective_flags() -> dict[str, Any]:
    """All that a set-up may have changed for the whole process."""
    denormal = 5e-324
    threads = {
        torch.get_num_threads(),
        *(p["num_threads"] for p in threadpoolctl.threadpool_info()),
    }
    if getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False):
        threads.add(sys.modules["numba"].get_num_threads())
    variables = sorted(
        item for item in os.environ.items() if not item[0].startswith(_COMPILER_VARIABLES)
    )
    return read_flags() | {
        "threads": sorted(threads),
        "flush_denormal": denormal * 1.0 == 0,
        # Sixteen bits tell two sets of variables apart, and are too few to reveal a secret.
        "environment variables": zlib.crc32(repr(variables).encode()) & 0xFFFF,
    }


def set_threads(count: int) -> None:
    # The variables reach libraries that load later; the calls reach those already loaded.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(count)))
    threadpoolctl.threadpool_limits(count)
    torch.set_num_threads(count)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextlib.contextmanager
def restored_afterwards(threads: int) -> Iterator[None]:
    """Sets the caller's threads for a workload, then restores its threads, switches and seeds."""
    flags, own_threads = read_flags(), torch.get_num_threads()
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        with threadpoolctl.threadpool_limits(threads):
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(own_threads)
        apply_flags(flags)
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        torch.set_rng_state(generators[2])
