"""The tables of a run whose figures are known."""

import itertools

import pytest
import torch
from invented_runs import by_turns

from benchlib.results.records import TimedInputs
from benchlib.spec.cases import label


def comparison():
    return by_turns(itertools.repeat(2), itertools.repeat(1))


@pytest.mark.parametrize("values", [(torch.float32, torch.float64), ((3, 4), (4, 3)), (abs, sum)])
def test_a_baseline_can_be_named_by_the_value_that_was_given_to_grid(values):
    run = comparison()
    for case, value in zip(run.manifest["cases"], values, strict=True):
        case["v"] = label(value)
    assert run.table(baseline=values[1]).speedup.tolist() == pytest.approx([0.5, 1], rel=0.01)


@pytest.mark.parametrize(("axis", "column"), [("name", "input"), ("input", "input_")])
def test_the_table_by_input_keeps_the_values_of_an_axis(axis, column):
    run = comparison()
    for case, axes in enumerate(run.manifest["cases"]):
        axes[axis] = "mine"
        for trial in run.history.good_trials(case).values():
            trial.inputs = TimedInputs(count=1, are_new=True, seconds={"8×8": 1e-3})
    assert run.by_input()[[axis, column]].values.tolist() == [["mine", "8×8"]]


def test_a_thread_count_may_be_any_label_that_a_measurement_accepts():
    run = comparison()
    for axes in run.manifest["cases"]:
        axes["threads"] = "1.0"
    assert run.table().verdict[1] == "faster"
