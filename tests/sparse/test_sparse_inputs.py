import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchlib import InputError, Unsupported, sparse

sides = st.integers(1, 40)
patterns = st.sampled_from(sparse.PATTERNS)


@given(sides, sides, st.integers(0, 100), patterns, st.sampled_from(sparse.LAYOUTS))
def test_the_count_is_exact_and_the_layout_changes_no_value(
    rows, columns, percent, pattern, layout
):
    def make(layout):
        return sparse.random((rows, columns), percent / 100, pattern=pattern, layout=layout, seed=1)

    made, dense = make(layout), make("dense")
    expected = rows * columns - math.ceil(Fraction(percent, 100) * rows * columns)
    assert sparse.nonzeros(made) == dense.count_nonzero() == expected
    assert torch.equal(made.to_dense(), dense)
    assert ((dense == 0) | ((dense >= 1) & (dense <= 100))).all()
    as_scipy = sparse.to_scipy(made)
    assert np.array_equal(as_scipy if layout == "dense" else as_scipy.toarray(), dense)
    assert torch.equal(sparse.convert(made, "csr").values(), make("csr").values())


def test_seeds():
    def values(seed):
        return sparse.random((9, 9), 0.5, seed=seed).values().tolist()

    assert values(1) == values(1) != values(2)
    torch.manual_seed(0)
    first, second = values(None), values(None)
    torch.manual_seed(0)
    assert values(None) == first != second


def test_patterns_look_as_named():
    def places(pattern):
        return sparse.random(
            (256, 256), nonzeros=1024, pattern=pattern, layout="coo", seed=0
        ).indices()

    rows, columns = places("banded")
    assert (rows - columns).abs().max() <= 4
    assert (places("block") // 16).unique(dim=1).shape[1] == 4
    degrees = places("power_law")[0].bincount().sort(descending=True).values
    assert degrees[0] / degrees[9] == pytest.approx(10, rel=0.2)
    assert sparse.random((256, 256), 0.5, pattern="block", layout="bsr").values().shape[1:] == (
        16,
        16,
    )


@pytest.mark.parametrize("pattern", sparse.PATTERNS)
@pytest.mark.parametrize("layout", ["csr", "coo", "csc", "bsr"])
def test_a_huge_matrix_is_never_dense(pattern, layout):
    made = sparse.random((10**6, 10**6), nonzeros=5000, pattern=pattern, layout=layout)
    assert sparse.nonzeros(made) == 5000
    assert sparse.storage_bytes(made) < 9e6
    with pytest.raises(Unsupported, match=r"would take 7,450\.6 GiB"):
        sparse.convert(made, "dense")


def test_a_range_around_zero_still_gives_the_count():
    made = sparse.random((4, 5, 6), 0.5, layout="coo", dtype=torch.int32, values=(-2, 2))
    assert sparse.nonzeros(made) == 60


@pytest.mark.parametrize(
    "options",
    [
        {"sparsity": 1.5},
        {},
        {"nonzeros": 10},
        {"sparsity": 0, "pattern": "band"},
        {"sparsity": 0, "layout": "x"},
        {"sparsity": 0, "values": (0, 0)},
    ],
)
def test_bad_requests(options):
    with pytest.raises(InputError):
        sparse.random((3, 3), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", sparse.LAYOUTS)
def test_a_layers_weight_converts_to_bsr_and_back(dtype, layout):
    weight = torch.nn.Parameter(torch.eye(4, dtype=dtype))
    converted = sparse.convert(sparse.convert(weight, "bsr"), layout)
    assert converted.dtype == dtype and torch.equal(converted.to_dense(), weight)
    assert layout != "coo" or converted.is_coalesced()


def test_scipy_takes_a_layers_weight():
    operands = [torch.nn.Parameter(torch.eye(4)), torch.ones(4)]
    assert sparse.workload(lambda a, x: a @ x, "scipy csr", operands).details()["convert_s"] > 0
