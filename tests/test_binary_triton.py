"""The GPU kernels: in Triton's interpreter, compiled ahead of time, and on a GPU if present."""

import os
import subprocess
import sys

import pytest
import torch

from benchlib import binary

triton = pytest.importorskip("triton")

SHAPES = [(1, 1, 1), (65, 100, 3), (5, 33, 130), (64, 64, 64)]


def test_the_kernels_are_exact_in_the_interpreter():
    code = f"""
import torch
from benchlib.binary import cuda, matmul, product, sign
product._backend = lambda device: cuda
for rows, depth, columns in {SHAPES}:
    a, b = torch.randn(rows, depth).round(), torch.randn(columns, 2 * depth).round().T[::2]
    print(torch.equal(matmul(a, b.double()), sign(a) @ sign(b)))"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.stdout.split() == [b"True"] * len(SHAPES), done.stderr


def test_the_kernels_compile_and_count_with_one_instruction(monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from benchlib.binary import cuda

    def assembly(kernel, *pointers):
        signature = dict.fromkeys(kernel.arg_names, "i32")
        signature |= zip(kernel.arg_names, pointers, strict=False)
        return triton.compile(ASTSource(kernel, signature), GPUTarget("cuda", 90, 32)).asm["ptx"]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert "popc.b32" in assembly(cuda._multiply, "*i32", "*i32", "*fp32")
    assert "st.global" in assembly(cuda._pack, "*bf16", "*i32")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("rows", "depth", "columns"), [*SHAPES, (0, 3, 2), (1000, 4097, 513)])
def test_the_gpu_agrees_with_the_cpu(rows, depth, columns):
    a, b = torch.randn(rows, depth).round(), torch.randn(columns, depth).round().T
    assert torch.equal(binary.matmul(a.cuda(), b.cuda()).cpu(), binary.matmul(a, b))
