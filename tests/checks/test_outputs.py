import math
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from benchlib.checks.closeness import Tolerance
from benchlib.checks.outputs import compare_outputs
from benchlib.checks.own_check import ask_own_check
from benchlib.checks.snapshots import snapshot


def judge(expected, actual, rtol=None, atol=None):
    return compare_outputs(snapshot(expected), snapshot(actual), Tolerance(rtol, atol))


FORMS = st.sampled_from(
    [
        lambda a: a,
        np.asfortranarray,
        torch.from_numpy,
        scipy.sparse.csr_array,
        lambda a: torch.from_numpy(a).to_sparse(),
        lambda a: torch.from_numpy(a).to_sparse_csr(),
        lambda a: torch.from_numpy(a).to_sparse_bsr((1, 1)),
    ]
)
MATRICES = arrays.arrays(
    np.float64, arrays.array_shapes(min_dims=2, max_dims=2), elements=st.integers(-2, 2)
)


@pytest.mark.filterwarnings("ignore:Sparse")
@given(MATRICES, FORMS, FORMS, st.integers(0))
def test_any_two_forms_agree_until_one_value_changes(matrix, first, second, place):
    assert not judge(first(matrix), second(matrix)).problem
    changed = matrix.copy()
    changed.flat[place % matrix.size] += 1
    found = judge(first(matrix), second(changed))
    assert "differs" in found.problem and (matrix.size == 1 or " 1 of " in found.problem)
    assert found.max_error == 1


def test_another_order_of_summation_agrees():
    a, b = torch.randn(2, 200, 2000, generator=torch.Generator().manual_seed(0))
    assert not judge(a.double() @ b.double().T, a @ b.T).problem


@pytest.mark.parametrize(
    ("expected", "actual", "words"),
    [
        (torch.full((3,), 1e-12), torch.full((3,), 2e-12), "3 of 3"),
        (torch.tensor([1.0, 1.0, 1e30]), torch.tensor([1.0, 2.0, 1e30]), "1 of 3"),
        (torch.ones(3), torch.ones(3, 1), "shape"),
        (torch.ones(1), torch.tensor([math.nan]), "it is nan"),
        (math.inf, -math.inf, "It is -inf"),
        (2**60, 2**60 + 1, "It is 1152921504606846977"),
        (2**80, 2**80 + 1, "baseline's is"),
        ({"a": (1, 2)}, {"a": (1, 3)}, "output['a'][1]"),
        (((1, 2),), ((1,),), "only the baseline has output[0][1]"),
        ((1, 2), (1,), "returns a tuple of 1 item, and the baseline a tuple of 2 items"),
        (torch.ones(1), None, "None"),
        ("a", "b", "'b'"),
        ("a" * 99 + "b", "a" * 99 + "c", "at [99]. From there on, it is 'c', and"),
        (pd.Series(1, range(99)), pd.Series(1, [*range(98), 7]), "it is ['7'], and"),
        (torch.tensor([1j]), torch.tensor([-1j]), "0+1j"),
    ],
)
def test_differences_are_found_and_named(expected, actual, words):
    assert words in judge(expected, actual).problem


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.array([np.ones(2), np.full(3, x)], dtype=object),
        lambda x: np.array([["a", math.nan], ["b", x]], dtype=object),
        lambda x: np.array([(1, math.nan), (2, x)], dtype="i4,f8"),
    ],
    ids=["ragged", "objects", "records"],
)
def test_arrays_of_objects_and_of_records_are_compared(make):
    expected = pickle.loads(pickle.dumps(snapshot(make(1.0))))
    assert not compare_outputs(expected, snapshot(make(1.0)), Tolerance()).problem
    assert compare_outputs(expected, snapshot(make(2.0)), Tolerance()).problem


def test_a_check_that_only_asserts_is_told_to_return_true():
    with pytest.raises(TypeError, match="return True after"):
        ask_own_check(torch.testing.assert_close, 1.0, 1.0)


def test_a_python_float_may_be_an_item_of_float32():
    assert not judge(0.1, torch.tensor(0.1).item()).problem
    assert judge(np.float64(0.1), np.float64(0.1000001)).problem


def test_tolerances_can_be_given():
    assert not judge(1.0, 1.05, rtol=0.1).problem
    assert not judge(0.0, 0.05, atol=0.1).problem
    assert judge(1.0, 1.05, rtol=0.01, atol=0).problem


@pytest.mark.parametrize("empty", [None, torch.zeros(3), torch.tensor([math.nan, math.inf])])
def test_agreement_on_nothing_is_not_informative(empty):
    found = judge(empty, empty)
    assert (found.problem, found.informative) == ("", False)


def test_a_huge_sparse_output_is_not_made_dense():
    def one_at(place):
        return scipy.sparse.coo_array(([1.0], ([place], [place])), shape=(10**6, 10**6))

    assert "2 of 2" in judge(one_at(5), one_at(6)).problem


def test_a_snapshot_outlives_later_calls():
    buffer = np.ones(3)
    kept = snapshot(buffer)
    buffer[:] = 0
    assert not compare_outputs(kept, snapshot(np.ones(3)), Tolerance()).problem


def test_an_output_that_has_no_equality_is_refused():
    with pytest.raises(TypeError, match="check=False"):
        snapshot(object())


@pytest.mark.parametrize(
    ("expected", "actual", "agree"),
    [(1000000.0, 1000090.0, True), (1000000.1, 1000000.2, True), (1000000.1, 1000300.2, False)],
)
def test_python_floats_have_one_tolerance(expected, actual, agree):
    assert (not judge(expected, actual).problem) == agree


def test_masks_are_compared_and_hidden_values_are_not():
    array = np.ma.array([1.0, 0.0], mask=[False, True])
    assert not judge(array, np.ma.array([1.0, 7.0], mask=[False, True])).problem
    assert judge(array, np.ma.array([1.0, 0.0], mask=[False, False])).problem
    assert judge(array, np.ma.array([1.0, 0.0], mask=[True, False])).problem


@pytest.mark.parametrize(
    "form",
    [
        *(
            np.dtype(name).type
            for name in ("uint16", "uint32", "uint64", "ulonglong", "longdouble")
        ),
        lambda values: np.array(values, ">f4"),
        lambda values: torch.tensor(values).to(torch.uint32),
        lambda values: torch.tensor(values).to(torch.float8_e4m3fn),
        pd.Series,
        lambda values: pd.Series(values, list("abc"), "Int64"),
        pd.Index,
    ],
)
def test_less_common_arrays_are_checked_like_any_other(form):
    assert not judge(np.array([1, 2, 3]), form([1, 2, 3])).problem
    assert not judge(form([1, 2, 3]), form([1, 2, 3])).problem
    assert "1 of 3" in judge(form([1, 2, 3]), form([1, 2, 8])).problem


def test_tables_are_checked_with_their_labels_and_missing_values():
    table = pd.DataFrame({"name": ["a", None], "value": [0.1, np.nan]})
    assert not judge(table, table.assign(value=table.value + 1e-13)).problem
    assert "iloc[:, 0]" in judge(table, table.fillna({"name": "b"})).problem
    assert "output.index" in judge(table, table.set_axis([1, 0])).problem


def test_a_cache_beside_the_result_is_passed_over_but_cannot_stand_for_numbers():
    with_cache = {"logits": 1.0, "cache": object()}
    for other in (with_cache, {"logits": 1.0}, {"logits": 1.0, "cache": None}):
        found = judge(with_cache, other)
        assert (found.problem, found.unchecked) == ("", ["output['cache'] (object)"])
    assert judge(with_cache, with_cache | {"logits": 2.0}).problem
    assert judge({"logits": 1.0, "cache": 2.0}, with_cache).problem


@pytest.mark.parametrize("wrong", [(0, 0), (-1, -1), (slice(None), 37), (200, slice(None)), None])
def test_a_huge_output_is_checked_by_a_sample(monkeypatch, wrong):
    monkeypatch.setattr("benchlib.checks.snapshots._MAX_VALUES", 1 << 14)
    expected = torch.rand(512, 256)
    actual = expected.clone()
    if wrong:
        actual[wrong] += 1
    copies = snapshot(actual)
    agreement = compare_outputs(snapshot(expected), copies, Tolerance())
    assert bool(agreement.problem) == bool(wrong)
    assert agreement.unchecked == ["most values of output (huge array)"]
    assert len(copies["a sample of output"].values) < 1 << 12
    assert compare_outputs(snapshot(expected.view(256, 512)), copies, Tolerance()).problem


def test_a_namespace_is_compared_like_a_dict():
    def output(loss):
        return SimpleNamespace(loss=torch.tensor(loss))

    assert not judge(output(1.0), output(1.0000001)).problem
    assert "['loss']" in judge(output(1.0), output(1.1)).problem
