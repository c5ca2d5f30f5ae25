"""The GPU kernels without a GPU: compiled ahead of time, and Triton's in its interpreter."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import benchlib

triton = pytest.importorskip("triton")

SHAPES = [(1, 1, 1), (65, 100, 3), (5, 33, 130), (64, 64, 64)]


def test_tritons_kernels_are_exact_in_the_interpreter():
    code = f"""
import torch
from benchlib.binary import kernels, matmul, product, sign
from benchlib.binary.gpu import triton_kernels
product.kernel_for = lambda device: kernels.PanelKernel("triton", triton_kernels)
for rows, depth, columns in {SHAPES}:
    a, b = torch.randn(rows, depth).round(), torch.randn(columns, 2 * depth).round().T[::2]
    print(torch.equal(matmul(a, b.double()), sign(a) @ sign(b)))"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    if b"only 0-dimensional arrays can be converted" in done.stderr:
        pytest.skip("up to Triton 3.6, the interpreter can't run a loop with NumPy 2.4 or later")
    assert done.stdout.split() == [b"True"] * len(SHAPES), done.stderr


def test_tritons_kernels_compile_and_count_with_one_instruction(monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from benchlib.binary.gpu import triton_kernels

    def assembly(kernel, *pointers):
        signature = dict.fromkeys(kernel.arg_names, "i32")
        signature |= zip(kernel.arg_names, pointers, strict=False)
        return triton.compile(ASTSource(kernel, signature), GPUTarget("cuda", 90, 32)).asm["ptx"]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert "popc.b32" in assembly(triton_kernels._multiply, "*i32", "*i32", "*fp32")
    assert "st.global" in assembly(triton_kernels._pack, "*bf16", "*i32")


@pytest.fixture
def nvrtc(monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings")
    from benchlib.binary.gpu import nvrtc

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    return nvrtc


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "instructions"),
    [("sm_80", {"BMMA"}), ("sm_90a", {"BMMA", "BGMMA"}), ("sm_120", {"IMMA"})],
)
def test_the_cuda_kernels_compile_for_tensor_cores(nvrtc, tmp_path, architecture, instructions):
    (file := tmp_path / "xnor.cubin").write_bytes(nvrtc.compile_for(architecture))
    disassembler = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
    code = subprocess.check_output([disassembler, "--print-code", file], text=True)
    assert set(re.findall(r"\b[A-Z]+MMA\b", code)) == instructions
    assert len(set(re.findall(r"\.text\.(pack_\w+)", code))) == 8
    if "IMMA" not in instructions:  # where they are native, the counts stay in registers
        assert not re.search(r"\b(STL|LDL)\b", code)


def test_machine_code_is_compiled_once_and_a_failure_gives_the_compilers_words(nvrtc, monkeypatch):
    monkeypatch.setattr(nvrtc, "_source", lambda: b'extern "C" __global__ void empty() {}')
    code = nvrtc.machine_code("sm_80")
    with monkeypatch.context() as patch:
        patch.delattr(nvrtc, "compile_for")
        assert nvrtc.machine_code("sm_80") == code
    monkeypatch.setattr(nvrtc, "_source", lambda: b"no C++")
    with pytest.raises(RuntimeError, match=r"xnor\.cu\(1\): error"):
        nvrtc.machine_code("sm_80")


def test_a_users_triton_kernel_travels_to_the_workers(measure):
    import triton.language as tl

    @triton.autotune([triton.Config({"N": 1})], key=[])
    @triton.jit(do_not_specialize=["value"])
    def fill(x, value, N: tl.constexpr):
        tl.store(x, value)

    def setup():
        facts = {"key": fill.fn.cache_key, "free": str(fill.fn.do_not_specialize)}
        return benchlib.Workload(int, details=lambda: facts)

    row = measure(setup).table().iloc[0]
    assert (row.get("key"), row.get("free")) == (fill.fn.cache_key, "['value']"), row.traceback
