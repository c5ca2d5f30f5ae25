"""The CUDA tests and every GPU figure, beside its target: `python benchmarks/gpu.py [PART ...]`.

With `--caller`, it first opens CUDA, as a notebook would, so that no fork can serve.
It needs pytest and hypothesis but no Jupyter, and is meant to take under 5 minutes. The targets are
for an H100 or H200 with nothing else on it. `--small` only shows that the script works, as CI does
on the simulated GPU. The exit status is 1 if a part failed, whether or not the targets were met.
"""

import argparse
import importlib.util
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # a borrowed machine need not have benchlib installed

NEEDED = (
    *("cloudpickle", "filelock", "hypothesis", "numba", "pandas", "psutil", "pydantic", "pynvml"),
    *("pytest", "scipy", "threadpoolctl", "torch", "tqdm"),
)
if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
    sys.exit(f"These modules are missing: {', '.join(missing)}.")

import torch  # noqa: E402

import benchlib  # noqa: E402
from benchlib import Workload, binary, grid  # noqa: E402
from benchlib.backends import silence_profiler  # noqa: E402

# By default this process never opens the GPU, so no fault in a kernel can stop the later parts.
ON_GPU = {"device": "cuda", "progress": False, "timeout": 60}
TEST_FILES = ("tests/timing/cuda/test_cuda.py", "tests/binary/test_binary_gpu.py")


@dataclass(frozen=True)
class Sizes:
    vectors: tuple[int, ...] = (1 << 10, 1 << 22, 1 << 24, 1 << 27, 1 << 30)  # 2 µs to 2 ms
    large_vector: int = 1 << 24
    trials: int = 10
    fresh_rounds: int = 16
    side: int = 8192
    width: int = 4096
    seconds: float = 0.25
    test_timeout_s: float = 150
    huge_vector: int = 4096 * 393_216


SMALL = Sizes((1 << 4, 1 << 16), 1 << 16, 2, 3, 32, 16, 0.01, 1800, 1 << 20)


class Figure(NamedTuple):
    what: str
    found: str
    target: str
    is_met: bool


def micros(seconds: float) -> str:
    return f"{seconds * 1e6:,.2f} µs"


def measured(*arguments: Any, **settings: Any) -> benchlib.Run:
    run = benchlib.measure(*arguments, **ON_GPU | settings)
    for row in run.table().itertuples():
        if row.status not in ("ok", "unsupported"):
            raise RuntimeError(f"{row.status}: {row.reason}\n{row.traceback}")
    return run


def negation(elements: int) -> Callable[[], torch.Tensor]:
    x = torch.ones(elements, device="cuda")
    y = torch.empty_like(x)
    return lambda: torch.neg(x, out=y)


def tests(sizes: Sizes) -> Iterator[Figure]:
    variables = os.environ | ({"BENCHLIB_FORK": "0"} if torch.cuda.is_initialized() else {})
    for file in TEST_FILES:  # each in its own process, since a wrong kernel can poison one
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            file,
        ]
        try:
            done = subprocess.run(
                command,
                cwd=ROOT,
                env=variables,
                capture_output=True,
                text=True,
                timeout=sizes.test_timeout_s,
            )
            output, has_passed = (
                done.stdout + done.stderr * bool(done.returncode),
                not done.returncode,
            )
        except subprocess.TimeoutExpired as error:
            output, has_passed = f"{(error.stdout or b'').decode()}\ntimed out", False
        has_passed &= " passed" in output
        if not has_passed:
            print(output)
        yield Figure(file, output.strip().rpartition("\n")[2], "all pass", has_passed)


def clock(sizes: Sizes) -> Iterator[Figure]:
    def profiled(elements: int) -> Workload:
        silence_profiler()
        call = negation(elements)

        def kernel_time() -> dict[str, float]:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as found:
                for _ in range(21):
                    call()
                torch.cuda.synchronize()
            kernels = [e for e in found.events() if e.device_type == torch.autograd.DeviceType.CUDA]
            kernel_s = statistics.median(e.time_range.elapsed_us() for e in kernels) / 1e6
            return {"kernel_s": kernel_s * round(len(kernels) / 21)}  # torch splits a huge vector

        return Workload(call, details=kernel_time)

    cases = grid(elements=sizes.vectors)
    ours = measured(negation, cases, rounds=3, seconds=sizes.seconds / 2).table()
    theirs = measured(profiled, cases, rounds=1, seconds=0.01).table()  # apart: it slows launches
    for row, kernel_s in zip(ours.itertuples(), theirs.kernel_s, strict=True):
        yield Figure(
            f"device_s of a kernel of {micros(kernel_s)}",
            f"{micros(row.device_s)}; host {micros(row.host_s)}, wall {micros(row.mean_s)}",
            "within 5% or 1.5 µs",
            abs(row.device_s - kernel_s) <= max(0.05 * kernel_s, 1.5e-6),
        )


def speed(sizes: Sizes) -> Iterator[Figure]:
    times = []
    for _ in range(1 + math.ceil(sizes.trials / 2)):
        start = time.monotonic()
        result = benchlib.compare(
            lambda x: x + x,
            lambda x: x * 2,
            lambda: torch.randn(sizes.large_vector // 16, device="cuda"),
            **ON_GPU | ({"seconds": sizes.seconds} if sizes is SMALL else {}),
        )
        times.append(time.monotonic() - start)
    later = statistics.median(times[1:])
    fresh = result.run.table().fresh_rounds[1]
    found = f"{later:.2f} s (longest {max(times[1:]):.2f}); {fresh} rounds in fresh processes"
    yield Figure("One comparison, after the first", found, "1.5 s", later <= 1.5)


def planted(sizes: Sizes) -> Iterator[Figure]:
    def launches(count: int) -> Callable[[], Any]:
        call = negation(1 << 10)
        return lambda: [call() for _ in range(count)][-1]

    cases, truth, excluded, covered = grid(count=[101, 100]), 1.01, 0, 0
    for _ in range(sizes.trials):
        run = measured(launches, cases, compare="count", clock="device", seconds=sizes.seconds)
        row = run.table().iloc[1]
        excluded += row.speedup_low > 1
        covered += row.speedup_low <= truth <= row.speedup_high
    last = f"the last was {row.speedup:.4f} [{row.speedup_low:.4f}, {row.speedup_high:.4f}]"
    for what, count in (("excludes 1", excluded), ("covers 1.01", covered)):
        found = f"{count} of {sizes.trials}; {last}"
        yield Figure(
            f"101 tiny kernels or 100: {what}", found, "9 in 10", count >= 0.9 * sizes.trials
        )


def spread(sizes: Sizes) -> Iterator[Figure]:
    def doubling(cost: str, variant: str) -> Callable[[], Any]:
        x = torch.ones(sizes.large_vector if cost == "memory" else 16, device="cuda")
        return (lambda: x + x) if variant == "add" else (lambda: x * 2)

    def log_ratios(run: benchlib.Run, baseline: int) -> list[float]:
        old, new = (run.results[case].costs for case in (baseline, baseline + 1))
        return [math.log(old[number].call_s / new[number].call_s) for number in old]

    def margin(row: Any) -> float:
        return math.log(row.speedup_high / row.speedup)

    bounds = ["memory", "launching"]
    cases = grid(cost=bounds, variant=["add", "multiply"])
    options = {"compare": "variant", "check": False}
    count, round_s = sizes.fresh_rounds, sizes.seconds / 8
    fresh = measured(
        doubling, cases, rounds=count, seconds=count * round_s, fresh_processes=True, **options
    )
    reused = [
        measured(doubling, cases, seconds=sizes.seconds, **options) for _ in range(sizes.trials)
    ]
    for bound, baseline in zip(bounds, (0, 2), strict=True):
        truth = fresh.table().iloc[baseline + 1]
        rows = [run.table().iloc[baseline + 1] for run in reused]
        covered = sum(
            abs(math.log(row.speedup / truth.speedup)) <= math.hypot(margin(row), margin(truth))
            for row in rows
        )
        within = statistics.fmean(statistics.stdev(log_ratios(run, baseline)) for run in reused)
        yield Figure(
            f"Bound by {bound}: one process agrees with fresh ones, within both intervals",
            f"{covered} of {len(rows)}. Fresh: {truth.speedup:.4f} [{truth.speedup_low:.4f}, "
            f"{truth.speedup_high:.4f}]. Rounds differ by {within:.2%} in one process, and by "
            f"{statistics.stdev(log_ratios(fresh, baseline)):.2%} in fresh ones",
            "9 in 10",
            covered >= 0.9 * len(rows),
        )


def xnor(sizes: Sizes) -> Iterator[Figure]:
    def product(variant: str) -> Workload:
        a, b = binary.sign(torch.randn(2, sizes.side, sizes.side, device="cuda"))
        return binary.workload(variant, a, b)

    # The tests have checked the products. Here that would copy gigabytes to the CPU.
    cases = grid(variant=["float16", "float8", "xnor_packed", "xnor"])
    run = measured(product, cases, compare="variant", check=False, rounds=4, seconds=sizes.seconds)
    for variant, rival, limit_s in (("xnor_packed", "float8", 210e-6), ("xnor", "float16", 400e-6)):
        row = run.table(baseline=rival).set_index("variant").loc[variant]
        yield Figure(
            f"{variant} at {sizes.side}², by the {row.kernel} kernel",
            f"{micros(row.mean_s)}; {row.speedup:.2f}x {rival} "
            f"[{row.speedup_low:.2f}, {row.speedup_high:.2f}]",
            f"{limit_s * 1e6:.0f} µs, and 3x {rival}",
            row.mean_s <= limit_s and row.speedup >= 3,
        )


def mlp(sizes: Sizes) -> Iterator[Figure]:
    def form(batch: int, variant: str) -> Callable[[], Any]:
        model = binary.MLP([sizes.width] * 3).cuda().eval().use_xnor(variant == "xnor")
        x = torch.randn(batch, 28, 28, device="cuda")
        return torch.no_grad()(lambda: model(x))

    cases = grid(batch=[100, sizes.width], variant=["dense", "xnor"])
    table = measured(form, cases, compare="variant", rounds=3, seconds=sizes.seconds).table()
    for row in table[table.variant == "xnor"].itertuples():
        yield Figure(
            f"The {sizes.width}-wide MLP at batch {row.batch}, bound by the {row.bound_by}",
            f"{row.speedup:.2f}x its dense form [{row.speedup_low:.2f}, {row.speedup_high:.2f}]",
            "faster",
            row.verdict == "faster",
        )


def changes(sizes: Sizes) -> Iterator[Figure]:
    from benchlib.studies.model import Search, Subject  # only this part needs torchvision

    def build() -> torch.nn.Module:
        side = max(8, sizes.width // 16)
        layers = [torch.nn.Conv2d(3, side, 3), torch.nn.ReLU(), torch.nn.Conv2d(side, 8, 3)]
        return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(8 * 144, side))

    names = ["cudnn_benchmark", "tf32", "float16", "cuda_graph"]
    search = Search(Subject(build, shape="3x16x16", device="cuda"), names, "inference", 8)
    cases = grid(changes=["unchanged", *names])
    options = {"compare": "changes", "apart": True, "rounds": 2, "seconds": sizes.seconds}
    for row in measured(search.workload, cases, **options).table()[1:].itertuples():
        found = row.reason or (
            f"{row.speedup:.2f}x [{row.speedup_low:.2f}, {row.speedup_high:.2f}], "
            f"error {row.error:.1g}"
        )
        yield Figure(f"A small convnet with {row.changes}", found, "it runs", row.status == "ok")


def huge(sizes: Sizes) -> Iterator[Figure]:
    """KernelBench has problems with inputs of 6 GB, which must fit a card of 24 GB."""

    def activation(variant: str) -> Workload:
        def output(x: torch.Tensor) -> torch.Tensor:
            (folder / str(torch.cuda.max_memory_allocated())).touch()
            return x.relu() if variant == "relu" else x.clamp(min=0)

        return Workload(output, inputs=lambda: torch.randn(sizes.huge_vector, device="cuda"))

    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measured(activation, grid(variant=["relu", "clamp"]), compare="variant", rounds=3)
        copies = max(int(file.name) for file in folder.iterdir()) / (4 * sizes.huge_vector)
    found = f"{copies:.2f} times their size"
    yield Figure(
        f"GPU memory for inputs of {4e-9 * sizes.huge_vector:.1f} GB",
        found,
        "under 3.5",
        copies < 3.5,
    )


PARTS = {
    part.__name__: part for part in (clock, speed, planted, spread, xnor, mlp, changes, huge, tests)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--caller", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"There is no part {min(unknown)!r}.")
    if options.caller:
        torch.zeros(1, device="cuda")
    start, failed = time.monotonic(), []
    try:
        first = measured(lambda: int, rounds=1, seconds=0.001)
    except benchlib.InputError as error:
        sys.exit(str(error))
    system = first.manifest["environment"]
    place = first.history.all_rounds[0].place
    print(f"{system['hardware']['gpu']}, torch {system['software']['torch']}, {place}", flush=True)
    for name in options.parts or PARTS:
        began = time.monotonic()
        try:
            for what, found, target, is_met in PARTS[name](SMALL if options.small else Sizes()):
                print(
                    f"{'met' if is_met else 'MISSED':7} {what}: {found}. Target: {target}.",
                    flush=True,
                )
                if name == "tests" and not is_met:
                    failed.append(what)
        except Exception:
            traceback.print_exc(file=sys.stdout)
            failed.append(name)
        print(f"{'':7} ({name} took {time.monotonic() - began:.0f} s)", flush=True)
    print(f"{time.monotonic() - start:.0f} s in all. Failed: {', '.join(failed) or 'nothing'}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
