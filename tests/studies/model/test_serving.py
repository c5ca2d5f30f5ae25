"""Budgets, thread counts and batch sizes. The times are those of a fake machine."""

import itertools
import weakref

import pytest
import torch
from torch import nn

import benchlib
from benchlib import InputError, notebook
from benchlib.notebook.values import convert
from benchlib.results.stats.tails import calls_needed
from benchlib.studies.model import Search, Subject, serving, tuning
from benchlib.studies.model.changes import threads_of


@pytest.fixture
def setup(machine):
    """One thread is best unchanged, and two with the change "fuse".

    Unchanged at batch 4, every 25th call takes five times as long.
    """

    weak = weakref.ref(machine)  # benchlib must not find the clock among the workload's objects

    def step(changes="unchanged", batch=4, mode="inference"):
        on_one = threads_of(changes) == 1
        seconds = 0.001 * (1 + batch)
        seconds *= (0.3 if on_one else 0.2) if "fuse" in changes else (1 if on_one else 1.5)
        has_spikes, calls = batch == 4 and "fuse" not in changes, itertools.count(1)

        def call():
            weak().work(seconds * (5 if has_spikes and next(calls) % 25 == 0 else 1))

        return benchlib.Workload(call, items=batch, item_name="examples", singly=True)

    return step


@pytest.fixture
def settings(tmp_path):
    return {"out": tmp_path, "progress": False, "threads": 2}


def tune(setup, settings, changes):
    search = Search(Subject(nn.Identity(), None, "2"), [], "inference", 1)
    search.problem_when_pasted = lambda *_: ""
    return tuning.tune(lambda changes: setup(changes, 1), changes, settings, 3, search, 0, [2, 1])


def plain_rows(setup):
    def plain(batch, count):
        return setup(f"threads={count}", batch)

    cases = benchlib.grid(batch=[1, 4, 16], count=[2, 1])
    table = benchlib.measure(plain, cases, seconds=0.1, progress=False).table()
    return table.assign(threads=table["count"], mode="inference")


@pytest.mark.slow
def test_the_headline_sets_the_recipe_against_the_best_unchanged_setting(setup, settings):
    tuned = tune(setup, settings, ["fuse", "threads=1"])
    assert tuned.confirmed.changes.tolist() == ["threads=1", "fuse"]
    headline = tuned.sentences("it")[0]
    assert "fuse is 5.00x faster" in headline
    assert "400 µs instead of 2.00 ms" in headline
    assert "2 threads with the change, and 1 thread without" in headline


def test_a_thread_count_alone_is_set_against_the_default(setup, settings):
    headline = tune(setup, settings, ["threads=1"]).sentences("it")[0]
    assert "2.00 ms on 1 thread, instead of 3.00 ms on 2 threads" in headline


@pytest.mark.parametrize(("percentile", "batch"), [(90, 4), (99, 1)])
def test_the_budget_applies_to_its_percentile(setup, settings, percentile, batch):
    budget = serving.Budget(0.01, percentile, None)
    served = serving.serve(setup, plain_rows(setup), budget, settings)
    assert (served.unchanged.batch, served.unchanged.threads) == (batch, 1)
    assert served.unchanged.calls >= calls_needed(percentile / 100)
    assert served.sentence().startswith(f"Within a p{percentile} latency of 10 ms, unchanged")


@pytest.mark.slow
def test_the_tuned_model_gets_its_own_batch_and_threads(setup, settings):
    winner = {"changes": "fuse + threads=1", "speedup": 5}
    served = serving.serve(
        setup, plain_rows(setup), serving.Budget(0.004, 95, None), settings, winner
    )
    assert (served.tuned.batch, served.tuned.threads, served.recipe) == (16, 2, "fuse")
    assert (served.unchanged.batch, served.unchanged.threads) == (1, 1)
    assert "That is 9.41x" in served.sentence()  # 16 in 3.4 ms, against 1 in 2 ms


def test_a_budget_that_nothing_keeps(setup, settings):
    plain = plain_rows(setup).assign(peak_bytes=lambda rows: 10 * rows.batch, held_bytes=5)
    served = serving.serve(setup, plain, serving.Budget(0.001, 95, None), settings)
    assert served.sentence().startswith("No measured setting of inference stays within a p95")
    assert serving.attempts({"inference": served}).empty
    assert serving.serve(setup, plain, serving.Budget(None, 95, 20), settings).unchanged.batch == 1


def test_memory_that_was_not_measured_is_not_said_to_exceed_the_budget(setup, settings):
    plain = plain_rows(setup).assign(peak_bytes=float("nan"))
    served = serving.serve(setup, plain, serving.Budget(None, 95, 20), settings)
    assert "can't be checked" in served.sentence()


def test_a_percentile_as_people_write_it():
    assert {convert("p", text, notebook.Percentile) for text in (99, "P99", "99%")} == {99}
    with pytest.raises(InputError, match="50"):
        convert("p", 0.99, notebook.Percentile)


class Total(nn.Module):
    def forward(self, *given):
        return torch.ones(1)


@pytest.mark.parametrize(
    ("inputs", "batches", "words"),
    [
        (lambda batch: torch.ones(8, 64)[:batch], [1, 64], "batch of 64, and gave 8 examples"),
        (lambda batch: torch.ones(8, 64), [64], r"gave \[8, 64\]"),
        (lambda batch: torch.ones(8, 3), [1, 8], "batch of 1,"),
        (lambda batch: torch.ones(5, min(batch, 8), 3), [64], "gave 8 examples"),
        (lambda batch: ([torch.ones(3, 3)] * min(batch, 8),), [64], "gave 8 examples"),
        (lambda batch: torch.ones(5, batch, 3), [1, 64], None),
        (lambda batch: ([torch.ones(3, 3)] * batch,), [1, 64], None),
        (lambda batch: torch.ones(7 * batch, 3), [1, 64], None),
        (lambda batch: (torch.ones(3, 3), batch), [1, 64], None),
        (lambda batch: torch.ones(8, 3), [8], None),
        (lambda batch: torch.ones(3, 5, 5), [1], None),
        (lambda batch: torch.ones(3, 5, 5), [1, 1], None),  # the notebook adds its focus_batch
        (lambda batch: torch.ones(5, 8, 3), [8, 8], None),
    ],
)
def test_inputs_must_give_the_batch_that_is_asked_for(inputs, batches, words):
    subject = Subject(Total, inputs)
    if words is None:
        subject.check(*batches)
        assert subject.inputs(batches[-1]).batch == batches[-1]
    else:
        with pytest.raises(InputError, match=words):
            subject.check(*batches)
