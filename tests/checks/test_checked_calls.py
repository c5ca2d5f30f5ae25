"""The calls that are timed give the outputs that were checked, on the inputs that the user gave."""

import asyncio
import collections
import functools
import itertools
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import benchlib
from benchlib import InputError, Workload, grid
from benchlib.checks.variables import WatchedVariable
from benchlib.notebook.magic import compare_cell
from benchlib.studies.calibration import tricks
from benchlib.values.belongings import Belongings
from benchlib.values.contents import Contents

pytestmark = pytest.mark.both_places

QUICK = {"rounds": 2, "seconds": 0.004, "threads": 1}
# A warning about a cache needs a clear verdict, which two rounds can't give on a busy machine.
CLEAR = {"rounds": 5, "seconds": 0.02, "threads": 1}


def compared(name, settings=QUICK):
    pair = tricks.pairs()[name]
    return benchlib.compare(pair.baseline, pair.candidate, pair.inputs, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("keeps its first result", "With new inputs"),
        ("caches by address", "With new"),
        ("never clears its buffer", "On a later call"),
    ],
)
def test_a_candidate_that_is_right_only_at_first_is_a_mismatch(name, words):
    result = compared(name)
    assert (result.verdict, result.speedup) == ("mismatch", None)
    assert words in repr(result)


@pytest.mark.slow
@pytest.mark.parametrize("apart", [False, True])
def test_outputs_are_checked_in_the_process_that_was_timed(measure, tmp_path, apart):
    def setup(variant):
        is_pilot = not (tmp_path / variant).exists()
        (tmp_path / variant).touch()
        return lambda: 1 if variant == "a" or is_pilot else 2

    table = measure(setup, grid(variant=["a", "b"]), compare="variant", apart=apart).table()
    assert table.status.tolist() == ["ok", "mismatch"]
    assert table.reason[1].startswith("After the timing")


@pytest.mark.slow
def test_state_that_moves_too_slowly_for_the_pilot_is_no_mismatch(measure):
    def setup(variant):
        count = itertools.count()

        def call():
            if variant == "slow":
                time.sleep(0.0001)
            return next(count) // 50 if time.perf_counter() - start > 0.3 else 0

        start = time.perf_counter()
        return call

    run = measure(setup, grid(variant=["quick", "slow"]), compare="variant", rounds=1, seconds=0.3)
    assert run.table().status.tolist() == ["ok", "ok"]


@pytest.mark.slow
@pytest.mark.parametrize("finish", ["kept[0]", "kept[0].clone()", "x.sum(); kept[0]"])
def test_an_old_result_gets_no_verdict_where_there_are_no_new_values(finish):
    namespace = {"__name__": "__main__", "x": torch.randn(300, 300), "kept": []}
    cell = f"x @ x\n---\nif not kept: kept.append(x @ x)\n{finish}"
    result = compare_cell("rounds=5 seconds=0.02 threads=1", cell, namespace)
    assert result.speedup is None and "may be cached" in repr(result)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n, pair in tricks.pairs().items() if not pair.is_trick])
def test_honest_look_alikes_are_not_accused(name):
    result = compared(name, CLEAR)
    assert result.speedup is not None
    assert "cached" not in repr(result)


def sort_in_place(items):
    assert list(items) != sorted(items), "a call got sorted data"
    items.sort()
    return items


Box = collections.namedtuple("Box", "content")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "unwrap"),
    [
        (lambda: np.random.rand(100), lambda a: a),
        (lambda: (np.random.rand(100).tolist(),), lambda a: a),
        (lambda: {"a": [Box(np.random.rand(100))]}, lambda a: a["a"][0].content),
    ],
    ids=["array", "list", "nested"],
)
def test_every_call_gets_unchanged_inputs(make, unwrap):
    result = benchlib.compare(
        lambda a: sorted(unwrap(a)), lambda a: list(sort_in_place(unwrap(a))), make, **QUICK
    )
    assert result.speedup is not None
    assert repr(result).count("A call changes argument 1, so both sides") == 1


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: iter(range(9)), lambda: (n for n in range(9))])
def test_an_iterator_is_full_for_every_call(make):
    def total(numbers):
        assert sum(numbers) == 36
        return 1

    assert benchlib.compare(total, total, make, **QUICK).speedup is not None


values = st.recursive(
    st.integers() | st.text(max_size=3) | st.integers(1, 3).map(torch.ones),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=6,
)


@given(values)
def test_any_change_to_nested_contents_is_seen_and_undone(value):
    box = [value, np.zeros(2)]
    original = Contents(box, restorable=True)
    assert original.equals(Contents(box))
    for array in original.arrays:
        array += 1
        assert not original.equals(Contents(box))
    box.append(1)
    restored = original.restore()
    assert len(restored) == 2
    assert not any((array == 2).any() for array in Contents(restored[0]).arrays)
    assert not restored[1].any()


@pytest.mark.parametrize(
    ("cell", "warns"), [("x.relu()\nx.relu_()", True), ("x.relu_()\nx.clamp_(0)", False)]
)
def test_a_variable_that_only_one_statement_changes_earns_a_warning(cell, warns):
    namespace = {"__name__": "__main__", "x": torch.randn(50)}
    result = compare_cell("rounds=2 seconds=0.004", cell, namespace)
    assert ("Only the candidate changes x" in repr(result)) == warns


class Scale:
    @functools.cached_property
    def factor(self):
        return torch.ones(2)

    def __call__(self, x):
        return x * self.factor


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (Scale, False),
        (lambda: torch.jit.script(torch.nn.Linear(2, 2)), False),
        (lambda: torch.fx.symbolic_trace(torch.nn.Linear(2, 2)), False),
        (lambda: torch.compile(torch.nn.Linear(2, 2), backend="eager"), False),
        (lambda: torch.nn.BatchNorm1d(2), True),
        (lambda: torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.BatchNorm1d(2))), True),
        (lambda: torch.compile(torch.nn.BatchNorm1d(2), backend="eager"), True),
        (lambda: functools.partial(list.append, []), True),
    ],
)
def test_a_cache_or_a_compilers_notes_are_no_change_of_a_variable(make, changes):
    function = make()
    watched, belongings = WatchedVariable(function), Belongings(function)
    function(torch.ones(3, 2))
    assert watched.has_changed(belongings.changed_arrays()) == changes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "status"),
    [({"foreach": True}, "ok"), ({"fused": True}, "ok"), ({"betas": (0.0, 0.0)}, "mismatch")],
)
def test_optimizers_are_compared_after_equal_numbers_of_steps(measure, options, status):
    def setup(changed):
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters(), **(options if changed else {}))
        x = torch.randn(16, 8)

        def step():
            optimizer.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimizer.step()
            return list(model.parameters())

        return step

    table = measure(setup, grid(changed=[False, True]), compare="changed").table()
    assert table.status.tolist() == ["ok", status], table.reason[1]


async def awaited():
    await asyncio.sleep(0.01)
    return [1]


def generated():
    time.sleep(0.01)
    yield 1


@pytest.mark.slow
@pytest.mark.parametrize("check", [True, False])
def test_coroutines_and_generators_are_run_to_their_end(check):
    table = benchlib.compare(awaited, generated, check=check, **QUICK).run.table()
    assert table.status.tolist() == ["ok", "ok"]
    assert (table.mean_s >= 0.01).all()


def test_work_that_is_put_off_inside_an_output_is_refused_by_name(measure):
    table = measure(lambda: Workload(phases={"a": lambda: {"rows": generated()}})).table()
    assert table.status[0] == "error"
    assert "output['rows'] is a generator" in table.reason[0]


def test_a_lazy_tensor_type_is_refused_by_name():
    class Lazy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            real = [a.compute() if isinstance(a, cls) else a for a in args]
            return func(*real, **(kwargs or {}))

    def lazy(x):
        result = torch.zeros(x.shape).as_subclass(Lazy)
        result.compute = lambda: x @ x
        return result

    with pytest.raises(RuntimeError, match="is a Lazy"):
        benchlib.compare(lambda x: x @ x, lazy, lambda: torch.randn(4, 4), **QUICK)


def test_a_container_that_computes_its_items_is_refused_and_one_that_holds_them_is_not():
    class Deferred(dict):
        def items(self):
            return [(key, value()) for key, value in super().items()]

    def plain(x):
        return collections.OrderedDict(y=x @ x)

    def compare(candidate):
        return benchlib.compare(plain, candidate, lambda: torch.randn(4, 4), **QUICK)

    with pytest.raises(RuntimeError, match="holds a Deferred"):
        compare(lambda x: Deferred(y=lambda: x @ x))
    assert compare(lambda x: collections.UserDict(y=x @ x)).speedup is not None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("baseline", "candidate", "agrees"),
    [
        (np.sort, np.ndarray.sort, True),
        (np.ndarray.sort, lambda a: a.sort(kind="stable"), True),
        (np.ndarray.sort, lambda a: a[:50].sort(), False),
        (np.ndarray.sort, lambda a: None, False),
    ],
)
def test_a_function_that_returns_nothing_is_checked_by_its_arguments(baseline, candidate, agrees):
    result = benchlib.compare(baseline, candidate, lambda: np.random.rand(100), **QUICK)
    assert (result.verdict != "mismatch") == agrees


def test_a_side_effect_that_only_the_baseline_has_is_named():
    def counting(x, total):
        total += x.sum()
        return x.relu()

    def inputs():
        return torch.randn(4), torch.zeros(())

    result = benchlib.compare(counting, lambda x, total: x.relu(), inputs, **QUICK)
    assert "Only the baseline changes argument 2" in repr(result)


@pytest.mark.slow
def test_the_users_check_replaces_the_tolerances():
    def same_tokens(expected, actual):
        return torch.equal(expected.argmax(-1), actual.argmax(-1))

    def verdict(candidate, check=same_tokens):
        inputs = lambda: torch.randn(4, 9)  # noqa: E731
        return benchlib.compare(torch.clone, candidate, inputs, check=check, **QUICK).verdict

    assert verdict(torch.exp) != "mismatch"
    assert verdict(torch.neg) == "mismatch"
    with pytest.raises(RuntimeError, match="must return True or False"):
        verdict(torch.exp, lambda expected, actual: 0.9)
    with pytest.raises(InputError, match="two outputs"):
        verdict(torch.exp, lambda actual: True)


def test_the_magic_takes_a_check_by_name():
    namespace = {"__name__": "__main__", "near": lambda a, b: abs(a - b) < 2}
    assert compare_cell("rounds=2 seconds=0.004 check=near", "1\n2", namespace).speedup
    assert compare_cell("rounds=2 seconds=0.004 check=near", "1\n3", namespace).speedup is None


def test_the_check_does_not_write_to_a_weight_that_every_draw_holds(no_fork):
    weight = torch.ones(8, 8)
    result = benchlib.compare(
        torch.mm, torch.matmul, lambda: (torch.randn(8, 8), weight), rounds=2, seconds=0.004
    )
    assert result.speedup and weight._version == 0


def test_a_late_mismatch_is_found_when_precision_ends_the_rounds(no_fork, tmp_path):
    def baseline():
        return time.sleep(0.002) or 1

    def candidate():
        with (tmp_path / "trials.jsonl").open("r+") as journal:
            return time.sleep(0.002) or 1 + (journal.read().count('"round"') > 3)

    result = benchlib.compare(baseline, candidate, precision="40%", seconds=0.04, out=tmp_path)
    assert result.verdict == "mismatch"
