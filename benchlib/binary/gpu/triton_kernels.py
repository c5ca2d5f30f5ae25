"""The product in Triton, for GPUs and installs that can't use the one-bit tensor cores."""

from typing import Any

import torch
import triton
import triton.language as tl

# Triton reads a kernel's annotations as the types of its arguments, so those have none.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs


@triton.jit
def _popcount(x):
    # LLVM knows this idiom and emits one `popc`; the interpreter can't run libdevice's.
    x = x - ((x >> 1) & 0x55555555)
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def _pack(x, words, lines, depth, width, line_stride, depth_stride):
    """Pack signs into words. Each program writes one word of each line of one panel."""
    task = tl.program_id(0).to(tl.int64)
    line = task // width * 64 + tl.arange(0, 64)
    bit = tl.arange(0, 32)
    k = task % width * 32 + bit
    inside = (line[:, None] < lines) & (k[None, :] < depth)
    values = tl.load(x + line[:, None] * line_stride + k[None, :] * depth_stride, inside, other=0)
    bits = (values < 0).to(tl.int32) << bit[None, :]
    tl.store(words + task * 64 + tl.arange(0, 64), tl.sum(bits, axis=1))


@triton.jit
def _multiply(a, b, out, rows, columns, depth, width, panels):
    """Multiply packed matrices.

    Each program keeps the 64 × 64 counts of two panels in registers.
    """
    task = tl.program_id(0).to(tl.int64)
    top, left, lane = task // panels, task % panels, tl.arange(0, 64)
    a += top * width * 64 + lane
    b += left * width * 64 + lane
    counts = tl.zeros((64, 64), tl.uint32)
    for word in range(width):
        a_words = tl.load(a + word * 64).to(tl.uint32, bitcast=True)
        b_words = tl.load(b + word * 64).to(tl.uint32, bitcast=True)
        counts += _popcount(a_words[:, None] ^ b_words[None, :])
    row, column = (top * 64 + lane)[:, None], (left * 64 + lane)[None, :]
    sums = (depth - 2 * counts.to(tl.int32)).to(tl.float32)
    tl.store(out + row * columns + column, sums, (row < rows) & (column < columns))


def _launch(kernel: Any, programs: int, first: torch.Tensor, *rest: Any) -> None:
    # Triton launches on the current GPU, wherever the tensors are.
    with torch.cuda.device_of(first):
        kernel[(programs,)](first, *rest)


def pack(x: torch.Tensor, words: torch.Tensor) -> None:
    panels, width, _ = words.shape
    _launch(_pack, panels * width, x, words, *x.shape, width, *x.stride())


def multiply(a: torch.Tensor, b: torch.Tensor, depth: int, out: torch.Tensor) -> None:
    _launch(_multiply, len(a) * len(b), a, b, out, *out.shape, depth, a.shape[1], len(b))
