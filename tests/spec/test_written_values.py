"""How patterns, environments and exceptions are read."""

import os

import pytest
import torch

from benchlib import grid
from benchlib.spec.cases import label_cases
from benchlib.spec.environments import parse_environments, split_words
from benchlib.spec.failures import describe_failure
from benchlib.spec.patterns import select_cases
from benchlib.spec.settings import check_settings


@pytest.mark.parametrize("pattern", ["shape=(3,4)", "shape=(3, 4)", "(3,*),n=1"])
def test_a_pattern_needs_no_space_after_a_comma(pattern):
    labels = label_cases(grid(shape=[(2, 4), (3, 4)], n=1))
    assert select_cases(labels, [pattern], None) == [1]


def test_quotes_on_windows_hold_a_path_with_spaces_and_backslashes():
    text = r'A="1 #2" "C:\Program Files\venv" C:\Users\O' + "'Neill"
    expected = ["A=1 #2", r"C:\Program Files\venv", r"C:\Users\O'Neill"]
    assert split_words(text, on_windows=True) == expected


@pytest.mark.skipif(os.name != "posix", reason="needs a file that is executable by its mode")
def test_an_interpreter_in_the_working_folder_is_not_looked_up_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "python3").touch(0o755)
    monkeypatch.chdir(tmp_path)
    found = parse_environments({"old": "./python3", "new": "current"})
    assert found["old"].python == str(tmp_path / "python3")


def test_a_reason_that_would_end_in_a_colon_includes_the_next_line():
    with pytest.raises(RuntimeError) as caught:
        torch.nn.Linear(1, 1).load_state_dict({})
    reason = describe_failure(caught.value)["reason"]
    assert "for Linear: Missing key(s)" in reason and "\n" not in reason


def test_a_device_may_be_an_object():
    assert check_settings(device=torch.device("cuda", 1)).device == "cuda:1"


def test_a_sequential_model_is_one_value_of_an_axis():
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
    assert grid(model=model) == [{"model": model}]
