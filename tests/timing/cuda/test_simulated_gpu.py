"""What a real GPU won't do on request: neighbours, throttling, exclusive mode, a second GPU.

Only new Pythons see the simulated GPU, so here they serve in place of the caller's forks.
"""

import fcntl
import inspect
import json
import math
import os
import runpy
import subprocess
import sys
import textwrap
import weakref

import pytest
import torch

import benchlib
from benchlib import Workload, grid, notebook, plots
from benchlib.checks.operators import watching_operators
from benchlib.machine import compiling
from benchlib.report import diff as diff_report
from benchlib.report import summary
from benchlib.results.diff import diff
from benchlib.timing import placement

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the simulation needs forks"),
]

MILLISECOND = 2_000_000  # in cycles


@pytest.fixture
def on_gpu(measure, simulated_gpu, monkeypatch, tmp_path):
    """`gpu` changes the simulated machine. `on_gpu.contexts()` counts those of the last run."""
    monkeypatch.setenv("PYTHONPATH", simulated_gpu["PYTHONPATH"])
    monkeypatch.setattr(placement, "obstacle_to_forking", lambda values: "it is simulated")
    monkeypatch.setattr(placement, "_caller", lambda *given: placement._new_pythons(*given[:2]))
    log = tmp_path / "contexts"

    def run(*arguments, gpu=None, **options):
        log.write_text("")
        monkeypatch.setenv("SIMULATED_GPU", json.dumps({"log": str(log)} | (gpu or {})))
        return measure(*arguments, **{"device": "cuda", "threads": 1} | options)

    run.contexts = lambda: len(log.read_text().splitlines())
    return run


def spinning(cycles=MILLISECOND, variant=None):
    return lambda: torch.cuda._sleep(cycles)


PAIR = {"cases": grid(variant=["a", "b"]), "compare": "variant", "check": False}


@pytest.mark.parametrize("cycles", [1000, 20_000, 4 * MILLISECOND])
@pytest.mark.parametrize("singly", [False, True])
def test_the_device_time_is_the_kernels_without_the_events(on_gpu, cycles, singly):
    table = on_gpu(lambda: Workload(spinning(cycles), singly=singly), gpu={"tick_s": 1e-9}).table()
    assert table.device_s[0] == pytest.approx(1.5e-6 + cycles / 2e9, rel=0.01)


def test_times_do_not_snap_to_the_ticks_of_the_events(on_gpu):
    def setup(cycles):
        return Workload(spinning(cycles), singly=True)

    options = {"clock": "device", "rounds": 8, "seconds": 0.05, "gpu": {"tick_s": 1.024e-6}}
    table = on_gpu(setup, grid(cycles=[2000, 4200]), **options).table()
    assert table.mean_s.tolist() == pytest.approx([2.5e-6, 3.6e-6], abs=0.25e-6)
    assert (table.high_s > 1.002 * table.low_s).all()


def test_a_profile_without_kernels_is_none(on_gpu):
    run = on_gpu(
        lambda variant: torch.ones(8, device="cuda").neg,
        **PAIR,
        explain=True,
        gpu={"kernels_profiled": False},
    )
    assert "saw no kernel" in run.history.profiles(0)[0][0].failure


def test_the_profilers_own_overhead_is_no_kernel(on_gpu):
    run = on_gpu(lambda variant: torch.ones(8, device="cuda").neg, **PAIR, explain=True)
    parts = run.history.profiles(0)[0][0].parts
    assert [part.own_s for part in parts if part.operator == "aten::neg"] == [pytest.approx(1.5e-6)]


def test_another_librarys_arena_leaves_no_memory_figure(on_gpu):
    def setup():
        session = type("InferenceSession", (), {"__module__": "onnxruntime.capi"})()
        return lambda: session and torch.cuda._sleep(10)

    row = on_gpu(setup, memory=True).table().iloc[0]
    assert math.isnan(row.peak_bytes) and "another library" in row.warnings


def test_cudnns_limit_and_the_allocators_variable_are_carried_and_recorded(on_gpu, monkeypatch):
    if torch.backends.cudnn.benchmark_limit is None:
        pytest.skip("this torch has no cuDNN")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark_limit", 3)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:False")

    def setup():
        return Workload(spinning(), details=lambda: {"limit": torch.backends.cudnn.benchmark_limit})

    run = on_gpu(setup)
    assert run.table().limit[0] == 3
    assert "PYTORCH_ALLOC_CONF" in run.manifest["environment"]["variables"]


def test_benchlibs_own_processes_are_no_neighbours(on_gpu):
    run = on_gpu(spinning, **PAIR, apart=True, gpu={"neighbours": 1})
    assert set(run.samples().other_processes) == {1}


def test_a_mig_device_has_sensors_and_the_driver_is_recorded(on_gpu):
    run = on_gpu(spinning, gpu={"prefix": "MIG"})
    assert set(run.samples().temperature_c) == {60}
    assert run.manifest["environment"]["software"]["driver"] == "600.1"


def test_the_pool_of_a_cuda_graph_counts_as_held(on_gpu):
    def setup():
        from simulated_tensors import Memory

        pool = {"total_size": 1 << 20, "allocated_size": 0}
        Memory.segments = [pool | {"segment_pool_id": (0, 1)}, pool | {"segment_pool_id": (0, 0)}]
        weakref.finalize(graph := spinning(), setattr, Memory, "segments", ())
        return graph

    assert on_gpu(setup, memory=True).table().held_bytes[0] == 1 << 20


def test_the_compilers_counters_count_a_full_graph_too():
    before = compiling.activity()
    torch.compile(lambda x: x + 2, backend="eager", fullgraph=True)(torch.ones(1))
    done = compiling.activity().since(before)
    assert done.graphs == 1 and done.frames


def test_split_k_reaches_the_timing(measure, monkeypatch):
    matmul, name = torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"
    if not hasattr(matmul, f"{name}_split_k"):
        pytest.skip("this torch has no such switch")
    monkeypatch.setattr(placement, "obstacle_to_forking", lambda values: "it is simulated")

    def setup():
        assert not torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction_split_k
        return int

    setattr(matmul, name, (False, False))
    try:
        assert measure(setup, apart=True).table().status[0] == "ok"
    finally:
        setattr(matmul, name, True)


def test_a_planted_percent_behind_the_launching_is_found(on_gpu):
    cases = grid(cycles=[5080, 5000])  # 4.04 µs and 4 µs
    row = on_gpu(spinning, cases, compare="cycles", clock="device", rounds=16).table().iloc[1]
    assert row.bound_by == "host"
    assert 1.005 < row.speedup_low < row.speedup_high < 1.015
    assert "clock='wall' shows" in row.warnings


@pytest.mark.parametrize(
    ("gpu", "words"),
    [
        ({}, ""),
        ({"neighbours": 10}, ""),
        ({"neighbours": 10, "busy": True}, "shared with 10 other processes"),
        ({"neighbours": 10, "busy": True, "listed": False}, "shared with other work"),
        ({"mhz": 1400, "throttle_bits": 0x24}, "throttled (power limit, temperature) in 2 of 2"),
        ({"mhz": 1750, "throttle_bits": 0x04}, ""),
        ({"mhz": 1990, "throttle_bits": 0x04}, ""),
        ({"mhz": 1400, "throttle_bits": 0x02}, ""),  # the user has locked the clock
    ],
)
def test_the_gpus_state_earns_a_warning_only_if_it_changes_the_reading(on_gpu, gpu, words):
    run = on_gpu(spinning, gpu=gpu, seconds=0.04)
    found = [text for text in run.results[0].warnings if "GPU" in text]
    assert [words in text for text in found] == [True] * bool(words)
    assert run.table().device_s[0] == pytest.approx(2 / gpu.get("mhz", 2000), rel=0.01)


def test_throttling_is_no_matter_for_a_call_that_launching_bounds(on_gpu):
    table = on_gpu(lambda: spinning(1), gpu={"mhz": 1400, "throttle_bits": 4}).table()
    assert "throttled" not in table.warnings[0]


def test_a_comparison_opens_one_context(on_gpu):
    run = on_gpu(spinning, **PAIR, rounds=8)
    assert (on_gpu.contexts(), run.table().fresh_rounds.tolist()) == (1, [0, 0])


def test_the_tensors_of_a_side_are_let_go_before_the_next_is_set_up(on_gpu, tmp_path):
    def setup(n):
        with (tmp_path / "held").open("a") as file:
            print(torch.cuda.memory_allocated(), file=file)
        return torch.ones(1 << 23, device="cuda").neg

    on_gpu(setup, grid(n=[1, 2, 3]), memory=False)
    held = list(map(int, (tmp_path / "held").read_text().split()))
    assert len(held) >= 6 and max(held) < 4 << 23  # a side's own padding is less
    assert on_gpu.contexts() == 1


def test_a_crash_in_a_later_round_costs_one_row(on_gpu, tmp_path):
    def setup(variant):
        (tmp_path / f"{variant}-{len(list(tmp_path.iterdir()))}").touch()
        if variant == "b" and len(list(tmp_path.glob("b-*"))) > 3:
            os._exit(3)
        return spinning()

    table = on_gpu(setup, grid(variant=list("abc")), compare="variant", rounds=5).table()
    assert table.status.tolist() == ["ok", "crashed", "ok"], table.reason.tolist()


def test_what_a_set_up_prints_is_shown_from_a_process_that_lives_on(on_gpu, capsys):
    on_gpu(lambda n: print("case", n) or spinning(), grid(n=[1, 2]))
    assert capsys.readouterr().err.split("\n")[:2] == ["case 1", "case 2"]


@pytest.mark.parametrize("fresh", [False, True])
def test_exclusive_mode_works_with_one_process_at_a_time(on_gpu, tmp_path, fresh):
    def setup(variant):
        return Workload(spinning(), bytes=1 << 20)

    gpu = {"exclusive": str(tmp_path / "lock")}
    run = on_gpu(setup, **PAIR, gpu=gpu, fresh_processes=fresh, ceilings=True)
    assert run.table().status.tolist() == ["ok", "ok"]
    assert run.ceilings


def test_exclusive_mode_is_refused_with_the_reason_where_it_cannot_work(on_gpu, tmp_path):
    gpu = {"exclusive": str(tmp_path / "lock")}
    assert "exclusive-process" in "".join(
        on_gpu(spinning, **PAIR, gpu=gpu, apart=True).table().reason
    )
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(benchlib.InputError, match="exclusive-process mode"):
            on_gpu(spinning, gpu=gpu)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_second_gpu_is_waited_for_and_a_third_is_left_alone(on_gpu, tmp_path, device):
    def setup():
        return torch.ones(1 << 22, device="cuda:1").neg_  # 1.7 ms

    row = on_gpu(setup, gpu={"gpus": 3}, device=device).table().iloc[0]
    assert row.mean_s > 1.6e-3
    assert ("another stream or GPU" in row.warnings) == (device == "cuda")
    assert " 2" not in (tmp_path / "contexts").read_text()


def test_work_on_a_stream_that_torch_does_not_know_is_noticed(on_gpu):
    def setup():
        import timeline

        raw = timeline.Queue(0)
        return lambda: (torch.cuda._sleep(1), raw.launch(1e-3))[0]

    assert "another stream" in on_gpu(setup, clock="device").table().reason[0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_module_that_starts_cuda_on_import(on_gpu, tmp_path, monkeypatch, device):
    source = "import torch\nif torch.cuda.is_available():\n    torch.cuda.init()\nCYCLES = 10\n"
    (tmp_path / f"starts_{device}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__(f"starts_{device}")
    assert on_gpu(lambda: spinning(module.CYCLES), device=device).table().status[0] == "ok"


BEFORE_AND_AFTER_OPENING = """
import benchlib, torch
quick = {"device": "cuda", "rounds": 2, "seconds": 0.004}

def show(run):
    print(*set(run.table().status), *{stored.place for stored in run.history.all_rounds})

layer, x = torch.nn.Linear(2, 2), torch.ones(2)
show(benchlib.measure(lambda: layer.to("cuda").weight.neg, **quick))
assert not (torch.cuda.is_initialized() or layer.weight.is_cuda)
x = torch.full([4], -1.0, device="cuda")
torch.manual_seed(77)
show(benchlib.compare(lambda: x.relu(), lambda: x.relu_(), **quick).run)
assert x.sum().item() == -4 and torch.cuda.get_rng_state_all() == [77]
show(benchlib.measure(lambda: torch.ones(4, device="cuda").neg, **quick))
torch.cuda.set_device(1)
print(benchlib.compare(int, int, **quick).run.manifest["settings"]["device"])
"""


def test_a_caller_is_forked_until_it_has_opened_cuda(simulated_gpu):
    command = [sys.executable, "-c", BEFORE_AND_AFTER_OPENING]
    printed = subprocess.check_output(
        command, env=os.environ | simulated_gpu | {"SIMULATED_GPU": '{"gpus": 2}'}, text=True
    )
    assert printed.splitlines() == ["ok fork", "ok caller", "ok caller", "cuda:1"]


def test_a_users_own_columns_win(on_gpu):
    def setup(device):
        return Workload(phases={"host": spinning()}, details=lambda: {"device_s": "mine"})

    run = on_gpu(setup, grid(device=["x"]))
    row = run.table().iloc[0]
    assert (row.device, row.device_s, row.bound_by) == ("x", "mine", "device")
    assert row.host_s == row.mean_s
    assert (run.samples().host_s == run.samples().time_s).all()


def test_a_report_names_each_rows_device_and_no_threads(on_gpu, monkeypatch):
    monkeypatch.setattr("benchlib.report.phrases.was_too_busy", lambda runs: False)

    def setup(place, n):
        x = torch.ones(n, device=place)
        return Workload(x.sum, bytes=x.nbytes, flops=n)

    run = on_gpu(setup, grid(place=["cpu", "cuda"], n=[1 << 20]), ceilings=True)
    assert run.table().device.tolist() == ["cpu", "cuda"]
    assert run.table().limit_share.notna().tolist() == [False, True]
    assert "a time on the CPU. This applies to “cpu”" in "\n".join(summary.warnings(run))
    assert "of this GPU's" in notebook.limits(run) and "tf32" in summary.limits(run).to_string()
    labels = [text.get_text() for text in plots.bandwidth(run).legends[0].get_texts()]
    assert "limit of the GPU's memory" in labels


def test_tf32_on_one_side_passes_with_a_warning_and_its_own_limit(on_gpu):
    def setup(tf32):
        torch.backends.cuda.matmul.allow_tf32 = tf32
        a = torch.randn(256, 256, device="cuda")
        return Workload(lambda: a @ a, flops=2 * 256**3)

    table = on_gpu(setup, grid(tf32=[False, True]), compare="tf32", rounds=4, ceilings=True).table()
    assert table.relative_error[1] > 1e-4
    assert "TF32" in table.warnings[1]
    assert table.limit_share.between(0.8, 1.05).all()


def test_watching_operators_leaves_compiled_code_compiled():
    runs = []

    def backend(graph, _):
        return lambda *arguments: runs.append(1) or graph(*arguments)

    compiled, set_stream = torch.compile(lambda x: x @ x, backend=backend), torch.cuda.set_stream
    compiled(torch.ones(2, 2))
    before = compiling.activity()
    with watching_operators(has_compiled=True) as seen:
        compiled(torch.ones(2, 2))
    compiled(torch.ones(2, 2))
    assert (len(runs), compiling.activity(), seen.may_use_tf32) == (2, before, False)
    assert torch.cuda.set_stream is set_stream


def test_the_gate_compares_the_gpus_clocks(on_gpu):
    def with_sizes(*cycles, **options):
        run = on_gpu(lambda n: spinning(cycles[n]), grid(n=[0, 1, 2]), rounds=5, **options)
        for stored in run.history.all_rounds:
            for trial in stored.trials:
                trial.disturbed = {}  # the simulated clock's jumps look like time that was lost
        return {"": benchlib.Run(run.manifest, run.history, None)}

    same, slower = [MILLISECOND] * 3, [MILLISECOND, MILLISECOND, 2 * MILLISECOND]
    old = with_sizes(*same)
    result = diff(old, with_sizes(*same, gpu={"mhz": 800}))
    assert not result.failed
    assert "at 2,000 and then 800 MHz" in "".join(diff_report.sentences(result))
    assert [case.verdict for case in diff(old, with_sizes(*slower)).cases].count("slower") == 1
    with pytest.raises(benchlib.InputError, match="wall clock and the new one the device clock"):
        diff(old, with_sizes(*same, clock="device"))


def test_the_device_clock_needs_cuda():
    with pytest.raises(benchlib.InputError, match="needs device='cuda'"):
        benchlib.measure(spinning, clock="Device")


def test_the_simulated_nvml_has_the_real_ones_names_and_values(root, monkeypatch):
    real = pytest.importorskip("pynvml")
    monkeypatch.setitem(sys.modules, "timeline", object())
    simulated = runpy.run_path(str(root / "tests/simulated_gpu/pynvml.py"))
    for name, value in simulated.items():
        if name.startswith("NVML_"):
            assert getattr(real, name) == value
        elif name.startswith("nvml"):
            assert inspect.signature(getattr(real, name)) == inspect.signature(value)


def in_new_python(simulated_gpu, program, **gpu):
    header = "import torch, benchlib\nquick = dict(rounds=2, seconds=0.004, progress=False)\n"
    variables = os.environ | simulated_gpu | {"SIMULATED_GPU": json.dumps(gpu)}
    command = [sys.executable, "-c", header + textwrap.dedent(program)]
    return subprocess.check_output(command, env=variables, text=True).split()


@pytest.mark.parametrize(
    "start", ["torch.cuda.is_available()", "torch.ones(1, requires_grad=True).sum().backward()"]
)
def test_a_caller_that_has_only_started_the_driver_is_not_forked(simulated_gpu, start):
    program = f"""
        {start}
        run = benchlib.measure(lambda: torch.ones(4, device="cuda").neg, memory=True, **quick)
        print(run.table().status[0], run.history.all_rounds[0].place, run.table().held_bytes[0])
    """
    assert in_new_python(simulated_gpu, program) == ["ok", "caller", "16.0"]


def test_the_callers_current_gpu_is_restored_and_an_old_cudnn_is_unknown(simulated_gpu):
    program = """
        def refuse():
            raise RuntimeError("cuDNN version incompatibility")

        torch.backends.cudnn.version = refuse
        x = torch.ones(4, device="cuda:1")
        for options in ({}, {"device": "cuda:1"}):
            manifest = benchlib.compare(x.neg, x.neg, **quick | options).run.manifest
            print(manifest["settings"]["device"], torch.cuda.current_device())
        print(manifest["environment"]["software"]["cudnn"])
    """
    assert in_new_python(simulated_gpu, program, gpus=2) == [*["cuda:1", "0"] * 2, "unknown"]


def test_the_gpu_holds_few_copies_of_a_huge_input(simulated_gpu):
    program = """
        import benchlib.values.contents
        benchlib.values.contents.HUGE_BYTES = 1 << 20
        import benchlib.calls.feed, benchlib.machine.devices
        benchlib.machine.devices._PADDING_BYTES = ()
        benchlib.calls.feed._POOL_BYTES = benchlib.calls.feed._GPU_BURST_BYTES = 1 << 20
        torch.cuda.init()
        draw = lambda: torch.randn(1 << 20, device="cuda")
        print(benchlib.compare(torch.relu, lambda x: x.clamp(0), draw, **quick).speedup > 0)
        print(round(torch.cuda.max_memory_allocated() / (4 << 20)))
    """
    assert in_new_python(simulated_gpu, program) == ["True", "3"]
