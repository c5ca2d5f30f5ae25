"""Packs and multiplies CPU tensors: picks the kernel for this CPU, and the threads."""

import functools
import itertools
import os
import threading
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import binding
from numba.core.registry import cpu_target

from benchlib.binary import loops
from benchlib.machine.global_state import is_worker

# Packing fewer floats than this takes less time than waking another thread.
_MIN_FLOATS_PER_THREAD = 1 << 15
# The same holds for multiplying fewer pairs of words than this.
_MIN_WORD_PAIRS_PER_THREAD = 1 << 17

# The code that LLVM emits for this function shows how the CPU can count bits.
_PROBE = """
declare <16 x i32> @llvm.ctpop.v16i32(<16 x i32>)
define <16 x i32> @probe(<16 x i32> %x) {
  %count = call <16 x i32> @llvm.ctpop.v16i32(<16 x i32> %x)
  ret <16 x i32> %count
}"""


def _table_entry(row: int, column: int) -> int:
    """Return the count g, from 0 to 2, for two nibbles. See `tiles.lookup_tile`."""
    return ((row ^ column).bit_count() + row.bit_count() % 2 - column.bit_count() % 2) // 2


# Each pair of nibbles from two rows has a table, at index 16 × second + first. A table has an entry
# for each value of a column's nibble.
_TABLES = np.array(
    [
        [_table_entry(first, column) + 16 * _table_entry(second, column) for column in range(16)]
        for second, first in itertools.product(range(16), repeat=2)
    ],
    np.uint8,
)

# One of numba's thread pools aborts the process if it is entered twice at once.
_one_at_a_time = threading.Lock()

# Initialising numba takes most of a second, which every fork would otherwise spend on its first
# call.
cpu_target.target_context.refresh()


def kernel_for(triple: str, cpu: str, features: str) -> str:
    """Return the name of the best kernel for that target.

    LLVM compiles a probe to decide, because a CPU's name implies features that are not listed.
    """
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features)
    code = machine.emit_assembly(binding.parse_assembly(_PROBE))
    if "vpopcntd" in code and "zmm" in code:
        return "avx512"
    if "vpshufb" in code and ("vpsadbw\t%ymm" in code or "zmm" in code):
        return "avx2"
    return "neon" if triple.startswith(("aarch64", "arm64")) else "portable"


@functools.cache
def kernel() -> str:
    """Return the name of the CPU kernel in use: avx512, avx2, neon or portable."""
    return kernel_for(*cpu_target.target_context.codegen().magic_tuple())


@functools.cache
def _pool_owner() -> int:
    """Start numba's thread pool, and return the id of the process that started it."""
    # Starting numba's pool resets the OpenMP thread count, which is torch's too.
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)
    return os.getpid()


def _run(serial: Any, threaded: Any, max_threads: int, *arguments: Any) -> None:
    """Run the serial loop, or its threaded version on up to `max_threads` threads."""
    threads = min(max_threads, torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    # numba's pool does not survive an ordinary fork, so such a child runs the serial loop.
    if threads < 2 or not (_pool_owner() == os.getpid() or is_worker()):
        serial(0, 1, *arguments)
        return
    with _one_at_a_time:
        before = numba.get_num_threads()
        # All threads are woken, because OpenMP restarts threads when their number changes.
        numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
        try:
            threaded(threads, *arguments)
        finally:
            numba.set_num_threads(before)


def _unsigned(words: torch.Tensor) -> Any:
    return words.numpy().view(np.uint32)


def pack(x: torch.Tensor, words: torch.Tensor) -> None:
    """Pack the signs of the rows of `x` into `words`."""
    if x.dtype != torch.float32:
        x = x.sign().float()  # a plain cast would round tiny negative doubles to zero
    if 1 not in x.stride():
        x = x.contiguous()
    lines, depth = x.shape
    strides = x.stride()
    span = (lines - 1) * strides[0] + (depth - 1) * strides[1] + 1
    flat = x.as_strided([span], [1]).numpy()
    if strides[1] == 1 or (strides[0] != 1 and depth == 1):
        serial, threaded = loops.pack_along, loops.pack_along_threaded
        stride = strides[0]
    else:
        serial, threaded = loops.pack_across, loops.pack_across_threaded
        stride = strides[1]
    max_threads = x.numel() // _MIN_FLOATS_PER_THREAD
    _run(serial, threaded, max_threads, flat, stride, (lines, depth), _unsigned(words))


def multiply(a: torch.Tensor, b: torch.Tensor, depth: int, out: torch.Tensor) -> None:
    max_threads = max(len(out), 8) * b.numel() // _MIN_WORD_PAIRS_PER_THREAD
    arguments = (_unsigned(a), _unsigned(b), depth, out.numpy())
    if kernel() == "avx2":
        _run(loops.multiply_by_lookup, loops.lookup_threaded, max_threads, *arguments, _TABLES)
    else:
        wide = kernel() == "avx512"
        _run(loops.multiply_by_popcount, loops.popcount_threaded, max_threads, *arguments, wide)
