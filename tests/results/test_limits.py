import pytest
import torch
from invented_runs import pilot_of

import benchlib
from benchlib import Workload, grid
from benchlib.report import summary
from benchlib.results import roofline
from benchlib.results.records import Ceilings

MACHINE = Ceilings(
    threads=1,
    call_s=1e-6,
    flops_per_s={"float32": 1e11, "float64": 5e10, "bfloat16": 1e9},
    bytes_per_s=[(2**12, 4e9), (2**20, 1e11), (2**28, 1e10)],
)


@pytest.mark.parametrize(
    ("work", "seconds", "share", "bound"),
    [
        ({"flops": 1e9, "bytes": 1e6}, 0.02, 0.5, "compute"),
        ({"flops": 1e9, "dtype": "float64"}, 0.02, 1.0, "compute"),
        ({"flops": 1e9, "dtype": "bfloat16"}, 0.02, 0.5, "compute"),
        ({"flops": 1e6, "bytes": 1e9}, 0.2, 0.5, "memory"),
        ({"bytes": 1e7}, 2e-4, 0.5, "memory"),
        ({"bytes": 1e7, "traffic": 1e9}, 0.2, 0.5, "memory"),
        ({"bytes": 1e7}, 1e-2, 0.01, "compute"),
        ({"bytes": 100}, 2e-6, 0.0005, "overhead"),
        ({"bytes": 100}, 1e-5, 0.0001, "overhead"),
        ({"bytes": 8000}, 1e-5, 0.008, "compute"),
        ({"flops": 1e7, "operators": 500}, 1e-3, 0.1, "overhead"),
    ],
)
def test_the_share_of_the_limit_and_the_bound(work, seconds, share, bound):
    found = roofline.position(pilot_of(**work), seconds, MACHINE)
    assert found == (pytest.approx(share), bound)


def test_the_best_of_repeated_measurements_is_kept():
    def seen(call_s, rate, kernel, bandwidths):
        return Ceilings(
            threads=2, call_s=call_s, flops_per_s={"float32": rate}, kernels={"float32": kernel},
            bytes_per_s=list(zip((1, 2), bandwidths, strict=True)),
        )  # fmt: skip

    best = roofline.best_ceilings([seen(1, 5, "a", (9, 3)), seen(2, 6, "b", (8, 4))])
    assert best == {2: seen(1, 6, "b", (9, 4))}


def test_limits_are_stored_and_an_impossible_rate_is_explained(measure, tmp_path):
    def setup(work):
        return Workload(lambda: None, flops=work, bytes=1 << 14, dtype=torch.float64)

    measure(setup, grid(work=[1, 1e18]), ceilings=True, threads=1, out=tmp_path)
    run = benchlib.load(tmp_path)
    assert list(run.ceilings[1].flops_per_s) == ["float64"]
    assert [size for size, _ in run.ceilings[1].bytes_per_s] == [4096, 8192, 16384]
    assert "Winograd" in run.table().warnings[1]
    assert "float64" in summary.limits(run).to_string()
