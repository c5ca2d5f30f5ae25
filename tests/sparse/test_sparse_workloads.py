import importlib.util

import pytest
import torch

from benchlib import grid, sparse
from benchlib.sparse import crossover
from benchlib.spiking import SpikingResNet, fire

HAS_MPACT = importlib.util.find_spec("mpact") is not None


def test_variants():
    assert sparse.variants(["torch", "compile", "scipy"], ["csr"], 2, "all") == [
        *("torch dense", "scipy csr·csr", "scipy csr·dense", "torch csr·csr", "torch csr·dense"),
        *("compile dense", "compile csr·csr", "compile csr·dense"),
    ]
    assert len(sparse.variants(["torch"], ["csr", "coo"], 3, "each")) == 1 + 2 * 7


def test_each_variant_is_checked_or_says_why_not(measure):
    def setup(variant):
        wrong = variant == "torch coo·dense"
        operands = [sparse.random((8, 8), 0.75), sparse.random((8, 8), 0)]
        return sparse.workload(lambda a, b: a @ (b.T if wrong else b), variant, operands)

    names = ["torch dense", "scipy csr·dense", "torch csr·dense", "torch coo·dense"]
    names += ["torch bsr·bsr", "mpact csr·dense"]
    run = measure(setup, grid(variant=names), compare="variant")
    table = run.table()
    last = "ok" if HAS_MPACT else "unsupported"
    assert table.status.tolist() == ["ok", "ok", "ok", "mismatch", "unsupported", last]
    assert table.speedup.notna().tolist() == (table.status == "ok").tolist()
    assert table.compile_s[5] > 0 if HAS_MPACT else "environment-mpact.yml" in table.reason[5]
    assert table.storage_bytes[:3].tolist() == [1024, 512 + 16 * 12 + 9 * 4, 512 + 16 * 16 + 9 * 8]
    assert table.convert_s[:3].notna().tolist() == [False, True, True]
    assert crossover.support(run, "benchmark")["setup"].tolist()[2:5] == ["yes", "mismatch", "no"]


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ("slower slower faster", "0.9 to 0.99"),
        ("slower inconclusive faster", "0.5 to 0.99"),
        ("faster slower faster", "0.9 to 0.99"),
        ("faster faster faster", "at or below 0.5"),
        ("inconclusive faster faster", "at or below 0.9"),
        ("slower faster slower", "none up to 0.99"),
        ("slower slower inconclusive", "not clear up to 0.99"),
    ],
)
def test_the_crossover_is_a_range(verdicts, expected):
    assert (
        crossover.crossover(dict(zip((0.5, 0.9, 0.99), verdicts.split(), strict=True))) == expected
    )


def test_a_neuron_leaks_fires_and_resets():
    # The potential goes 0.8, 1.1 (fires), 0.9, 0.95, 1.475 (fires).
    currents = torch.tensor([0.8, 0.7, 0.9, 0.5, 1.0])
    assert [float(spike) for spike in fire(currents)] == [0, 1, 0, 0, 1]


def test_the_spiking_resnet_has_its_size_and_fires_to_the_end():
    images = sparse.random((2, 3, 16, 16), 0.9, layout="dense", dtype=torch.float32, seed=0)
    network = SpikingResNet().calibrated(images)
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(2.78e6, rel=0.003)
    assert network(images).shape == (2, 6, 10)
    assert 0.05 < network.last_spikes(images).mean() < 0.6
    torch.testing.assert_close(network(images[:1]), network(images)[:1], atol=0.2, rtol=0)


@pytest.mark.parametrize("function", [torch.matmul, torch.add, torch.mul])
def test_a_shape_error_is_an_error_in_every_layout(measure, function):
    def setup(variant):
        operands = [sparse.random((8, 6), 0.5), sparse.random((4, 4), 0.5)]
        return sparse.workload(function, variant, operands)

    names = ["torch dense", "torch csr·csr", "torch coo·coo", "torch dense·csr"]
    assert set(measure(setup, grid(variant=names)).table().status) == {"error"}
