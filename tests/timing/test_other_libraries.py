"""Objects of other libraries stay sound, whatever the calls do and whenever Ctrl-C comes."""

import contextlib
import signal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import benchlib

pl = pytest.importorskip("polars")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:The inplace keyword")


class Kind(NamedTuple):
    make: Any
    changes: list  # each can be repeated
    check: Any  # raises unless the object is sound


def check_frame(df):
    df._mgr._verify_integrity()
    pd.testing.assert_frame_equal(
        df, pd.DataFrame({name: df[name].to_numpy() for name in df}, df.index)
    )
    assert df.index.get_indexer(df.index).tolist() == list(range(len(df)))


def check_polars(df):
    assert df.equals(pl.DataFrame(df.to_dict(as_series=False), df.schema))


def unsorted_matrix():
    return scipy.sparse.csr_array(([1.0, 0, 2, 3, 4], [2, 0, 2, 1, 0], [0, 3, 5]), shape=(2, 3))


def check_matrix(matrix):
    rebuilt = scipy.sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), matrix.shape)
    assert rebuilt.has_sorted_indices or not matrix.has_sorted_indices
    assert rebuilt.has_canonical_format or not matrix.has_canonical_format
    matrix.check_format(full_check=True)


def check_masked(array):
    assert array.mask.shape == array.shape and array.count() == len(array.compressed())


def filled(cache):
    cache.update(*torch.ones(2, 1, 1, 1, 4), 0)
    return cache


def static_cache():
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    return filled(transformers.StaticCache(transformers.LlamaConfig(**sizes), max_cache_len=8))


def check_cache(cache):
    layer, length = cache.layers[0], int(cache.get_seq_length())
    assert layer.keys.shape == layer.values.shape
    assert int((layer.keys != 0).all(-1).sum()) == length


KINDS = {
    "pandas": Kind(
        lambda: pd.DataFrame({"a": [3.0, 1, 2], "n": [1, 2, 3]}),
        [
            lambda df: df.__setitem__("b", df.a * 2),
            lambda df: df.loc.__setitem__((0, "a"), 7.0),
            lambda df: df.sort_values("a", inplace=True),
            lambda df: df.drop(columns="n", errors="ignore", inplace=True),
            lambda df: df.loc.__setitem__(9, 0),
        ],
        check_frame,
    ),
    "polars": Kind(
        lambda: pl.DataFrame({"a": [3.0, 1, 2]}),
        [
            lambda df: df.__setitem__((0, "a"), 7.0),
            lambda df: df.replace_column(0, df["a"].sort()),
            lambda df: len(df) < 9 and df.extend(df[:1]),
        ],
        check_polars,
    ),
    "SciPy": Kind(
        unsorted_matrix,
        [
            lambda matrix: matrix.sort_indices(),
            lambda matrix: matrix.sum_duplicates(),
            lambda matrix: matrix.eliminate_zeros(),
            lambda matrix: matrix.resize(4, 4),
        ],
        check_matrix,
    ),
    "NumPy": Kind(
        lambda: np.ma.array([3.0, 1, 2], mask=[0, 1, 0]),
        [lambda array: array.sort(), lambda array: array.__setitem__(0, np.ma.masked)],
        check_masked,
    ),
    "a growing cache": Kind(
        lambda: filled(transformers.DynamicCache()),
        [filled, lambda cache: cache.batch_select_indices(torch.tensor([0]))],
        check_cache,
    ),
    "a static cache": Kind(
        static_cache,
        [lambda cache: cache.reset(), lambda cache: cache.get_seq_length() < 8 and filled(cache)],
        check_cache,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("way", ["variable", "data", "drawn"])
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_an_object_passes_its_librarys_checks_afterwards(no_fork, interruptible, name, way, data):
    kind, weight = KINDS[name], torch.zeros(3)
    own, changes = kind.make(), [data.draw(st.sampled_from(kind.changes)) for _ in range(2)]
    interrupted_call, calls = data.draw(st.none() | st.integers(1, 300)), []

    def variant(change):
        def call(given=None):
            calls.append(change(own if given is None else given) is None)
            weight.add_(1)
            if len(calls) == interrupted_call:
                signal.raise_signal(signal.SIGINT)
            return 1

        return call

    inputs = {"variable": None, "data": [(own,)], "drawn": lambda: (own,)}[way]
    with contextlib.suppress(KeyboardInterrupt):
        options = {"rounds": 2, "seconds": 0.004, "threads": 1, "progress": False}
        assert benchlib.compare(*map(variant, changes), inputs, **options).speedup
    kind.check(own)
    assert calls and not weight.any()
