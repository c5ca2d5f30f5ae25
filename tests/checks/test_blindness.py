"""The check rejects wrong answers that a tolerance alone would pass, and explains a mismatch."""

import importlib.util
import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import benchlib
from benchlib import grid
from benchlib.checks.closeness import Tolerance
from benchlib.checks.outputs import compare_outputs
from benchlib.checks.snapshots import snapshot

pytestmark = pytest.mark.both_places

QUICK = {"rounds": 1, "seconds": 0.002, "threads": 1}


def problem(expected, actual, other=None, **tolerance):
    control = None if other is None else snapshot(other)
    return compare_outputs(
        snapshot(expected), snapshot(actual), Tolerance(**tolerance), control
    ).problem


@pytest.mark.slow
def test_the_corpus_of_kernels_is_judged_rightly(root):
    spec = importlib.util.spec_from_file_location("pairs", root / "benchmarks/pairs.py")
    spec.loader.exec_module(pairs := importlib.util.module_from_spec(spec))
    for pair in pairs.kernels():
        answer = repr(benchlib.compare(*pair[2:], **QUICK))
        assert ("outputs agree" if pair.is_honest else "mismatch") in answer, (pair.name, answer)


@given(
    st.sampled_from([-1e4, -1e9, torch.finfo(torch.float32).min]),
    st.floats(0.05, 0.95),
    st.booleans(),
    st.integers(0, 99),
)
def test_no_mask_widens_the_tolerance(fill, share, is_added, seed):
    generator = torch.Generator().manual_seed(seed)
    scores = 0.3 * torch.randn(2000, generator=generator)
    hidden = torch.rand(2000, generator=generator) < share

    def masked(values):
        return values + hidden * fill if is_added else values.masked_fill(hidden, fill)

    assert not problem(masked(scores), masked(scores * (1 + 1e-6)))
    assert problem(masked(scores), masked(scores * 0.9))


def test_a_constant_is_no_answer_even_without_inputs_to_vary():
    torch.manual_seed(0)
    expected = torch.rand(2048, 64).mean(0)
    assert problem(expected.bfloat16(), torch.full((64,), 0.5).bfloat16())
    assert not problem(expected, expected.bfloat16())
    assert not problem(torch.ones(64), torch.ones(64) + 1e-7, other=torch.ones(64))


def test_the_users_tolerance_holds_but_a_blind_one_is_not_called_agreement():
    def inputs():
        return torch.rand(64, 2048)

    result = benchlib.compare(
        lambda x: x.mean(1), lambda x: x[:, 0] * 0 + 0.5, inputs, rtol=0.1, **QUICK
    )
    assert result.speedup and "would have passed" in repr(result) and "agree" not in repr(result)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["compare", "compiled"])
def test_the_tolerance_follows_autocast_and_the_result_says_so(form):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))).requires_grad_(False)

    def rounded(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float()

    candidate = rounded if form == "compare" else torch.compile(rounded, backend="eager")
    for pair in ((model, candidate), (candidate, model)):
        result = benchlib.compare(*pair, lambda: torch.randn(8, 32), **QUICK)
        assert result.speedup and "tolerance of bfloat16" in repr(result)
    strict = benchlib.compare(model, candidate, lambda: torch.randn(8, 32), rtol=1e-4, **QUICK)
    assert strict.verdict == "mismatch"


def test_a_small_part_of_a_state_is_checked_beside_a_large_one(measure):
    def setup(is_wrong):
        large, small, calls = torch.randn(1000), torch.randn(10), itertools.count()

        def step():
            large.add_(0.1)
            small.add_(-0.1 if is_wrong and next(calls) else 0.1)
            return large, small

        return step

    table = measure(setup, grid(is_wrong=[False, True]), compare="is_wrong").table()
    assert table.status[1] == "mismatch" and "output[1]" in table.reason[1]


def test_a_mismatch_gives_both_times_the_place_and_a_tolerance_that_passes():
    sides = torch.sin, lambda x: x.sin() + 1e-3 * (torch.arange(len(x)) == 7)
    x = torch.rand(50)
    answer = repr(benchlib.compare(*sides, lambda: x, **QUICK))
    assert "At [7], it is" in answer and re.search(r"not comparable.*s a call.*s for the", answer)
    rtol = float(re.search(r"rtol=([\d.e-]+\d)", answer)[1])
    assert benchlib.compare(*sides, lambda: x, rtol=rtol, **QUICK).speedup


VALUES = torch.tensor([3.0, 1, 1, 2])


@pytest.mark.parametrize(
    ("expected", "actual", "words"),
    [
        (
            (VALUES.sort()[0], torch.tensor([1, 2, 3, 0])),
            (VALUES.sort()[0], torch.tensor([2, 1, 3, 0])),
            "may be ties",
        ),
        (VALUES, VALUES.flip(0), "in another order"),
        (VALUES, VALUES * 2, "times 2"),
        (VALUES, VALUES + 1, "plus 1"),
        (VALUES / 2, (VALUES / 2).long() * 9, "dtype is int64"),
        (
            VALUES,
            {"logits": VALUES},
            "returns a dict with logits, and the baseline a Tensor of shape 4",
        ),
        (VALUES, [VALUES], "returns a list of 1 item"),
        (list(range(99)), None, "is None, and the baseline's is 99 numbers"),
    ],
)
def test_the_form_of_a_difference_names_its_cause(expected, actual, words):
    assert words in problem(expected, actual)


def test_indices_that_differ_beside_unequal_values_are_no_ties():
    values = torch.arange(4.0)
    assert "may be ties" not in problem(
        (values, torch.arange(4)), (values, torch.tensor([1, 0, 2, 3]))
    )


def test_a_short_list_of_numbers_may_stand_for_an_array():
    assert not problem(VALUES, VALUES.tolist()) and not problem(VALUES.tolist(), VALUES)
    assert "1 of 4" in problem(VALUES, [3.0, 1.0, 1.0, 5.0])


def test_a_cancellation_in_a_row_of_large_values_is_honest():
    torch.manual_seed(0)
    a, b = torch.randn(48, 512) * torch.logspace(-4, 4, 48)[:, None], torch.randn(512, 480)
    assert not problem(a @ b, (a.double() @ b.double()).float())


def test_a_small_error_counts_if_it_is_one_sided():
    torch.manual_seed(0)
    values = torch.randn(100)
    assert "times 0.99995" in problem(values, values * (1 - 5e-5))
    assert not problem(values, values * (1 + 5e-5 * torch.randn(100).sign()))


def test_a_check_may_give_its_reason():
    def check(expected, actual):
        assert expected == actual, "they are unequal"
        return True

    assert "they are unequal" in repr(benchlib.compare(lambda: 1, lambda: 2, check=check, **QUICK))
