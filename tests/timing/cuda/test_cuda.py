"""Measuring on CUDA. These run on a GPU, and through test_gpu_script.py on the simulated one."""

import os

import pytest
import torch

import benchlib
from benchlib import Workload, grid
from benchlib.studies import model as own_model
from benchlib.studies.model import profiling

# Unlike is_available, device_count leaves the driver alone, so that forks can serve.
pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA GPU")

# `_sleep` spins for so many cycles: 0.3 to 1 ms on any GPU at work, far more than its launch.
LONG = 1_000_000
SHORT = 100
QUICK = {"rounds": 2, "seconds": 0.004}


def spin(cycles):
    torch.cuda._sleep(cycles)


@pytest.fixture(scope="module")
def on_gpu(measure):
    return lambda *arguments, **options: measure(*arguments, device="cuda", **options)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_gpu_is_idle_at_the_start_of_every_wall_sample(measure, device):
    def setup():
        one = torch.ones(1, device="cuda")
        return Workload(phases={"long": lambda: spin(20 * LONG), "short": one.neg})

    row = measure(setup, device=device).table().iloc[0]
    assert row.long_s > 10 * row.short_s


def test_each_row_has_both_clocks_and_says_which_bounds_it(on_gpu):
    run = on_gpu(lambda cycles: lambda: spin(cycles), grid(cycles=[SHORT, LONG, 2 * LONG]))
    short, long, double = run.table().itertuples()
    assert (short.bound_by, long.bound_by) == ("host", "device")
    assert short.device_s < short.host_s < long.device_s
    assert double.device_s / long.device_s == pytest.approx(2, rel=0.1)
    assert long.mean_s == pytest.approx(long.device_s, rel=0.2)
    assert run.samples().host_s.notna().any()


def behind_slow_launching(cycles):
    def call():
        sum(range(10_000))
        spin(cycles)

    return call


def test_the_device_clock_sees_what_launching_hides(on_gpu):
    cases, options = grid(cycles=[40_000, 20_000]), {"compare": "cycles", "rounds": 4}
    wall = on_gpu(behind_slow_launching, cases, **options).table().iloc[1]
    assert "clock='device' shows a speed-up of 1." in wall.warnings
    device = on_gpu(behind_slow_launching, cases, clock="device", **options).table().iloc[1]
    assert (device.verdict, device.speedup) == ("faster", pytest.approx(1.9, abs=0.15))
    assert device.mean_s == device.device_s < device.wall_s


def using_streams(way):
    x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()

    def on_side(fork, join, work):
        own = torch.cuda.current_stream()
        if fork:
            side.wait_stream(own)
        with torch.cuda.stream(side):
            work()
        if join:
            own.wait_stream(side)

    return {
        "item": lambda: x.sum().item(),
        "synchronize": lambda: (x.neg(), torch.cuda.synchronize())[0],
        "many kernels": lambda: [spin(SHORT) for _ in range(3000)][-1],
        "cpu": lambda: sum(range(100)),
        "left, long": lambda: on_side(True, False, lambda: spin(LONG)),
        "free, short": lambda: on_side(False, False, x.neg),
        "joined only, short": lambda: on_side(False, True, lambda: spin(SHORT)),
        "forked and joined": lambda: on_side(True, True, lambda: spin(LONG)),
        "phases": Workload(phases={"a": x.neg, "b": lambda y: y.sum().item()}),
    }[way]


UNTIMED = {
    "item": "waits for the GPU",
    "synchronize": "waits for the GPU",
    "phases": "waits for the GPU",
    "many kernels": "over 1,000 kernels",
    "cpu": "nothing on the GPU",
    "left, long": "another stream",
    "free, short": "another stream",
    "joined only, short": "another stream",
}


@pytest.mark.parametrize("clock", ["wall", "device"])
def test_a_call_that_the_device_clock_would_get_wrong_has_no_device_time(on_gpu, clock):
    cases = grid(way=[*UNTIMED, "forked and joined"])
    table = on_gpu(using_streams, cases, clock=clock).table().set_index("way")
    for way, words in UNTIMED.items():
        assert words in table.warnings[way] + table.reason[way], way
        assert table.status[way] == ("ok" if clock == "wall" else "unsupported")
    assert table.device_s.dropna().index.tolist() == ["forked and joined"]
    assert table.device_s["forked and joined"] > 2e-4


def test_phases_and_resets_on_the_device_clock(on_gpu):
    def setup():
        phases = {"a": lambda: spin(LONG), "b": lambda: spin(3 * LONG)}
        return Workload(phases=phases, reset=lambda: spin(5 * LONG))

    row = on_gpu(setup, clock="device", cold_cache=True).table().iloc[0]
    assert row.b_s / row.a_s == pytest.approx(3, rel=0.1)
    assert row.device_s == pytest.approx(row.a_s + row.b_s, rel=0.05)


def test_the_gpus_state_is_stored_with_each_trial(on_gpu, tmp_path):
    on_gpu(lambda: lambda: spin(LONG), out=tmp_path / "run")
    run = benchlib.load(tmp_path / "run")
    assert run.manifest["environment"]["hardware"]["gpu"]
    samples = run.samples()
    assert (samples[["sm_mhz", "memory_mhz", "temperature_c", "power_limit_w"]] > 0).all(axis=None)


@pytest.mark.parametrize("fresh", [False, True])
def test_one_process_serves_all_rounds_unless_told_otherwise(on_gpu, tmp_path, fresh):
    def setup(n):
        x = torch.ones(n, n, device="cuda")
        (tmp_path / str(os.getpid())).touch()
        return lambda: x @ x

    table = on_gpu(setup, grid(n=[2, 3]), rounds=3, fresh_processes=fresh).table()
    processes = len(list(tmp_path.iterdir()))
    assert processes >= 8 if fresh else processes == 1
    assert table.fresh_rounds.tolist() == [3 * fresh] * 2


def test_a_poisoned_context_costs_one_row(on_gpu):
    def setup(variant):
        is_fine = torch.tensor(variant != "bad", device="cuda")
        return lambda: torch._assert_async(is_fine)

    # If an earlier test has opened CUDA here, only this setting keeps the work out of this process.
    cases = grid(variant=["a", "bad", "c"])
    table = on_gpu(setup, cases, compare="variant", fresh_processes=True).table()
    assert table.status.tolist() == ["ok", "error", "ok"]
    assert "assert" in table.reason[1]


def test_memory_with_the_workspace_apart(on_gpu):
    def setup():
        a = torch.ones(256, 256, device="cuda")
        return lambda: a @ a

    row = on_gpu(setup, memory=True).table().iloc[0]
    assert row.held_bytes == 256 * 256 * 4 <= row.peak_bytes
    assert row.workspace_bytes > 0


def test_running_out_of_gpu_memory_is_a_row(on_gpu):
    def setup(size):
        return lambda: torch.empty(size, device="cuda")

    assert on_gpu(setup, grid(size=[1 << 42, 8])).table().status.tolist() == ["out_of_memory", "ok"]


def convolution(variant):
    layer, x = torch.nn.Conv2d(64, 64, 3).cuda(), torch.randn(2, 64, 12, 12).cuda()
    if variant == "channels_last":
        layer = layer.to(memory_format=torch.channels_last)
    return torch.no_grad()(lambda: layer(x) * 1.05 if variant == "wrong" else layer(x))


def test_tf32_gets_its_own_tolerance_and_only_where_it_runs(on_gpu):
    cases = grid(variant=["plain", "channels_last", "wrong"])
    assert on_gpu(convolution, cases, compare="variant").table().status.tolist() == [
        *("ok", "ok", "mismatch")
    ]
    inputs = lambda: torch.randn(64, device="cuda")  # noqa: E731
    result = benchlib.compare(lambda x: x * 2, lambda x: x * 2.002, inputs, **QUICK)
    assert result.verdict == "mismatch"


ON_THE_GPU = {
    "the set-up": convolution,
    "the inputs": lambda variant: Workload(torch.neg, inputs=lambda: torch.ones(8, device="cuda")),
    "only a call": lambda variant: lambda: torch.rand(64, device="cuda").sum().item(),
}


@pytest.mark.parametrize("where", ON_THE_GPU)
def test_the_gpu_is_found_without_a_device(measure, tmp_path, where):
    options = {"compare": "variant", "memory": True, "out": tmp_path}
    cases = grid(variant=["plain", "channels_last"])
    measure(ON_THE_GPU[where], cases, **options)
    run = measure(ON_THE_GPU[where], cases, resume=True, **options)
    assert run.manifest["settings"]["device"] == "cuda"
    assert run.manifest["environment"]["hardware"]["gpu"]
    assert run.table().status.tolist() == ["ok", "ok"] and run.table().workspace_bytes.notna().all()
    assert len(run.history.all_rounds) == 2


def test_the_gpu_is_found_if_only_a_later_case_uses_it_and_a_given_device_stays(measure):
    def setup(place):
        return torch.ones(8, device=place).neg

    def device(places, **options):
        return measure(setup, grid(place=places), **options).manifest["settings"]["device"]

    assert device(["cpu", "cuda"]) == "cuda"
    assert device(["cpu"]) == device(["cuda"], device="cpu") == "cpu"
    assert device(["cuda"], clock="device") == "cuda"


def test_limits_name_their_type_and_hold_for_data_in_the_cache(on_gpu):
    def setup(kind):
        if kind == "product":
            a = torch.ones(256, 256, device="cuda")
            return Workload(lambda: a @ a, flops=2 * 256**3)
        cache = torch.cuda.get_device_properties(0).L2_cache_size
        x = torch.ones(cache // 16 if kind == "cached" else 2 * cache, device="cuda")
        return Workload(x.sum, bytes=x.nbytes, traffic=16 * x.nbytes)

    run = on_gpu(setup, grid(kind=["product", "cached", "large"]), ceilings=True)
    product, cached, large = run.table().limit_share
    assert 0 < product < 1.1 and 0.3 < large < 1.1 and cached != cached
    (ceilings,) = run.ceilings.values()
    if torch.cuda.get_device_capability()[0] >= 8:
        assert ceilings.flops_per_s["tf32"] > ceilings.flops_per_s["float32"]


def test_the_profile_gives_backward_kernels_to_their_module_and_names_the_rest(tmp_path):
    def setup(folder):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).cuda()
        inputs = own_model.steps.Inputs((torch.ones(2, 8, device="cuda"),), {}, 2)
        step = own_model.workload(model, inputs, "training")
        return own_model.profiled(step, model, "cuda", folder)

    profile = profiling.take_profile(setup, {"out": tmp_path, "device": "cuda"})
    assert {"0", "1", profiling.IDLE} <= set(profile.modules.module), profile.failure
    stored = benchlib.load(tmp_path / "profile").history.profiles(0)[0][0]
    backward = [part for part in stored.parts if part.operator == "aten::tanh_backward"]
    assert [(part.module, part.own_s > 0) for part in backward] == [("1", True)]


# The tests from here on open CUDA in this process, after which no fork can serve.


def test_a_model_on_the_gpu_is_left_as_it_was_and_each_variant_has_its_own_version():
    model, x = torch.nn.Linear(1100, 1100).cuda(), torch.ones(1, 1100, device="cuda")
    before, seen = model.weight.detach().clone(), set()

    def reads():
        seen.add(bool(torch.equal(model.weight, before)))
        return x + 1

    @torch.no_grad()
    def writes():
        model.requires_grad_(False).weight.add_(1)
        return x + 1

    result = benchlib.compare(reads, writes, **QUICK)
    assert result.speedup and result.run.manifest["settings"]["device"] == "cuda"
    assert seen == {True} and torch.equal(model.weight, before) and model.weight.requires_grad


def test_the_order_of_the_attention_kernels_that_torch_has_chosen_stays():
    x, orders = torch.ones(1, 2, 64, 64, device="cuda", dtype=torch.float16), []

    def attention():
        result = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        orders.append(torch._C._get_sdp_priority_order())
        return result

    assert benchlib.compare(attention, attention, **QUICK).speedup
    assert all(order == torch._C._get_sdp_priority_order() for order in orders)


class DoubledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 3

    @staticmethod
    def backward(context, upstream):
        return upstream * 6


def test_both_passes_are_timed_and_a_wrong_gradient_is_found():
    def inputs():
        return (torch.randn(64, 32, device="cuda"),)

    candidates = {"right": lambda x: x + x + x, "wrong": DoubledGradient.apply}
    table = benchlib.compare(lambda x: x * 3, candidates, inputs, backward=True, **QUICK).table()
    assert table.status.tolist() == ["ok", "ok", "mismatch"]
    assert table.gradients[1] == 1 and (table.backward_s[:2] > 0).all()
