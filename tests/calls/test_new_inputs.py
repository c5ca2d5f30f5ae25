"""Each call meets new inputs, or the user's data, and the variants meet the same ones."""

import collections
import functools
import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import benchlib
from benchlib import InputError, Workload, grid
from benchlib.calls import user_data

pytestmark = pytest.mark.both_places

QUICK = {"rounds": 2, "seconds": 0.004, "threads": 1}
CLEAR = {"rounds": 4, "seconds": 0.04, "threads": 1}


def logging(path, name, seconds=0.0005):
    def call(x):
        with (path / "log").open("a") as log:
            print(os.getpid(), name, float(x), file=log)
        time.sleep(seconds)
        return x

    return call


@pytest.mark.slow
@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        lambda: torch.rand(()),
        functools.partial(np.random.default_rng(0).random),
        functools.partial(random.Random(0).random),
        functools.partial(torch.rand, (), generator=torch.Generator()),
    ],
    ids=["random", "torch", "own numpy", "own random", "own torch"],
)
def test_variants_get_equal_draws(tmp_path, draw):
    sides = logging(tmp_path, "a", 0.002), logging(tmp_path, "b", 0.002)
    result = benchlib.compare(*sides, draw, **CLEAR)
    seen = collections.defaultdict(set)
    for _, name, value in map(str.split, (tmp_path / "log").read_text().splitlines()):
        seen[name].add(value)
    assert len(seen["a"] & seen["b"]) >= result.run.table().inputs[1] >= 4
    assert "a new one for each call" in repr(result)


def slow_to_draw():
    time.sleep(0.005)
    return random.random()


@pytest.mark.slow
def test_inputs_that_are_slow_to_draw_come_from_a_pool_that_is_stated():
    result = benchlib.compare(abs, abs, slow_to_draw, **CLEAR)
    assert "used for several calls" in repr(result)
    assert 4 <= result.run.table().inputs[0] <= 8


def remembering(function, how):
    last = []

    def with_last(x):
        if last[:1] != [x]:
            last[:] = x, function(x)
        return last[1]

    return functools.cache(function) if how == "all" else with_last


@pytest.mark.slow
@pytest.mark.parametrize("how", ["all", "last"])
@pytest.mark.parametrize(
    "inputs", [random.random, slow_to_draw, [0.5, 1.5, 2.5, 3.5]], ids=["quick", "slow", "data"]
)
def test_a_cache_gains_nothing_from_inputs_that_do_not_recur(how, inputs, place):
    def work(x):
        time.sleep(0.002)
        return x + 1

    result = benchlib.compare(work, remembering(work, how), inputs, **CLEAR)
    if place == "caller" and isinstance(inputs, list):
        assert result.speedup is None and "may be cached" in repr(result)
    else:
        assert result.run.samples().time_s.min() >= 0.002


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [None, lambda: 2.5, [2.5], [2.5, 3.5]])
def test_a_cache_of_inputs_that_must_repeat_gets_no_verdict_and_fails_a_gate(inputs):
    def work(x=2.5):
        time.sleep(0.002)
        return x + 1

    cached = functools.cache(work)
    cached(2.5), cached(3.5), cached()
    result = benchlib.compare(work, cached, inputs, **CLEAR)
    assert (result.verdict, result.speedup) == ("inconclusive", None)
    assert "may be cached" in repr(result)
    with pytest.raises(AssertionError, match="cache"):
        result.assert_no_slower("3%")


@pytest.mark.slow
@pytest.mark.parametrize("find", [max, any, len])
def test_an_item_or_a_small_number_is_no_old_result(find):
    values = [0.5, 1.5]
    result = benchlib.compare(
        lambda: time.sleep(0.002) or np.float64(find(values)) + 0, lambda: find(values), **CLEAR
    )
    assert result.speedup is not None


def test_items_give_arguments_keywords_or_the_one_argument():
    def add(x, y=1):
        return x + y

    one = torch.ones(2)
    data = [one, (one, 2), [one, 3], {"x": one, "y": 4}]
    result = benchlib.compare(add, lambda x, y=1: y + x, data, **QUICK)
    assert "Timed on all 4 inputs." in repr(result)


@pytest.mark.parametrize("bare", [(1, 2), torch.ones(2), {"x": 1}, "ab", np.ones(2)])
def test_what_could_be_one_calls_input_is_refused(bare):
    with pytest.raises(InputError, match="one call's input or many"):
        benchlib.compare(abs, abs, bare)


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [0, 17, 49])
def test_every_item_is_checked(wrong):
    data = [float(n) for n in range(50)]
    result = benchlib.compare(abs, lambda x: x + (x == wrong), data, rounds=2, threads=1)
    assert result.verdict == "mismatch"
    assert f"input #{wrong}" in repr(result)


@pytest.mark.slow
def test_of_long_data_only_the_checked_sample_is_timed(tmp_path):
    sides = logging(tmp_path, "a", 0.002), logging(tmp_path, "b", 0.002)
    result = benchlib.compare(*sides, [float(n) for n in range(500)], **CLEAR)
    checked = result.run.history.pilots[1].inputs.data.seconds
    assert set(result.by_input().input) <= set(checked)
    assert f"Timed on a random {len(checked)} of the 500 inputs." in repr(result)


@pytest.mark.slow
def test_a_loader_and_an_endless_iterator_serve_as_data():
    loader = DataLoader(TensorDataset(torch.randn(40, 3)), 4, shuffle=True, num_workers=1)
    state = torch.get_rng_state()
    assert "all 10 inputs" in repr(benchlib.compare(torch.neg, lambda x: -x, loader, **QUICK))
    assert torch.equal(state, torch.get_rng_state())
    endless = benchlib.compare(abs, abs, itertools.count(), **QUICK)
    assert "of the first 20,000 inputs" in repr(endless)
    with pytest.raises(InputError, match="empty"):
        benchlib.compare(abs, abs, iter([]))


def test_a_sample_spans_the_data_and_keeps_what_a_reused_buffer_held():
    def rows():
        buffer = np.zeros(1)
        for number in range(6000):
            buffer[0] = number
            yield buffer

    data = user_data.read_data(rows(), seed=0)
    assert [item.positional[0][0] for item in data.items] == list(data.positions)
    assert (len(data.items), data.total) == (2000, 6000)
    assert 2000 < np.mean(data.positions[:200]) < 4000


@pytest.mark.parametrize("in_process", [False, True])
def test_data_that_a_call_changes_is_restored(in_process):
    def sort(items):
        assert items != sorted(items)
        items.sort()
        return items

    data = [([3, 1, 2, n],) for n in range(5)]
    result = benchlib.compare(sorted, sort, data, in_process=in_process, **QUICK)
    assert result.speedup is not None


@pytest.mark.slow
@pytest.mark.parametrize("shared", [[3, 1, 2], np.array([3, 1, 2]), torch.tensor([3, 1, 2])])
def test_an_object_that_every_draw_holds_is_restored(shared):
    def swap(items, x):
        assert items[0] == 3
        items[0] = 0
        return x

    result = benchlib.compare(lambda _, x: x, swap, lambda: (shared, random.random()), **QUICK)
    assert result.speedup is not None
    assert shared[0] == 3


@pytest.mark.slow
def test_compiling_for_new_shapes_is_counted_and_not_timed():
    def slow_backend(graph, inputs):
        time.sleep(0.3)
        return graph.forward

    def double(x):
        return x * 2

    compiled = torch.compile(double, backend=slow_backend, dynamic=False)
    data = [torch.ones(n) for n in (2, 3, 4)]
    result = benchlib.compare(lambda x: x + x, compiled, data, **QUICK)
    assert result.run.table().recompilations[1] == 2
    samples = result.run.samples()
    assert (samples.time_s * samples.loops).max() < 0.3


def test_inputs_that_no_seed_repeats_are_named_in_a_mismatch():
    result = benchlib.compare(abs, abs, lambda: random.SystemRandom().random(), **QUICK)
    assert "under the same seed" in repr(result)


def test_a_workload_with_phases_takes_inputs(measure):
    def setup(source):
        inputs = [torch.ones(2), torch.ones(3)] if source == "list" else lambda: torch.randn(3)
        return Workload(phases={"double": lambda x: x * 2, "sum": lambda y: y.sum()}, inputs=inputs)

    table = measure(setup, grid(source=["list", "function"]), memory=True).table()
    assert table.status.tolist() == ["ok", "ok"], table.reason
    assert table.inputs[0] == 2 <= table.inputs[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "inputs", [slow_to_draw, [float(n) for n in range(12)]], ids=["slow", "data"]
)
def test_a_cache_of_a_small_part_or_of_a_few_items_gains_nothing_either(inputs, place):
    part = functools.lru_cache(lambda x: time.sleep(0.002))

    def candidate(x):
        part(x)
        time.sleep(0.006)
        return x + 1

    result = benchlib.compare(lambda x: x + 1, candidate, inputs, **CLEAR)
    if place == "caller" and isinstance(inputs, list):
        assert result.speedup is None and "may be cached" in repr(result)
    else:
        samples = result.run.samples()
        assert samples.time_s[samples.variant == "candidate"].min() >= 0.008


def test_a_cache_gains_from_items_that_recur_in_the_data(forks):
    def work(x):
        time.sleep(0.002)
        return x + 1

    cached = functools.cache(work)
    data = [float(n % 4) for n in range(40)]
    result = benchlib.compare(work, lambda x: cached(x) + 0, data, rounds=3, threads=1)
    assert result.run.table().mean_s[1] >= 0.002 / 100  # hits alone would take a microsecond
    assert result.speedup > 2


def test_an_iterator_gives_the_users_own_arrays_and_a_dataset_may_reuse_its_buffer():
    weight, rows = torch.ones(3), torch.ones(4, 8)[:, ::2].unbind()
    data = user_data.read_data(((row, weight) for row in rows), seed=0)
    assert all(
        item.positional[0] is rows[i] and item.positional[1] is weight
        for item, i in zip(data.items, data.positions, strict=True)
    )

    class Reusing(torch.utils.data.Dataset):
        buffer = torch.zeros(1)

        def __len__(self):
            return 5

        def __getitem__(self, index):
            return self.buffer.fill_(index)

    data = user_data.read_data(Reusing(), seed=0)
    assert [item.positional[0].item() for item in data.items] == list(data.positions)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["to_sparse_csr", "to_sparse", "to_mkldnn"])
def test_inputs_may_have_any_layout(form):
    def draw():
        return getattr(torch.rand(200, 200), form)()

    result = benchlib.compare(torch.Tensor.to_dense, lambda x: x.to_dense(), draw, **QUICK)
    assert result.speedup and "the same values each time" not in repr(result)


def test_inputs_that_step_an_iterator_or_return_a_dict_get_advice():
    cycle, once = itertools.cycle([1.0, 2.0, 3.0]), iter([1.0])
    result = benchlib.compare(abs, lambda x: time.sleep(0.003) or x, lambda: next(cycle), **QUICK)
    assert result.speedup or "pass the data itself" in repr(result)
    with pytest.raises(RuntimeError, match="Pass the data itself"):
        benchlib.compare(abs, abs, lambda: next(once), **QUICK)
    with pytest.raises(RuntimeError, match="dict that `inputs` returns is passed to the"):
        benchlib.compare(lambda a, b: a, lambda a, b: a, lambda: {"a": 1, "b": 2}, **QUICK)


@pytest.mark.slow
def test_a_huge_input_that_a_call_changes_is_new_for_each_call(monkeypatch):
    for module in ("calls.feed", "checks.caching", "checks.probes", "values.contents"):
        monkeypatch.setattr(f"benchlib.{module}.HUGE_BYTES", 16)

    def in_place(x):
        assert x.min() >= 0
        return x.neg_()

    result = benchlib.compare(torch.neg, in_place, lambda: torch.rand(64), **CLEAR)
    assert result.speedup and "A call changes argument 1" in repr(result)
