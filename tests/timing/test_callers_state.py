"""State of the calling process that other processes must allow for."""

import sys

import pytest
import torch
import torch.distributed as dist


@pytest.mark.skipif(sys.platform != "linux" or not dist.is_available(), reason="needs gloo")
def test_a_collective_runs_where_its_process_group_is(measure, forks, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run = measure(lambda: lambda: dist.all_reduce(torch.ones(4)), timeout=20)
    finally:
        dist.destroy_process_group()
    assert run.results[0].status == "ok"
    assert "process group" in run.method()


@pytest.mark.slow
@pytest.mark.parametrize("environments", [None, ["current", "UNUSED=1"]])
def test_a_path_object_in_the_search_path_is_ignored(measure, monkeypatch, tmp_path, environments):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    if environments is None:
        monkeypatch.setenv("BENCHLIB_FORK", "0")
    run = measure(lambda: int, apart=True, environments=environments, rounds=1)
    assert set(run.table().status) == {"ok"}
