"""`explain=True`. The planted causes are large, so that no test depends on the machine's speed."""

import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import benchlib
from benchlib import InputError, grid, notebook, plots
from benchlib.calls.stopwatch import Stopwatch
from benchlib.machine.devices import open_device
from benchlib.notebook.magic import compare_cell
from benchlib.profiling.events import BACKWARD, split_into_calls
from benchlib.profiling.recorder import ProfileRecorder
from benchlib.report.explanation import sentence
from benchlib.results.explanation import explain
from benchlib.results.records import OUTSIDE_OPERATORS, CallProfile, ProfilePart
from benchlib.results.row import CaseResult
from benchlib.studies import model as own_model
from benchlib.studies.model import profiling

pytestmark = pytest.mark.both_places

QUICK = {"rounds": 6, "seconds": 0.03, "threads": 1, "explain": True}


class Block(nn.Module):
    def __init__(self, cause):
        super().__init__()
        self.cause = cause

    def forward(self, x):
        if self.cause == "copy":
            x.expand(200, -1, -1).contiguous()
        if self.cause == "python":
            time.sleep(0.01)
        return x.neg()


def network(cause):
    model, x = nn.Sequential(nn.ReLU(), nn.Sequential(Block(cause))), torch.ones(1, 100, 100)
    return lambda: model(x)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explained") / "run"
    cases = grid(cause=["none", "copy", "python"])
    benchlib.measure(network, cases, compare="cause", out=folder, **QUICK)
    return benchlib.load(folder)


@pytest.mark.slow
def test_the_first_row_names_the_operator_its_line_and_its_module(run):
    copy, python = (rows.iloc[0] for _, rows in run.explanation().groupby("cause"))
    assert (copy.operator, copy.baseline_calls, copy.candidate_calls) == ("aten::copy_", 0, 1)
    assert copy.blamed and copy.difference_low_s < copy.difference_s < copy.difference_high_s
    assert copy["where"].startswith("test_explanation.py:")
    assert "contiguous(), in 1.0 (Block), through aten::contiguous" in copy["where"]
    assert python.operator == OUTSIDE_OPERATORS
    assert "time.sleep(0.01), in 1.0 (Block)" in python["where"]


def test_the_rows_add_up_and_reports_show_them(run):
    rows = run.explanation().query("cause == 'python'")
    assert rows.difference_s.sum() == pytest.approx(rows.candidate_s.sum() - rows.baseline_s.sum())
    assert rows.difference_s.sum() >= 0.009
    assert "whole call's time changes by +" in rows.attrs["sentences"][1]
    assert "Why copy is slower: aten::copy_ changes by +" in repr(notebook.findings(run, []))
    assert len(plots.waterfall(run).axes) == 2
    assert run._repr_html_().count("<img") == 2
    with pytest.raises(AssertionError, match=r"copy is slower.* aten::copy_"):
        run.assert_no_slower("3%")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "note"),
    [
        ("(a.double() @ b.double()).float()", "Its dtype changes from float32 to float64."),
        (
            "(a.repeat(9, 1) @ b)[:200]",
            "Its shapes change from 200×200, 200×200 to 1800×200, 200×200.",
        ),
    ],
)
def test_changed_dtypes_and_shapes_are_named_in_the_magic(statement, note):
    names = {"a": torch.ones(200, 200), "b": torch.ones(200, 200)}
    result = compare_cell(
        "explain=True rounds=4 seconds=0.02 threads=1", f"a @ b\n{statement}", names
    )
    assert note in result.explanation().set_index("operator").note["aten::mm"]


def results(speedup, verdict, faults=(0, 0)):
    old = CaseResult(axes={}, status="ok", mean_s=0.01, page_faults=faults[0])
    return [
        old,
        CaseResult(
            **vars(old) | {"speedup": speedup, "verdict": verdict, "page_faults": faults[1]}
        ),
    ]


def profiles(**seconds):
    def profile(case, noise):
        parts = [ProfilePart(operator=k, own_s=v[case] + noise * case) for k, v in seconds.items()]
        return CallProfile(case=case, unprofiled_s=0.01, parts=parts)

    return [(profile(0, noise), profile(1, noise)) for noise in (-1e-5, 0, 1e-5)]


def test_nothing_is_blamed_unless_the_timed_rounds_differ_or_the_profiles_leave_no_doubt():
    small = profiles(a=(0.005, 0.0051))
    assert not any(c.blamed for c in explain(1, 0, small, results(0.99, "inconclusive")).changes)
    pairs = profiles(a=(0.005, 0.006), b=(0.005, 0.00505))
    assert explain(1, 0, pairs, results(0.95, "inconclusive")).changes[0].blamed
    assert not any(c.blamed for c in explain(1, 0, pairs, results(1, "same")).changes)
    found = explain(1, 0, pairs, results(1 / 1.1, "slower", faults=(0, 900)))
    assert [change.blamed for change in found.changes] == [True, False]
    assert (found.profiled_change, found.measured_change) == pytest.approx((0.105, 0.1))
    assert "900 page faults" in found.changes[0].note


@pytest.mark.parametrize(
    ("least", "ending"),
    [
        (1.02, "+10.0% under the profiler, and by +50.0% without it."),
        (1.3, "are rough. Without it, the whole call's time changes by +50.0%."),
    ],
)
def test_the_rows_are_rough_only_if_the_timings_noise_does_not_explain_the_gap(least, ending):
    both = results(1 / 1.5, "slower")
    both[1].speedup_low, both[1].speedup_high = 1 / 1.9, 1 / least
    assert sentence(explain(1, 0, profiles(a=(0.005, 0.006)), both)).endswith(ending)


def test_a_place_is_named_once():
    pairs = profiles(a=(0.005, 0.006), b=(0.001, 0.0015))
    for part in (part for pair in pairs for profile in pair for part in profile.parts):
        part.line, part.code = "net.py:3", "y = f(x)"
    text = sentence(explain(1, 0, pairs, results(0.8, "slower")))
    assert text.count("at net.py:3: y = f(x)") == text.count("in the same place") == 1


def test_a_short_calls_plain_time_is_not_that_of_the_first_call_after_waking():
    watch = Stopwatch(benchlib.Workload(torch.ones(1).neg), open_device("cpu"))
    recorder, times = ProfileRecorder(0, watch, on_gpu=False, is_compiled=False), []
    watch.call = lambda: ([times.pop() if times else 1e-6], None)
    for _ in range(4):
        times.append(1e-4)
        recorder.take_turn()
    assert recorder.finish(retaken=[]).unprofiled_s == 1e-6


def test_a_clear_change_comes_before_the_larger_noise_of_another_operator():
    pairs = profiles(large=(0.02, 0.02), small=(0.001, 0.0014))
    for (_, new), noise in zip(pairs, (0.004, -0.001, 0), strict=True):
        new.parts[0].own_s += noise
    small, large = explain(1, 0, pairs, results(0.95, "slower")).changes
    assert (small.operator, small.blamed, large.blamed) == ("small", True, False)
    assert large.difference_s > small.difference_s


@pytest.mark.slow
def test_a_failure_under_the_profiler_costs_no_time(measure):
    def setup(n):
        def call():
            1 / (not torch.autograd._profiler_enabled())

        return call

    run = measure(setup, grid(n=[1, 2]), compare="n", explain=True)
    assert run.table().speedup.notna().all()
    assert (
        run.explanation().attrs["sentences"][0].startswith("There is no explanation. ZeroDivision")
    )
    with pytest.raises(InputError, match="explain=True"):
        measure(setup, grid(n=[1, 2]), compare="n").explanation()


class Dawdle(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x + 0

    @staticmethod
    def backward(context, gradient):
        time.sleep(0.02)
        return gradient


class SlowBackward(nn.Module):
    def forward(self, x):
        return Dawdle.apply(x)


class Interrupted(nn.Module):
    """Stands for a burst of other work, which hits a layer in a third of the calls."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        time.sleep(0.06 * (self.calls % 3 == 0))
        return x


@pytest.mark.slow
def test_a_layer_is_charged_with_its_backward_and_a_burst_blames_none(tmp_path):
    def setup(folder):
        model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(SlowBackward(), Interrupted()))
        inputs = own_model.steps.Inputs((torch.ones(1, 4),), {}, 1)
        return own_model.profiled(
            own_model.workload(model, inputs, "training"), model, "cpu", folder
        )

    profile = profiling.take_profile(setup, {"out": tmp_path, "threads": 1})
    top = profile.modules.iloc[0]
    assert (top.module, top.type, top.calls) == ("1.0", "SlowBackward", 1)
    assert top.own_s >= 0.02
    assert profile.modules.share.sum() == pytest.approx(1)
    assert profiling.OUTSIDE in set(profile.modules.module)


def event(name, start, duration, thread=1, number=0, link=0, on_gpu=False):
    kind = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    values = {"name": name, "start_ns": start, "duration_ns": duration, "start_thread_id": thread}
    values |= {"correlation_id": number, "linked_correlation_id": link, "device_type": kind}
    values |= {"is_user_annotation": name == "range"}
    return SimpleNamespace(**{key: lambda value=value: value for key, value in values.items()})


def test_on_a_gpu_kernels_count_for_the_operators_that_launched_them_in_any_thread():
    events = [
        event("aten::fill_", 0, 5, number=9),  # a reset
        event("benchlib phase", 10, 1000, number=1),
        event("aten::linear", 20, 50, number=2),
        event("aten::addmm", 30, 30, number=3),
        event("cudaLaunchKernel", 40, 5, number=2, link=3),
        event(f"{BACKWARD}: AddmmBackward0", 50, 100, thread=2, number=4),
        event("aten::mm", 55, 10, thread=2, number=5),
        *(
            event("kernel", 500, ns, link=link, on_gpu=True)
            for link, ns in ((9, 1), (3, 7), (5, 9))
        ),
        event("range", 500, 99, link=3, on_gpu=True),
    ]
    (call,) = split_into_calls(events, 1, on_gpu=True)
    own = {o.name: round(o.own_s * 1e9) for o in call.operators.values()}
    assert own == {"aten::linear": 0, "aten::addmm": 7, BACKWARD: 0, "aten::mm": 9}
    assert call.operators["aten::mm", 0].parent.name == BACKWARD


@pytest.mark.slow
def test_without_variants_the_explanation_gives_each_cases_time_by_operator_and_line(measure):
    def setup(n):
        x = torch.randn(n, n)
        return lambda: (x @ x).relu()

    run = measure(setup, grid(n=[8, 64]), explain=True)
    rows = run.explanation()
    assert rows.groupby("n").share.sum().tolist() == pytest.approx([1, 1])
    products = rows[rows.operator == "aten::mm"]
    assert list(products.n) == [8, 64] and products["where"].str.contains("x @ x").all()
    assert "Of the time of n = 64" in str(run)


def test_an_operator_that_calls_its_own_overload_counts_once():
    def setup(sums):
        x = torch.ones(300, 300)
        return lambda: max(x.sum() for _ in range(sums))

    rows = benchlib.measure(setup, grid(sums=[1, 3]), compare="sums", **QUICK).explanation()
    (row,) = rows[rows.operator == "aten::sum"].itertuples()
    assert (row.baseline_calls, row.candidate_calls) == (1, 3)
