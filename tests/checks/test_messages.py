"""What a mismatch says."""

import copy
import functools

import pytest
import torch
from torch import nn

import benchlib

QUICK = {"rounds": 2, "seconds": 0.004, "threads": 1}


def reason(baseline, candidate, inputs=lambda: torch.randn(16, 64)):
    return benchlib.compare(baseline, candidate, inputs, **QUICK).run.results[1].reason


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [
        (lambda x: x * 3, "It is the baseline's times 1.5."),
        (lambda x: x * 2.002, "It is the baseline's times 1.001."),
        (lambda x: x * 2 + 0.01, "It is the baseline's plus 0.01."),
        (torch.zeros_like, "It holds only zeros."),
        (
            lambda x: (x * 2).index_fill(1, torch.tensor(3), torch.nan),
            "inf in 16 of its values.",
        ),
        (lambda x: x * 2 + 0.1 * x.sin(), ""),
    ],
)
def test_a_fault_gets_its_cause_and_no_tolerance(candidate, cause):
    text = reason(lambda x: x * 2, candidate)
    assert text.startswith("The output differs from the baseline's in ") and " At [" in text
    assert text.endswith(cause) and "rtol" not in text and len(text) < 200


def test_an_error_of_the_size_of_rounding_gets_a_tolerance_that_passes():
    functions = lambda x: x * 2, lambda x: x * 2 * (1 + 1e-3 * (999 * x).sin())
    rtol = float(reason(*functions).rpartition("rtol=")[2].rstrip("."))
    result = benchlib.compare(*functions, lambda: torch.randn(16, 64), rtol=rtol, **QUICK)
    assert rtol <= 0.002 and result.verdict != "mismatch"


def test_other_weights_are_named():
    model = nn.Linear(64, 64)
    assert "baseline's values of weight" in reason(model, nn.Linear(64, 64))
    assert "weights" not in reason(model, nn.Sequential(copy.deepcopy(model), nn.ReLU()))


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 12])
def test_no_case_gets_the_figures_of_another(count):
    sizes = range(40, 40 + count)
    cases = benchlib.grid(n=sizes)
    run = benchlib.compare(torch.neg, torch.exp, lambda n: torch.randn(n), cases=cases, **QUICK)
    lines = [line for line in str(run).splitlines() if line.startswith("Mismatch:")]
    assert len(lines) == (3 if count == 3 else 1)
    for n, line in zip(sizes, lines, strict=False):
        assert f"of {n} values" in line
        assert f"This applies to “n = {n}, exp”" in line


@pytest.mark.parametrize("activation", [nn.GELU, nn.SiLU, nn.Mish])
def test_small_values_after_an_activation_may_keep_their_rounding_error(activation):
    torch.manual_seed(0)
    blocks = ((nn.Linear(256, 256), nn.LayerNorm(256), activation()) for _ in range(4))
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    in_bfloat16 = torch.autocast("cpu", torch.bfloat16)(model)
    assert reason(model, in_bfloat16, lambda: torch.randn(128, 256)) == ""


@pytest.mark.parametrize("check", [torch.allclose, False])
def test_a_result_says_whether_the_users_own_check_has_passed(check):
    inputs = functools.partial(torch.randn, 4)
    result = benchlib.compare(torch.neg, torch.neg, inputs, check=check, rounds=2, seconds=0.004)
    assert ("outputs pass the check" in repr(result)) == bool(check)
