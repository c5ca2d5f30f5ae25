"""Workers run under the caller's modes and switches, and variants keep their own."""

import os
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch._inductor.config
from invented_runs import pilot_of

from benchlib import Workload, grid
from benchlib.timing.machine import switches
from benchlib.timing.schedule.sharing import have_rival_threads
from benchlib.timing.spec.records import Trial


def has_two_cores():
    return sys.platform == "linux" and len(os.sched_getaffinity(0)) > 1


@pytest.fixture(autouse=True)
def restored_switches():
    before = switches.read_flags()
    yield
    switches.apply_flags(before)


def seen_in_worker(measure, look):
    run = measure(lambda: Workload(int, details=lambda: {"seen": str(look())}), rounds=1)
    return run.table().seen[0], run.manifest["environment"]["flags"]


@pytest.mark.parametrize(
    ("context", "look", "name", "value"),
    [
        (
            lambda: torch.autocast("cpu"),
            lambda: (torch.ones(2, 2) @ torch.ones(2, 2)).dtype,
            "autocast.cpu",
            "bfloat16",
        ),
        (torch.inference_mode, lambda: torch.ones(1).is_inference(), "inference_mode", True),
        (
            lambda: torch._inductor.config.patch({"cpp.min_chunk_size": 7}),
            lambda: torch._inductor.config.cpp.min_chunk_size,
            "torch._inductor.config:cpp.min_chunk_size",
            7,
        ),
    ],
)
def test_a_callers_mode_is_carried_over_and_recorded(measure, context, look, name, value):
    with context():
        expected = str(look())
        seen, recorded = seen_in_worker(measure, look)
    assert (seen, recorded[name]) == (expected, value)
    seen, recorded = seen_in_worker(measure, look)
    assert seen != expected
    assert name not in recorded


CHANGES = {
    "deterministic": "warn only",
    "mkldnn.matmul.fp32_precision": "bf16",
    "cudnn.rnn.fp32_precision": "ieee",
    "mha.fastpath": False,
    "quantized.engine": "qnnpack",
    "cublas_allow_fp16_accumulation": True,
    "linalg_preferred_backend": "Cusolver",
    "blas_preferred_backend": "Cublaslt",
    "anomaly_mode": True,
}


def skip_unless_settable(name):
    try:
        switches.apply_flags({name: CHANGES[name]})
    except (RuntimeError, AttributeError, ModuleNotFoundError):
        pytest.skip(f"This build of torch can't set {name}")


@pytest.mark.parametrize("name", CHANGES)
def test_a_callers_switch_is_carried_over_and_recorded(measure, name):
    skip_unless_settable(name)
    assert seen_in_worker(measure, int)[1][name] == CHANGES[name]


@pytest.mark.parametrize("name", CHANGES)
def test_variants_that_differ_in_a_switch_do_not_share_a_process(measure, name):
    before = switches.read_flags()
    skip_unless_settable(name)
    switches.apply_flags(before)

    def setup(changed):
        switches.apply_flags({name: CHANGES[name]} if changed else {})
        return lambda: 1

    table = measure(setup, grid(changed=[False, True]), compare="changed", rounds=1).table()
    assert name in table.apart[1]


def test_an_unlisted_switch_with_an_effect_of_a_quarter_is_caught(measure):
    def setup(seconds):
        np.unlisted_switch = seconds
        return lambda: time.sleep(np.unlisted_switch)

    table = measure(setup, grid(seconds=[0.025, 0.02]), compare="seconds", check=False).table()
    assert set(table.apart) == {"they disturb each other in one process"}


def test_two_compiled_variants_keep_their_own_graphs(measure):
    def double(x):
        return x * 2

    def setup(rows):
        def static_only(graph, inputs):
            assert not any(isinstance(value, torch.SymInt) for value in inputs)
            return graph.forward

        function, x = torch.compile(double, backend=static_only), torch.ones(rows, 2)
        return lambda: function(x)[0]

    table = measure(setup, grid(rows=[60, 64]), compare="rows").table()
    assert table.status.tolist() == ["ok", "ok"]
    assert "graph" in table.apart[1]


@pytest.mark.skipif(not has_two_cores(), reason="needs Linux and two cores")
def test_threaded_torch_and_threaded_numpy_do_not_share_a_process(measure):
    def setup(library):
        x = torch.ones(384, 384) if library == "torch" else np.ones((384, 384), np.float32)
        return lambda: x @ x

    cases = grid(library=["torch", "numpy"])
    table = measure(setup, cases, compare="library", threads=2, seconds=0.1).table()
    assert all(reason.endswith("in one process") for reason in table.apart)


@pytest.mark.skipif(not has_two_cores(), reason="needs Linux and two cores")
def test_binding_openmp_leaves_the_workers_all_the_cores():
    program = """
import os, torch, benchlib

def cores():
    torch.ones(1 << 20).add(1)
    threads = os.listdir("/proc/self/task")
    return {"cores": len(set().union(*(os.sched_getaffinity(int(t)) for t in threads)))}

run = benchlib.measure(lambda: benchlib.Workload(int, details=cores), rounds=1, threads=2)
print(run.manifest["environment"]["hardware"]["usable_cores"] > 1, run.table().cores[0] > 1)
"""
    with mock.patch.dict(os.environ, OMP_PROC_BIND="true"):
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "True"], done.stderr


@pytest.mark.parametrize(("waiting", "are_rivals"), [(0.0, False), (0.5, True)])
def test_a_pool_that_was_only_started_for_pinning_hides_no_rivals(waiting, are_rivals):
    pilot = pilot_of(active_threads=3, is_crowded=waiting > 0, flags={"threads": [2]})
    assert have_rival_threads([pilot], [Trial(case=0, active_threads=3)]) == are_rivals


@pytest.mark.parametrize("waiting", [0.0, 0.5])
@pytest.mark.parametrize(("active", "are_rivals"), [(2, False), (4, False), (5, True)])
def test_a_pool_that_a_round_started_for_pinning_is_no_rival(waiting, active, are_rivals):
    pilot = pilot_of(active_threads=1, is_crowded=waiting > 0, flags={"threads": [4]})
    assert have_rival_threads([pilot], [Trial(case=0, active_threads=active)]) == are_rivals
