"""The XNOR product on CUDA. These run on a GPU, and through test_gpu_script.py on the emulator."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchlib import Unsupported, binary
from benchlib.binary import kernels
from benchlib.binary.gpu import choice

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

GPU = torch.device("cuda", 0)
SPECIAL = [-0.0, float("nan"), -float("nan"), -float("inf"), float("inf"), -1e-7]


def is_simulated():
    return "Simulated" in torch.cuda.get_device_properties(GPU).name


@functools.cache
def load(name):
    if name not in choice._candidates(GPU) or (name == "triton" and is_simulated()):
        pytest.skip(f"this GPU can't run the {name} kernel")
    return choice._load(name, GPU)


@pytest.fixture(params=choice.KERNELS)
def each_kernel(request, monkeypatch):
    kernel = load(request.param)
    monkeypatch.setattr(choice, "kernel_for", lambda device: kernel)


def matrix(rows, columns, dtype=torch.float32, is_transposed=False):
    x = torch.randn(rows * columns, generator=torch.Generator().manual_seed(rows)).round()
    x[: len(SPECIAL)] = torch.tensor(SPECIAL)[: len(x)]
    x = x.to(dtype)
    return x.view(columns, rows).T if is_transposed else x.view(rows, columns)


def dense(a, b):
    return (torch.where(a < 0, -1.0, 1.0).double() @ torch.where(b < 0, -1.0, 1.0).double()).float()


def layout_model(x):
    """[panel of 128 lines][chunk of 128 signs][line][4 words], padded to steps of 8 chunks."""
    negative = np.pad((x < 0).numpy(), [(0, -x.shape[0] % 128), (0, -x.shape[1] % 1024)])
    words = np.packbits(negative, axis=1, bitorder="little").view("<u4")
    return words.reshape(len(words) // 128, 128, -1, 4).transpose(0, 2, 1, 3), negative.sum(axis=1)


@settings(max_examples=12)
@given(st.integers(1, 260), st.integers(1, 2100), st.sampled_from(kernels.FLOATS), st.booleans())
@example(129, 1025, torch.float16, False)
@example(129, 1025, torch.bfloat16, True)
@example(128, 1024, torch.float64, True)
def test_the_packed_layout_is_that_of_its_numpy_model(lines, depth, dtype, is_transposed):
    x = matrix(lines, depth, dtype, is_transposed)
    words, ones = load("mma").pack(x.cuda())
    expected_words, expected_ones = layout_model(x.contiguous())
    assert np.array_equal(words.cpu().numpy().view("<u4"), expected_words)
    assert np.array_equal(ones.cpu().numpy(), expected_ones)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (0, 3, 2), (3, 0, 2), (100, 784, 130), (5, 9001, 3), (257, 31, 67), (1200, 9, 260)],
)
def test_the_product_is_exact(each_kernel, shape):
    rows, depth, columns = shape
    a, b = matrix(rows, depth), matrix(depth, columns, torch.float16)
    assert torch.equal(binary.matmul(a.cuda(), b.cuda()).cpu(), dense(a, b))


def test_a_large_product_is_exact(each_kernel):
    if is_simulated():
        pytest.skip("the emulator would take minutes")
    a, b = (torch.randn(4100, 4100, device="cuda").round() for _ in range(2))
    assert torch.equal(binary.matmul(a, b), dense(a, b))


def test_strided_operands_and_an_output_at_an_odd_address(each_kernel):
    a, b = matrix(10, 300), matrix(100, 12)
    block = torch.full((1 + 5 * 6 + 1,), 7.0, device="cuda")
    binary.matmul(a.cuda()[::2, ::3], b.cuda()[:, ::2], out=block[1:-1].view(5, 6))
    assert block.cpu().tolist() == [7, *dense(a[::2, ::3], b[:, ::2]).flatten().tolist(), 7]


@torch.no_grad()
def test_the_fused_layer_gives_the_dense_forms_very_numbers(each_kernel):
    layer, x = binary.Linear(70, 9).cuda(), torch.randn(2, 3, 70).cuda()
    fused, layer.xnor = layer(x), False
    assert torch.equal(fused, layer(x))


def choose():
    return choice.kernel_for.__wrapped__(GPU).name


def test_the_first_choice_passes_its_check_and_leaves_the_random_numbers(recwarn):
    state = torch.get_rng_state()
    assert choose() in choice._candidates(GPU)
    assert not [str(w.message) for w in recwarn if "XNOR" in str(w.message)]
    assert torch.equal(state, torch.get_rng_state())


@pytest.fixture
def two_kernels(monkeypatch):
    """The first, named wgmma, is broken by whatever replaces its `multiply`."""
    load("mma")
    first, second = (choice._load("mma", GPU) for _ in range(2))
    monkeypatch.setattr(choice, "_candidates", lambda device: ["wgmma", "mma"])
    monkeypatch.setattr(choice, "_load", lambda name, _: first if name == "wgmma" else second)
    return first, second


@pytest.mark.parametrize(
    ("multiply", "words"),
    [(lambda *_: None, "its product is wrong"), (lambda *_: 1 / 0, "division by zero")],
)
def test_a_wrong_kernel_is_passed_over_with_a_warning(two_kernels, multiply, words):
    first, second = two_kernels
    first.name, first.multiply = "wgmma", multiply
    with pytest.warns(UserWarning, match=f"wgmma kernel .* {words}"):
        assert choose() == "mma"
    second.multiply = multiply
    with pytest.warns(UserWarning), pytest.raises(Unsupported, match="No XNOR kernel works"):
        choose()


def test_where_the_instruction_is_emulated_the_quicker_kernel_wins(two_kernels, monkeypatch):
    first, _ = two_kernels
    first.name, multiply = "wgmma", first.multiply
    first.multiply = lambda *arguments: (torch.cuda._sleep(2 * 10**8), multiply(*arguments))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
    monkeypatch.setattr(choice, "_RACE_SIDE", 64)
    assert choose() == "mma"
