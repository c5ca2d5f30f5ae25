"""torch.compile, mostly with its eager backend, which traces alike and builds no C++."""

import os
import subprocess
import sys

import pytest
import torch
from invented_runs import invented
from torch import nn

import benchlib
from benchlib import Workload, grid
from benchlib.report.columns import title_of
from benchlib.results.case_results import case_results


class WithLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2)

    def forward(self, x):
        return self.lstm(x.sin())[0].cos()


def traced(function):
    return torch.compile(function, backend="eager", dynamic=False)


@pytest.mark.slow
def test_twelve_shapes_each_get_a_graph_in_cases_of_their_own(measure):
    def setup(n):
        function, x = traced(lambda x: x + 1), torch.ones(n)
        return lambda: function(x)

    table = measure(setup, grid(n=range(2, 14)), rounds=1).table()
    assert table[["graphs", "graph_breaks"]].values.tolist() == [[1, 0]] * 12


def test_breaks_limits_and_missing_graphs_are_reported(measure):
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    def setup(kind):
        x = torch.ones(2, 2)
        function, inputs = {
            "break": (broken, [x]),
            "shapes": (lambda x: x + 1, [torch.ones(n) for n in range(2, 14)]),
            "sparse": (lambda x: x * 2, [x.to_sparse()]),
            "lstm": (WithLstm(), [x]),
        }[kind]
        function = traced(function)
        return lambda: [function(x) for x in inputs]

    table = measure(setup, grid(kind=["break", "shapes", "sparse", "lstm"]), rounds=1).table()
    split, shapes, sparse, lstm = table.to_dict("records")
    assert (split["graphs"], split["graph_breaks"]) == (2, 1)
    assert shapes["graphs"] == 8
    assert "recompile limit" in shapes["warnings"]
    # Which it is depends on torch's version; it is never a time with no graph behind it.
    assert "no graph" in lstm["reason"] or lstm["graph_breaks"] > 0
    assert "no graph" in sparse["reason"] or sparse["graphs"] > 0


def test_a_compiled_function_can_be_compared():
    def function(x):
        return x.sin() + 1

    result = benchlib.compare(
        function,
        torch.compile(function, backend="eager", fullgraph=True),
        lambda: torch.ones(3),
        rounds=1,
        seconds=0.01,
    )
    assert result.run.table().graphs.fillna(0).tolist() == [0, 1]


@pytest.mark.slow
def test_without_a_compiler_the_row_is_unsupported(measure):
    def setup():
        function = torch.compile(lambda x: x.sin() + 1)
        torch._inductor.config.cpp.cxx = ("no-such-compiler",)
        return lambda: function(torch.ones(3))

    row = measure(setup, cold_compile=True).table().iloc[0]
    assert (row.status, "C++ compiler" in row.reason) == ("unsupported", True)


def test_each_case_starts_with_its_own_empty_cache(measure):
    def setup(n):
        found = {"cache": os.environ["TORCHINDUCTOR_CACHE_DIR"], "headers": os.environ["TMPDIR"]}
        return Workload(int, details=lambda: found)

    table = measure(setup, grid(n=[1, 2]), cold_compile=True).table()
    assert table.cache.nunique() == table.headers.nunique() == 2


@pytest.mark.parametrize(("baseline", "calls"), [(None, 10), ("quick", None)])
def test_the_calls_that_repay_compiling(baseline, calls):
    times = {"slow": [4.0] * 3, "quick": [0.5] * 3, "compiled": [1.0] * 3}
    run = invented(grid(v=times.keys()), times.values(), compare="v", seconds=[None, None, 29.0])
    assert case_results(run.manifest, run.history, baseline)[2].break_even_calls == calls


def test_the_calls_that_repay_compiling_name_the_baseline_and_allow_for_its_own_compiling():
    run = invented(
        grid(v=["old", "new"]), [[4.0] * 3, [1.0] * 3], compare="v", seconds=[20.0, 29.0]
    )
    assert run.table().break_even_calls[1] == 3
    assert title_of("break_even_calls", run) == "calls to break even with old"


@pytest.mark.slow
def test_a_helper_from_a_script_can_be_traced_through():
    script = (
        "import benchlib, torch\n"
        "def helper(x): return torch.sin(x)\n"
        "def setup():\n"
        "    def function(x): return helper(x) + 1\n"
        "    model = torch.nn.Sequential(torch.nn.Identity())\n"
        "    model[0].forward = function\n"
        "    compiled = torch.compile(model, backend='eager', fullgraph=True)\n"
        "    return lambda: compiled(torch.ones(2))\n"
        "print(repr(benchlib.measure(setup, rounds=1, seconds=0.01)))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "<Run: 1 ok>\n", done.stderr


def test_each_kind_of_graph_break_counts(measure):
    def function(x):
        x = x + 1 if x.sum() > 0 else x - 1
        torch._dynamo.graph_break()
        return x * 2

    def setup():
        compiled = traced(function)
        return lambda: compiled(torch.ones(2))

    assert measure(setup, rounds=1).table().graph_breaks[0] == 2


@pytest.mark.slow
def test_code_that_the_caller_has_compiled_is_not_compiled_again_and_spoils_no_other(tmp_path):
    def backend(graph, inputs):
        with (tmp_path / "graphs").open("a") as file:
            file.write(".")
        return graph

    def plain():
        return x.T.contiguous()

    x = torch.ones(600, 600)
    (compiled := torch.compile(lambda: x.T.contiguous(), backend=backend))()
    options = {"rounds": 2, "seconds": 0.01, "explain": True, "threads": torch.get_num_threads()}
    run = benchlib.compare(compiled, plain, **options).run
    assert (tmp_path / "graphs").read_text() == "."
    (profiles, *_) = run.history.profiles(1)
    assert any("test_compiling.py" in part.line for part in profiles[1].parts)
