"""Work that runs ahead, is used up, or is not what the user means, and other libraries' values."""

import concurrent.futures
import importlib.util
import io
import itertools
import queue
import subprocess
import sys
import textwrap
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import benchlib
from benchlib import grid
from benchlib.notebook.magic import compare_cell

pytestmark = pytest.mark.both_places

QUICK = {"rounds": 2, "seconds": 0.004, "threads": 1}
ITEM_S = 0.01


class SlowItems:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(ITEM_S)
        return 1


def prefetched(size):
    items = queue.Queue(size)
    threading.Thread(target=lambda: [items.put(x) for x in SlowItems()], daemon=True).start()
    return iter(items.get, None)


@pytest.mark.slow
@pytest.mark.parametrize("in_process", [False, True])
@pytest.mark.parametrize("helper", ["process", "thread"])
def test_a_loader_gains_nothing_from_the_other_variants_turns(helper, in_process):
    def setup(ahead):
        if helper == "process":
            batches = iter(DataLoader(SlowItems(), None, num_workers=int(ahead)))
        else:
            batches = prefetched(20) if ahead else iter(SlowItems())
        time.sleep(0.1)  # the queue fills meanwhile
        return lambda: next(batches)

    settings = {"rounds": 2, "seconds": 0.2, "threads": 1, "in_process": in_process}
    table = benchlib.measure(setup, grid(ahead=[False, True]), compare="ahead", **settings).table()
    assert table.mean_s[1] > 0.6 * ITEM_S


def stream(kind, path):
    (path / "text").write_text("line\n" * 500)
    return {
        "generator": lambda: (n for n in range(500)),
        "zip": lambda: zip(range(500), itertools.count()),
        "file": (path / "text").open,
        "buffer": lambda: io.BytesIO(b"line\n" * 500),
    }[kind]()


@pytest.mark.slow
def test_a_stream_that_the_first_call_uses_up_is_an_error_unless_it_is_rewound(measure, tmp_path):
    def setup(kind, how):
        items, kept = stream(kind, tmp_path), []
        return {
            "once": lambda: len(list(items)),
            "in parts": lambda: len(list(itertools.islice(items, 200))),
            "rewound": lambda: items.seek(0) or len(list(items)),
            "to prepare": lambda: kept.extend(items) or len(kept),
        }[how]

    wrong = grid(kind=["generator", "zip", "file", "buffer"], how=["once", "in parts"])
    right = [*grid(kind=["file", "buffer"], how="rewound"), {"kind": "zip", "how": "to prepare"}]
    table = measure(setup, [*wrong, *right], seconds=0.05).table()
    assert table.status.tolist() == ["error"] * len(wrong) + ["ok"] * len(right)
    assert table.reason[: len(wrong)].str.contains("use up").all()


class Generating(nn.Linear):
    def generate(self, x):
        return self(x)


@pytest.mark.slow
@pytest.mark.parametrize("candidate", ["compiled.generate(x)", "torch.compile(model).generate(x)"])
def test_a_method_that_stays_eager_is_not_timed_as_compiled(candidate):
    model = Generating(2, 2)
    compiled = torch.compile(model, backend="eager")
    names = {"torch": torch, "model": model, "compiled": compiled, "x": torch.ones(2)}
    with pytest.raises(RuntimeError, match=r"Nothing was compiled.*`generate`"):
        compare_cell("rounds=1 seconds=0.001", f"model.generate(x)\n{candidate}", names)
    with pytest.raises(RuntimeError, match="Nothing was compiled"):
        benchlib.compare(model.generate, compiled.generate, lambda: torch.ones(2), **QUICK)


def test_a_method_beside_a_compiled_call_is_honest():
    model = Generating(2, 2)
    names = {"compiled": torch.compile(model, backend="eager"), "x": torch.ones(2)}
    names["compiled"](names["x"])
    cell = "compiled(x) * 2\ncompiled(x) + compiled.generate(x)"
    assert compare_cell("rounds=1 seconds=0.001", cell, names).speedup is not None


@pytest.mark.slow
@pytest.mark.parametrize(("training", "is_named"), [(True, True), (False, False)])
def test_train_mode_is_named(training, is_named):
    def network(layer):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), layer)

    def compared(old, new):
        return benchlib.compare(
            torch.no_grad()(old.__call__),
            torch.no_grad()(new.__call__),
            lambda: torch.randn(8, 4),
            **QUICK,
        )

    differing = compared(
        network(nn.BatchNorm1d(4)).eval(), network(nn.BatchNorm1d(4)).train(training)
    )
    assert (".eval()" in differing.run.table().reason[1]) == is_named
    alike = compared(*(network(nn.Dropout()).train(training) for _ in range(2)))
    assert alike.speedup and (".eval()" in repr(alike)) == is_named


class Query:
    def explain(self):
        return "a plan"

    def collect(self):
        return Query()


def slow_and_endless():
    while True:
        yield time.sleep(0.01)


@pytest.mark.parametrize("call", [Query, concurrent.futures.Future, slow_and_endless])
def test_no_value_hangs_the_clock_even_in_the_caller(call):
    with pytest.raises((TypeError, concurrent.futures.TimeoutError)):
        benchlib.compare(call, call, in_process=True, timeout=0.2, **QUICK)


def run_alone(library, code):
    """These libraries start threads, which would change where later tests can run."""
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    script = f"import benchlib, numpy as np, torch\nQUICK = {QUICK}\n{textwrap.dedent(code)}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
def test_jax_arrays_are_waited_for_and_checked():
    run_alone(
        "jax",
        """
        import time, jax, jax.numpy as jnp

        def draw():
            return jnp.asarray(np.random.rand(8), jnp.bfloat16)

        def late(x):
            shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
            return jax.pure_callback(lambda x: time.sleep(0.01) or x, shape, x)

        slow = jax.jit(late)
        slow(draw()).block_until_ready()
        result = benchlib.compare(lambda x: (x, 1), lambda x: (slow(x), 1), draw, **QUICK)
        assert result.speedup and result.run.table().mean_s[1] >= 0.01, result
        assert benchlib.compare(jnp.sin, jnp.cos, draw, **QUICK).verdict == "mismatch"
        both = benchlib.compare(np.sin, jnp.sin, lambda: np.random.rand(8), **QUICK)
        assert both.speedup, both
        """,
    )


@pytest.mark.slow
def test_polars_frames_are_computed_and_checked():
    run_alone(
        "polars",
        """
        import polars as pl

        def draw():
            return pl.DataFrame({"key": list("abab"), "x": np.random.rand(4)})

        def eager(frame):
            return frame.group_by("key").sum().sort("key")

        def verdict(baseline, candidate):
            return benchlib.compare(baseline, candidate, draw, **QUICK).verdict

        assert verdict(eager, lambda frame: eager(frame.lazy())) != "mismatch"
        assert verdict(eager, lambda frame: eager(frame.head(3).lazy())) == "mismatch"
        assert verdict(eager, lambda f: eager(f).with_columns(key=pl.lit("a"))) == "mismatch"
        assert verdict(lambda f: f["x"] * 2, lambda f: f["x"].to_numpy() * 2) != "mismatch"
        """,
    )


def test_an_output_that_the_set_up_has_computed_is_no_cache(measure):
    def setup(count):
        checked = torch.ones(3)
        return benchlib.Workload(lambda: sum(range(count)) * 0, output=lambda: {"a": checked})

    row = measure(setup, benchlib.grid(count=[100_000, 10]), compare="count").table().iloc[1]
    assert row.speedup > 1 and "cached" not in row.warnings


@pytest.mark.slow
@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize(("change", "agrees"), [(1e-12, True), (1.0, False)])
def test_arrays_in_a_tables_cells_are_compared_as_numbers(library, change, agrees):
    if not importlib.util.find_spec(library):
        pytest.skip(f"there is no {library}")
    code = f"""
import numpy as np, {library}
import benchlib

def table(change):
    rows = [np.linspace(1, 2, length) for length in (2000, 1500)]
    rows[1][700] += change
    return {library}.DataFrame({{"name": ["a", "b"], "embedding": rows}})

print(benchlib.compare(lambda: table(0), lambda: table({change}), rounds=1, seconds=0.001).verdict)
"""
    verdict = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert (verdict != "mismatch") == agrees


@pytest.mark.slow
@pytest.mark.parametrize(
    ("baseline", "candidate"),
    [(torch.relu, torch.relu_), (lambda x: x.pow(2).sum().sqrt(), torch.linalg.vector_norm)],
)
@pytest.mark.parametrize("is_data", [False, True])
def test_plain_operators_are_not_said_to_keep_their_results(place, baseline, candidate, is_data):
    def draw():
        return torch.randn(512, 512)

    inputs = [draw() for _ in range(8)] if is_data else draw
    result = benchlib.compare(baseline, candidate, inputs, rounds=2, seconds=0.02)
    assert result.speedup and "caches its results" not in repr(result)
