import os
import time

import numpy as np
import psutil
import pytest
import torch

import benchlib
from benchlib import InputError, Workload, grid

pytestmark = pytest.mark.both_places

QUICK = {"rounds": 2, "seconds": 0.004}


@pytest.mark.slow
def test_a_much_shorter_sleep_is_faster():
    result = benchlib.compare(
        lambda x: time.sleep(0.05) or x, lambda x: time.sleep(0.001) or x, lambda: (1.5,),
        rounds=5, seconds=0.05,
    )  # fmt: skip
    assert result.verdict == "faster"
    assert 1 < result.low <= result.speedup <= result.high
    assert "x faster (95% interval" in repr(result)
    assert "outputs agree" in repr(result)


def test_a_wrong_candidate_gets_no_speedup_unless_the_check_is_off():
    arguments = (torch.sin, torch.cos, lambda: torch.randn(9))
    result = benchlib.compare(*arguments, **QUICK)
    assert (result.verdict, result.speedup, result.low) == ("mismatch", None, None)
    assert result.run.table().status.tolist() == ["ok", "mismatch"]
    unchecked = benchlib.compare(*arguments, check=False, **QUICK)
    assert unchecked.speedup > 0
    assert "not checked" in repr(unchecked)


def test_in_place_and_random_functions_are_checked_on_equal_terms():
    def in_place(x):
        return x.add_(torch.rand(5))

    result = benchlib.compare(
        lambda x: x + torch.rand(5), in_place, lambda: torch.randn(5), **QUICK
    )
    assert result.run.table().max_error[1] == 0


def test_functions_that_return_nothing_earn_a_warning():
    assert "shows little" in repr(benchlib.compare(lambda: None, lambda: None, **QUICK))


def test_a_failing_candidate_raises_with_its_source():
    with pytest.raises(RuntimeError, match=r"(?s)candidate gave no time.*lambda: 1 / 0"):
        benchlib.compare(lambda: 1, lambda: 1 / 0, **QUICK)
    with pytest.raises(InputError, match="inputs must be a function"):
        benchlib.compare(abs, abs, (1,))


@pytest.mark.slow
def test_without_a_baseline_the_next_variant_is_the_reference_until_it_is_mended(measure, tmp_path):
    def setup(variant):
        if variant == "a" and not (tmp_path / "mended").exists():
            raise MemoryError
        return lambda: {"a": 0, "b": 1, "c": 1, "d": 2}[variant]

    options = {"cases": grid(variant=list("abcd")), "compare": "variant", "out": tmp_path / "run"}
    run = measure(setup, **options)
    assert run.table().status.tolist() == ["out_of_memory", "ok", "ok", "mismatch"]
    assert run.table().speedup.isna().all()
    assert run.table(baseline="b").speedup.notna().tolist() == [False, True, True, False]
    (tmp_path / "mended").touch()
    assert (
        measure(setup, resume=True, **options).table().status.tolist() == ["ok"] + ["mismatch"] * 3
    )


def test_the_larger_tolerance_holds_whichever_is_the_baseline(measure):
    def setup(variant):
        return Workload(lambda: 1 + variant, rtol=variant * 2)

    assert measure(setup, grid(variant=[0.1, 0]), compare="variant").table().status[1] == "ok"


def test_variants_in_forks_cannot_slow_each_other(measure, forks):
    def setup(variant):
        np.guests = [*getattr(np, "guests", []), variant]
        return lambda: time.sleep(0.05 if len(np.guests) > 1 else 0.002)

    table = measure(setup, grid(variant=["a", "b"]), compare="variant").table()
    assert set(table.apart) == {"each variant has its own process"}
    assert (table.mean_s < 0.05).all()


@pytest.mark.filterwarnings("ignore:.*threads share")
@pytest.mark.parametrize(("axis", "values"), [("threads", [1, 2]), ("onednn", [True, False])])
def test_variants_with_their_own_global_state_keep_it(measure, place, axis, values):
    def setup(threads=None, onednn=True):
        torch.backends.mkldnn.enabled = onednn

        def call():
            assert torch.backends.mkldnn.enabled == onednn
            assert threads in (None, torch.get_num_threads())

        return call

    table = measure(setup, grid(**{axis: values}), compare=axis).table()
    assert table.status.tolist() == ["ok", "ok"]


def test_a_waiting_fork_is_suspended(measure, tmp_path, forks):
    def setup(variant):
        def note_the_others():
            time.sleep(0.02)
            others = [p for p in psutil.Process().parent().children() if p.pid != os.getpid()]
            with (tmp_path / "log").open("a") as log:
                log.writelines(f"{p.status()}\n" for p in others if p.status() != "zombie")

        return Workload(note_the_others)

    measure(setup, grid(variant=["a", "b"]), compare="variant", apart=True)
    assert set((tmp_path / "log").read_text().split()) == {"stopped"}


@pytest.mark.slow
def test_several_candidates_and_sizes_give_a_run_under_the_rules_of_compare():
    def in_place(x):
        return x.relu_()

    candidates = {"in place": in_place, "wrong": torch.abs, "failing": lambda x: x[9, 9]}
    cases = grid(n=[30, 3000])
    run = benchlib.compare(
        torch.relu, candidates, lambda n: (torch.randn(n),), cases=cases, **QUICK
    )
    table = run.table()
    assert table.variant.tolist() == ["relu", *candidates] * 2
    assert table.status.tolist() == ["ok", "ok", "mismatch", "error"] * 2
    assert "against n" in run._repr_html_()
    assert all(words in str(run) for words in ("speed-up", "in place", "IndexError", "3000"))


def test_a_list_of_candidates_is_named_after_its_functions():
    run = benchlib.compare(lambda: 1, [int, int, lambda: 1], check=False, **QUICK)
    assert run.table().variant.tolist() == ["baseline", "int", "int #3", "candidate 3"]


@pytest.mark.parametrize(
    ("candidates", "inputs", "cases", "words"),
    [
        ([], None, None, "no candidates"),
        ({"a": 3}, None, None, "'a' must be a function"),
        (abs, None, grid(n=[1]), "function of their axes"),
        (abs, lambda size: size, grid(n=[1]), r"can't be called with the case \(n=1\)"),
        (abs, lambda n: n, None, "no cases"),
        (abs, lambda variant: 1, grid(variant=[1]), "can't be named"),
        (abs, lambda n: n, {"n": [1]}, "list of dicts"),
        (abs, 3, None, "function or an iterable"),
    ],
)
def test_bad_candidates_inputs_and_cases_are_explained(candidates, inputs, cases, words):
    with pytest.raises(InputError, match=words):
        benchlib.compare(abs, candidates, inputs, cases=cases)
