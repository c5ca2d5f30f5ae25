"""Workers run under the caller's modes and switches, and variants keep their own."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch._inductor.config

from benchlib import Workload, grid
from benchlib.machine import switches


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


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_each_variant_has_its_own_switches(measure, name, place):
    before = switches.read_flags()
    skip_unless_settable(name)
    switches.apply_flags(before)

    def setup(changed):
        switches.apply_flags({name: CHANGES[name]} if changed else {})

        def call():
            assert (switches.read_flags().get(name) == CHANGES[name]) == changed
            return 1

        return call

    table = measure(setup, grid(changed=[False, True]), compare="changed", rounds=1).table()
    assert table.status.tolist() == ["ok", "ok"] and switches.read_flags() == before


def test_a_config_setting_of_a_set_up_does_not_outlast_its_side(measure, no_fork):
    from torch._inductor import config

    def setup():
        config.cpp.min_chunk_size = 7
        return lambda: 1 / (config.cpp.min_chunk_size == 7)

    before = config.cpp.min_chunk_size
    assert measure(setup).table().status[0] == "ok" and config.cpp.min_chunk_size == before


def test_in_forks_no_unlisted_switch_reaches_another_variant(measure):
    def setup(value):
        np.unlisted_switch = value
        return lambda: 1 / (np.unlisted_switch == value)

    table = measure(setup, grid(value=[1, 2]), compare="value").table()
    assert table.status.tolist() == ["ok", "ok"]


def test_one_cases_shapes_do_not_make_the_next_ones_graph_dynamic(measure, place):
    table = measure(compiled_for_rows, grid(rows=[60, 64])).table()
    assert table.status.tolist() == ["ok", "ok"] and table.graphs.tolist() == [1, 1]


def double(x):
    return x * 2


def compiled_for_rows(rows):
    def static_only(graph, inputs):
        assert not any(isinstance(value, torch.SymInt) for value in inputs)
        return graph.forward

    function, x = torch.compile(double, backend=static_only), torch.ones(rows, 2)
    return lambda: function(x)[0]


def test_two_compiled_variants_keep_their_own_graphs(measure):
    table = measure(compiled_for_rows, grid(rows=[60, 64]), compare="rows").table()
    assert table.status.tolist() == ["ok", "ok"]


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


def test_what_torch_sets_once_for_itself_is_not_undone(measure, no_fork):
    before, has_chosen = torch._C._get_sdp_priority_order(), []

    def attention():
        if not has_chosen:
            has_chosen.append(torch._C._set_sdp_priority_order(before[::-1]))
        return 1 / (torch._C._get_sdp_priority_order() == before[::-1])

    assert measure(lambda: attention).table().status[0] == "ok" and attention()


def test_restoring_the_default_device_leaves_no_function_mode_behind():
    before = switches.read_settings()
    torch.set_default_device("meta")
    switches.restore_flags(before)
    assert torch.ones(1).is_cpu and not torch.overrides._get_current_function_mode_stack()
