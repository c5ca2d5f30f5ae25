import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchlib import InputError, Workload, grid
from benchlib.spec.cases import group_variants, label_cases


@given(
    st.dictionaries(
        st.sampled_from("abcd"), st.lists(st.integers(), min_size=1, max_size=4, unique=True)
    )
)
def test_a_grid_holds_every_combination_once(axes):
    cases = grid(**axes)
    assert len({tuple(case.items()) for case in cases}) == math.prod(map(len, axes.values()))
    assert all(case[name] in axes[name] for case in cases for name in axes)


def test_a_single_value_is_an_axis_and_a_string_is_not_split():
    assert grid(n=3, dtype="float32", k=np.arange(2)) == [
        {"n": 3, "dtype": "float32", "k": 0},
        {"n": 3, "dtype": "float32", "k": 1},
    ]


def test_coupled_axes_vary_together():
    cases = grid([{"model": "a", "size": 1}, {"model": "b", "size": 2}], batch=[4, 8])
    assert [tuple(case.values()) for case in cases] == [
        ("a", 1, 4), ("a", 1, 8), ("b", 2, 4), ("b", 2, 8),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: grid(n=[]), "'n' has no values"),
        (lambda: grid([{"n": 1}], n=2), "given twice"),
        (lambda: grid([1, 2]), "list of dicts"),
        (lambda: grid(a=range(10**4), b=range(10**4)), "100,000,000 cases"),
        (lambda: grid(a=range(10**12)), "limit"),
        (lambda: label_cases(grid(f=[lambda: 1, lambda: 2])), "appears twice"),
        (lambda: group_variants([{"library": 1}], "libary"), "Did you mean 'library'"),
    ],
)
def test_bad_grids_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_objects_are_stored_by_name():
    case = {"f": torch.sin, "dtype": torch.int8, "shape": (2, 3), "x": np.int64(4), "y": math.inf}
    assert label_cases([case]) == [
        {"f": "sin", "dtype": "torch.int8", "shape": "(2, 3)", "x": 4, "y": "inf"}
    ]


def test_a_numpy_dtype_is_stored_by_name():
    assert label_cases(grid(dtype=np.dtype("float32"))) == [{"dtype": "float32"}]


def test_the_first_value_is_the_baseline_in_every_group():
    cases = [{"n": 1, "v": "a"}, {"n": 1, "v": "b"}, {"n": 2, "v": "b"}, {"n": 2, "v": "a"}]
    assert group_variants(cases, "v") == [[0, 1], [3, 2]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"call": 3},
        {"phases": {"median": int}},
        {"call": int, "flops": -1},
        {"call": int, "phases": {"a": int}},
    ],
)
def test_a_malformed_workload_is_refused(options):
    with pytest.raises((TypeError, ValueError), match="Workload"):
        Workload(**options)
