import pytest
import torch

from benchlib import Workload, grid

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_gpu_is_idle_at_the_start_of_every_phase(measure, device):
    def setup():
        a = torch.randn(4096, 4096, device="cuda")

        def phase():
            assert torch.cuda.current_stream().query()
            return a @ a

        return Workload(phases={"first": phase, "second": phase})

    assert measure(setup, device=device).table().status[0] == "ok"


def test_peak_memory_and_a_cold_cache(measure):
    def setup():
        return lambda: torch.ones(64 << 20, dtype=torch.int8, device="cuda")

    run = measure(setup, device="cuda", memory=True, cold_cache=True)
    assert run.table().peak_bytes[0] == 64 << 20
    assert run.manifest["environment"]["hardware"]["gpu"]


def test_running_out_of_gpu_memory_is_a_row(measure):
    def setup(size):
        return lambda: torch.empty(size, device="cuda")

    table = measure(setup, grid(size=[1 << 42, 8]), device="cuda").table()
    assert table.status.tolist() == ["out_of_memory", "ok"]
