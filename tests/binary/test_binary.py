import copy
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from llvmlite import binding, ir

from benchlib import InputError, binary
from benchlib.binary import cpu, tiles

# The popcount tiles are plain LLVM, which any CPU can run; the lookup tile needs AVX2.
KERNELS = ["avx512", "neon", *["avx2"] * (binary.kernel() in ("avx2", "avx512"))]
LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "padded": lambda x: torch.nn.functional.pad(x, (3, 2))[:, 3:-2],
    "strided": lambda x: torch.stack([x, x], 2)[:, :, 0],
    "repeated": lambda x: x[:1].expand(x.shape),
    "float64": lambda x: x.double() * 1e-300,
    "bfloat16": lambda x: x.bfloat16(),
}
VALUES = torch.tensor([0.0, -0.0, 1.5, -2.0, -1e-30, torch.inf, -torch.inf, torch.nan])


def values(rows, columns):
    return VALUES[torch.randint(len(VALUES), (rows, columns))]


def expected(a, b):
    return torch.where(a < 0, -1.0, 1.0) @ torch.where(b < 0, -1.0, 1.0)


@pytest.fixture(scope="module", params=KERNELS)
def each_kernel(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "kernel", lambda: request.param)
        yield


@pytest.mark.slow
@given(
    st.integers(0, 140),
    st.integers(0, 1100),
    st.integers(0, 270),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from(list(LAYOUTS)),
)
@example(0, 5, 3, "plain", "plain")
@example(3, 0, 5, "plain", "plain")
@example(1, 1, 1, "strided", "strided")
@example(1101, 4133, 67, "plain", "transposed")
@example(67, 777, 2115, "transposed", "plain")
def test_the_product_is_exact(each_kernel, rows, depth, columns, left, right):
    torch.manual_seed(depth)
    a, b = LAYOUTS[left](values(rows, depth)), LAYOUTS[right](values(depth, columns))
    result = binary.matmul(a, b)
    assert result.dtype == torch.float32
    assert torch.equal(result, expected(a, b))


@pytest.mark.parametrize("depth", [448, 480, 993, 65_408, 140_001])
def test_no_counter_overflows_when_every_bit_differs(each_kernel, depth):
    a, b = torch.ones(3, depth), -torch.ones(depth, 34)
    a[1], b[:, 17] = -1, 1
    assert torch.equal(binary.matmul(a, b), a @ b)


def test_a_large_result_gives_its_memory_to_the_next_only_when_no_view_is_left():
    a, b = values(2048, 5), values(5, 4096)
    first = binary.matmul(a, b)
    address, row = first.data_ptr(), first[7].numpy()
    del first
    second = binary.matmul(-a, b)
    assert second.data_ptr() != address and (row == expected(a, b)[7].numpy()).all()
    del row
    blocker = torch.empty(2048, 4096)  # it would take the address if that had been freed
    third = binary.matmul(a.flip(0), b)
    assert third.data_ptr() == address != blocker.data_ptr()
    assert torch.equal(third, expected(a.flip(0), b))


def test_packed_operands_and_a_preallocated_output(each_kernel):
    a, b = values(65, 130), values(130, 129)
    guarded = torch.full((67, 129), 7.0)
    result = binary.matmul(binary.pack(a, 1), binary.pack(b.T, 1).T, out=guarded[1:-1])
    assert torch.equal(result, expected(a, b))
    assert guarded[[0, -1]].eq(7).all()


@pytest.mark.parametrize("threads", [3, 7])
@pytest.mark.parametrize("shape", [(700, 60), (60, 700), (5, 5)])
def test_any_number_of_threads_covers_the_result(each_kernel, monkeypatch, threads, shape):
    def in_shares(serial, threaded, shares, *arguments):
        for share in range(threads):
            serial(share, threads, *arguments)

    monkeypatch.setattr(cpu, "_run", in_shares)
    a, b = values(shape[0], 100), values(100, shape[1])
    assert torch.equal(binary.matmul(a, b, out=torch.full(shape, torch.nan)), expected(a, b))


def test_it_follows_torchs_threads_and_leaves_them_alone():
    code = """
import numba, torch
from benchlib.binary import loops, matmul
seen = []
loops.lookup_threaded = loops.popcount_threaded = lambda threads, *_: seen.append(threads)
for threads in (3, 1, 2):
    torch.set_num_threads(threads)
    matmul(torch.ones(999, 999), torch.ones(999, 999))
    assert torch.get_num_threads() == threads
print(seen)"""
    environment = os.environ | {"NUMBA_NUM_THREADS": "4", "MKL_DYNAMIC": "false"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.stdout.strip() == b"[3, 2]", done.stderr


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (torch.ones(2, 3), torch.ones(4, 2), r"\(2, 3\) and \(4, 2\)"),
        (torch.ones(3), torch.ones(3, 2), "a must be a matrix"),
        (torch.ones(2, 3), torch.ones(3, 2).int(), "b must hold floats"),
        (torch.ones(2, 3), torch.ones(3, 2, device="meta"), "b is on meta"),
        (torch.ones(2, 2).numpy(), torch.ones(2, 2), "not ndarray"),
        (torch.eye(2).to_sparse(), torch.ones(2, 2), "dense"),
        (binary.pack(torch.ones(0, 2), 0), torch.ones(2, 2), "wrong axis"),
        (torch.ones(1).expand(1, 2**25), torch.ones(1).expand(2**25, 1), "limit"),
    ],
)
def test_bad_operands_are_named(a, b, words):
    with pytest.raises(InputError, match=words):
        binary.matmul(a, b)


def test_an_output_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match="contiguous float32"):
        binary.matmul(torch.ones(2, 3), torch.ones(3, 4), out=torch.ones(4, 2).T)


X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


def target(triple):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        return binding.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this LLVM has no {triple}")


@pytest.mark.parametrize(
    ("triple", "name", "features", "kernel"),
    [
        (X86, "icelake-server", "", "avx512"),
        (X86, "icelake-server", "-avx512f", "avx2"),
        (X86, "skylake-avx512", "", "avx2"),
        (X86, "haswell", "", "avx2"),
        (X86, "sandybridge", "", "portable"),
        (X86, "generic", "", "portable"),
        (ARM, "neoverse-n1", "", "neon"),
    ],
)
def test_each_cpu_gets_its_kernel(triple, name, features, kernel):
    target(triple)
    assert cpu.kernel_for(triple, name, features) == kernel


@pytest.mark.parametrize(
    ("tile", "triple", "name", "instruction"),
    [
        (tiles.wide_tile, X86, "icelake-server", "vpopcntd\t%zmm"),
        (tiles.narrow_tile, ARM, "neoverse-n1", "\tcnt"),
    ],
)
def test_a_popcount_tile_compiles_to_16_vector_counts(tile, triple, name, instruction):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [tiles.I64] * 4), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    tile(builder, *function.args)
    builder.ret_void()
    machine = target(triple).create_target_machine(name)
    assert machine.emit_assembly(binding.parse_assembly(str(module))).count(instruction) == 16


def test_the_gradient_passes_straight_through_up_to_1():
    x = torch.tensor([-1.5, -1.0, 0.0, 0.5, 1.01], requires_grad=True)
    (signs := binary.sign(x)).backward(torch.full((5,), 3.0))
    assert signs.tolist() == [-1, -1, 1, 1, 1]
    assert x.grad.tolist() == [0, 3, 3, 3, 0]


def test_a_layer_packs_once_and_again_after_each_kind_of_change(monkeypatch):
    packings = []
    monkeypatch.setattr(binary.layers, "pack", lambda *a: packings.append(1) or binary.pack(*a))
    layer, x = binary.Linear(70, 9), torch.randn(2, 3, 70)
    optimizer = torch.optim.Adam(layer.parameters(), lr=1, fused=True)
    changes = [
        lambda: None,
        lambda: torch.no_grad()(layer.weight.neg_)(),
        lambda: (layer(x).sum().backward(), optimizer.step()),
        lambda: layer.load_state_dict(binary.Linear(70, 9).state_dict()),
        lambda: (layer.weight.data.neg_(), layer.eval()),
        lambda: setattr(layer, "weight", torch.nn.Parameter(torch.randn(9, 70))),
    ]
    for count, change in enumerate(changes, 1):
        change()
        trained_form = copy.deepcopy(layer)(x)
        with torch.no_grad():
            assert torch.equal(layer(x), trained_form)
            assert torch.equal(layer(x), trained_form)
        assert len(packings) == count


@torch.no_grad()
def test_the_mlps_forms_give_the_same_logits_from_a_32nd_of_the_bytes():
    model, images = binary.MLP([128, 64, 192]), torch.randn(5, 28, 28)
    logits, small = model(images), model.weight_bytes()
    assert torch.equal(model.use_xnor(False)(images), logits)
    assert model.weight_bytes() - small == (128 * 64 + 64 * 192) * 31 // 8
