"""The XNOR product against its rivals: `python benchmarks/xnor.py [MNIST_FOLDER]`, when idle.

Needs the `peers` extra. `NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=` turns AVX-512 off for numba.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numkong
import numpy as np
import torch
from llvmlite import binding, ir

import benchlib
from benchlib import binary, notebook

SIDE = 4096

# Each kernel's own instructions, on registers alone, and the pairs of bits that they compare.
INNER_LOOPS = {
    "avx512": (
        "vpxord %zmm0,%zmm1,%zmm2; vpternlogd $$202,%zmm0,%zmm1,%zmm2; vpopcntd %zmm2,%zmm2;"
        "vpaddd %zmm2,%zmm3,%zmm4",
        1024,
    ),
    "avx2": (
        "vpshufb %ymm0,%ymm1,%ymm3;"
        + "vpshufb %ymm0,%ymm1,%ymm2; vpaddb %ymm2,%ymm3,%ymm3;" * 6
        + "vpaddb %ymm3,%ymm0,%ymm4; vpsrlw $$4,%ymm3,%ymm3; vpaddb %ymm3,%ymm0,%ymm4",
        1792,
    ),
    "neon": (
        "eor v2.16b,v0.16b,v1.16b\nbsl v2.16b,v0.16b,v1.16b\ncnt v2.16b,v2.16b\n"
        "add v4.16b,v2.16b,v3.16b",
        256,
    ),
}


def instructions_alone() -> benchlib.Workload:
    """As many of those as the product needs, with no memory to wait for."""
    binding.initialize_native_asmparser()
    code, bits = INNER_LOOPS[binary.kernel()]
    register = "v" if binary.kernel() == "neon" else "xmm"
    changed = ",".join(f"~{{{register}{number}}}" for number in (2, 3, 4))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "\n".join([code] * 16), changed, [], True)

    sixteen = numba.extending.intrinsic(lambda _: (numba.none(), emit))

    @numba.njit(parallel=True)
    def spin(count: int) -> None:
        for _ in numba.prange(count):
            sixteen()

    return benchlib.Workload(lambda: spin(SIDE**3 // bits // 16))


def packed(variant: str) -> benchlib.Workload:
    a, b = binary.sign(torch.randn(2, SIDE, SIDE))
    if variant == "instructions":
        return instructions_alone()
    if variant == "xnor":
        out, left, right = torch.zeros(SIDE, SIDE), binary.pack(a, 1), binary.pack(b, 0)
        return benchlib.Workload(lambda: binary.matmul(left, right, out=out), rtol=0)
    rows = np.packbits((a < 0).numpy(), axis=1)
    columns = numkong.hammings_pack(np.packbits((b.T.contiguous() < 0).numpy(), axis=1), "uint1")
    distances, threads = numkong.zeros((SIDE, SIDE), dtype="uint32"), torch.get_num_threads()
    pool = ThreadPoolExecutor(threads)

    def share(i: int) -> None:
        span = {"start_row": i * SIDE // threads, "end_row": (i + 1) * SIDE // threads}
        numkong.hammings_packed(rows, columns, out=distances, **span)

    return benchlib.Workload(
        lambda: list(pool.map(share, range(threads))),
        output=lambda: SIDE - 2 * np.asarray(distances).astype(np.float32),
    )


def product(side: int, variant: str) -> benchlib.Workload:
    return binary.workload(variant, *binary.sign(torch.randn(2, side, side)))


def show(title: str, setup: Any, cases: Any, axis: str = "variant", **settings: Any) -> Any:
    settings = {"rounds": 6, "seconds": 1.5, "progress": False, "apart": True} | settings
    table = benchlib.measure(setup, cases, compare=axis, **settings).table()
    print(title)
    for _, row in table.iterrows():
        gain = notebook.speedup(row) if isinstance(row.verdict, str) and row.speedup > 0 else ""
        print(f"  {row[axis]}: {notebook.duration(row.mean_s)} {gain}{row.reason}", flush=True)
    return table


def mlp(folder: str) -> None:
    digits = binary.mnist.load(folder)
    torch.manual_seed(0)
    binary.mnist.train(model := binary.MLP(), digits, steps=160)

    def form(variant: str) -> Any:
        model.use_xnor(variant == "xnor")
        return torch.no_grad()(lambda: torch.cat([model(x) for x in digits.images.split(100)]))

    print(f"Accuracy {digits.accuracy(form('xnor')()):.2%} on {digits.source}")
    show("The 4096-wide MLP", form, benchlib.grid(variant=["dense", "xnor"]), rounds=4)


def main() -> None:
    print(f"Kernel {binary.kernel()}, {torch.get_num_threads()} threads")
    for rival in ("float32", "int8"):
        show("4096², packing included", product, benchlib.grid(side=SIDE, variant=[rival, "xnor"]))
    show("4096², packed", packed, benchlib.grid(variant=["numkong", "xnor"]))
    if binary.kernel() in INNER_LOOPS:
        cases = benchlib.grid(variant=["instructions", "xnor"])
        table = show("Against the instruction limit", packed, cases, check=False)
        print(f"  share of the limit: {table.speedup[1]:.0%}")
    cases = benchlib.grid(side=[SIDE, 2 * SIDE], variant="xnor")
    table = show("Twice the side", product, cases, "side", check=False)
    print(f"  rate at 8192² over that at 4096²: {8 * table.speedup[1]:.2f}")
    if sys.argv[1:]:
        mlp(sys.argv[1])


if __name__ == "__main__":
    main()
