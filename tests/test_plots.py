"""What each plot draws, for invented runs whose figures are known."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

from benchlib import InputError, Run, grid, plots
from benchlib.calibration.plots import planted
from benchlib.own_model.plots import shares
from benchlib.side_by_side.plots import by_source, history
from benchlib.timing.spec.records import Ceilings, Pilot, Round, Trial
from benchlib.timing.store import History

MACHINE = Ceilings(
    threads=1,
    call_s=1e-6,
    flops_per_s={"float32": 1e11},
    kernels={"float32": "mm"},
    bytes_per_s=[(2**12, 4e10), (2**20, 1e10)],
)


def invented(cases, times, compare=None, phases=None, **pilots):
    """`times` has each case's time in each round; a case with none is a mismatch."""
    records = History()
    records.add(MACHINE)
    for case, rounds in enumerate(times):
        fields = {name: values[case] for name, values in pilots.items()}
        records.add(Pilot(case=case, reference=0, status="ok" if rounds else "mismatch", **fields))
        for number, time in enumerate(rounds):
            parts = {name: [share * time] for name, share in (phases or {}).items()}
            trial = Trial(case=case, loops=1, seconds=[time], turns=[0], phases=parts)
            records.add(Round(number=number, trials=[trial]))
    settings = {"compare": compare, "check": True, "threads": 1}
    cases = [{"benchmark": "b"} | case for case in cases]
    return Run({"cases": cases, "settings": settings, "warnings": []}, records, None)


def texts(artists):
    return [artist.get_text() for artist in artists]


def legend(figure):
    return texts(figure.legends[0].get_texts())


def whiskers(container):
    """The two ends of each error bar, as [[x, y], [x, y]]."""
    return np.array(container.lines[2][0].get_segments())


def points(line):
    return np.column_stack(line.get_data()).astype(float)


def test_phases_stack_to_the_time_and_carry_its_interval():
    run = invented(grid(n=["a", "b"]), [[1, 1], [2, 8]], phases={"forward": 0.25, "backward": 0.75})
    figure = plots.phases(run)
    (panel,), table = figure.axes, run.table()
    forward, backward, errors = panel.containers
    assert [bar.get_width() for bar in forward] == pytest.approx([0.25, 1])
    assert [bar.get_x() + bar.get_width() for bar in backward] == pytest.approx([1, 4])
    assert whiskers(errors)[:, :, 0] == pytest.approx(table[["low_s", "high_s"]].to_numpy())
    assert texts(panel.get_yticklabels()) == ["a", "b"]
    assert texts(panel.texts) == ["1.00 s", "4.00 s"]
    assert legend(figure) == ["forward", "backward"]
    assert panel.get_xlim()[0] == 0 and panel.get_xlim()[1] > table.high_s.max()
    assert panel.xaxis.get_major_formatter()(0.002, 0) == "2 ms"


def test_memory_stacks_the_peak_on_what_is_held_in_a_panel_for_each_value():
    sizes = {"held_bytes": [2**20, 2**31], "peak_bytes": [3 * 2**20, 2**30]}
    small, large = plots.memory(invented(grid(n=[1, 2]), [[1], [1]], **sizes), by="n").axes
    assert [(bar.get_x(), bar.get_width()) for bar in small.patches] == [(0, 1), (1, 3)]
    assert (small.get_title("left"), small.get_xlabel()) == ("n 1", "MiB")
    assert (large.get_xlabel(), texts(large.texts)) == ("GiB", ["3.00 GiB"])


def test_scaling_draws_a_sorted_line_for_each_series_with_the_rates_interval():
    cases = grid(kind=["a", "b"], n=[100, 1])
    run = invented(cases, [[1, 1.1], [1, 1], [2, 2], [2, 2]], items=[100, 1, 100, 1])
    figure = plots.scaling(run, "n", "items_per_s", title="Rate")
    (panel,), first = figure.axes, run.table().iloc[0]
    a, b = panel.containers
    assert points(b.lines[0]) == pytest.approx(np.array([[1, 0.5], [100, 50]]))
    assert whiskers(a)[1, :, 1] == pytest.approx([100 / first.high_s, 100 / first.low_s])
    assert (panel.get_xscale(), panel.get_yscale()) == ("log", "log")
    assert (panel.get_xlabel(), panel.get_ylabel(), legend(figure)) == ("n", "Rate", ["a", "b"])
    assert texts(panel.get_xticklabels()) == ["1", "100"]


def test_scaling_starts_a_narrow_range_at_zero_and_can_leave_out_lone_points():
    run = invented([{"k": "a", "n": 1}, {"k": "a", "n": 2}, {"k": "b", "n": 1}], [[1], [2], [3]])
    (panel,) = plots.scaling(run, "n", lone_points=False).axes
    assert (panel.get_yscale(), panel.get_ylim()[0], len(panel.containers)) == ("linear", 0, 1)
    with pytest.raises(InputError, match="no column 'nn'"):
        plots.scaling(run, "nn")


def test_speedups_are_hollow_unless_they_are_clear():
    run = invented(grid(v=["old", "wins", "wavers"]), [[4, 4], [1, 1], [2, 8]], compare="v")
    figure = plots.speedups(run)
    (panel,), wavers = figure.axes, run.table().iloc[2]
    markers = [line for line in panel.lines if len(line.get_xdata()) == 1]
    assert [line.get_xdata()[0] for line in markers] == pytest.approx([4, 1])
    assert [line.get_markerfacecolor() == "white" for line in markers] == [False, True]
    spans = [list(line.get_xdata()) for line in panel.lines]
    assert [wavers.speedup_low, wavers.speedup_high] in spans
    assert texts(panel.get_yticklabels()) == ["wins", "wavers"]
    assert figure.get_suptitle().startswith("Speed-up over old")
    assert panel.get_xscale() == "log"
    assert panel.get_xlim()[0] < wavers.speedup_low < wavers.speedup_high < panel.get_xlim()[1]


def test_the_heat_map_marks_every_kind_of_cell():
    ratios = {"wins": [3, 3], "ties": [1, 1], "wavers": [0.5, 2], "fails": []}
    cases = grid(function=list(ratios), n=10**6, library=["old", "new"])
    times = [side for old in ratios.values() for side in (old or [1, 1], [1] * len(old))]
    figure = plots.heat_map(invented(cases, times, compare="library"), "function", "n")
    panel = figure.axes[0]
    assert texts(panel.texts[:4]) == ["3.0", "=", "1.0?", "×"]
    assert len({(cell.get_facecolor(), cell.get_hatch()) for cell in panel.patches}) == 4
    assert texts(panel.get_yticklabels()) == list(ratios)
    assert texts(panel.get_xticklabels()) == ["1 M"]
    assert figure.get_suptitle() == "Speed-up of new over old"


def test_samples_are_relative_to_their_estimate_with_a_colour_for_each_round():
    (panel,) = plots.samples(invented(grid(n=["a"]), [[1, 4]])).axes
    first, second, unity = panel.lines
    assert [line.get_xdata()[0] for line in (first, second, unity)] == pytest.approx([0.5, 2, 1])
    assert first.get_color() != second.get_color()


def test_samples_of_a_large_grid_are_those_of_the_widest_intervals():
    figure = plots.samples(invented(grid(n=range(50)), [[1, 1 + n] for n in range(50)]))
    assert texts(figure.axes[0].get_yticklabels()) == [f"n {n}" for n in range(10, 50)]
    assert "40 cases of 50" in figure.get_suptitle()


def test_the_roofline_puts_a_case_under_both_limits():
    figure = plots.roofline(invented(grid(n=[1]), [[0.1]], flops=[1e9], bytes=[1e7]))
    (panel,) = figure.axes
    assert points(panel.containers[0].lines[0]) == pytest.approx(np.array([[100, 1e10]]))
    assert points(panel.lines[-1]) == pytest.approx(np.array([[5, 5e10], [10, 1e11], [200, 1e11]]))
    assert legend(figure) == ["limit: 100 GFLOP/s in float32"]
    assert (panel.get_xscale(), panel.get_yscale()) == ("log", "log")


def test_bandwidth_counts_traffic_in_place_of_bytes():
    run = invented(grid(n=[1, 2]), [[1e-3], [1e-3]], bytes=[4096, 4096], traffic=[None, 2**20])
    (panel,) = plots.bandwidth(run).axes
    expected = np.array([[4096, 4096e3], [2**20, 2**20 * 1e3]])
    assert points(panel.containers[0].lines[0]) == pytest.approx(expected)
    assert points(panel.lines[-1]).tolist() == [[4096, 4e10], [2**20, 1e10]]
    assert panel.xaxis.get_major_formatter()(2**20, 0) == "1 MiB"


def test_a_matrix_shows_its_non_zeros_in_their_places():
    (panel,) = plots.matrices({"m": torch.tensor([[0, 0, 5.0], [7, 0, 0]])}).axes
    assert (~panel.images[0].get_array().mask).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert panel.get_title() == "m\n2×3, 2 non-zeros"
    assert (panel.get_xlim(), panel.get_ylim()) == ((0, 3), (2, 0))


def test_shares_sum_up_what_does_not_fit():
    table = pd.DataFrame({"module": list("abcdefghijklmn"), "own_s": 1.0, "share": 1 / 14})
    (panel,) = shares(table, table[:0]).axes
    assert [bar.get_width() for bar in panel.patches] == [1] * 12 + [2]
    assert texts(panel.get_yticklabels())[-2:] == ["l", "2 others"]
    assert (texts(panel.texts)[-2:], panel.get_title("left")) == (["7%", "14%"], "By module")


def test_a_planted_slowdown_is_crossed_out_where_its_interval_misses():
    common = {"load": "idle", "workload": "w", "percent": 5}
    answers = pd.DataFrame({"ratio": [1.05, 1.2], "low": [1, 1.1], "high": [1.1, 1.3]} | common)
    (panel,) = planted(answers).axes
    markers = {line.get_marker(): line.get_ydata()[0] for line in panel.lines[1::2]}
    assert markers == pytest.approx({".": 0.05, "x": 0.2})
    assert panel.collections[0].get_segments()[0][:, 1].tolist() == [0.05, 0.05]
    assert texts(panel.get_xticklabels()) == ["5%"]


@pytest.fixture
def times():
    totals = np.array([3.0, 1, 2])
    columns = {"case": "c", "source": ["c", "a", "b"], "created": ["3", "1", "2"]}
    columns |= {"total_s": totals, "low_s": totals - 0.5, "high_s": totals + 0.5}
    return pd.DataFrame(columns | {"forward_s": math.nan, "backward_s": math.nan})


def test_each_source_has_a_row_with_its_interval(times):
    (panel,) = by_source(times).axes
    assert whiskers(panel.containers[0])[:, :, 0].tolist() == [[2.5, 3.5], [0.5, 1.5], [1.5, 2.5]]
    assert texts(panel.get_yticklabels()) == ["c", "a", "b"]
    assert panel.get_xlim()[0] == 0


def test_a_history_is_in_order_of_time_and_needs_three_runs(times):
    (panel,) = history(times).axes
    assert points(panel.containers[0].lines[0]).tolist() == [[0, 1], [1, 2], [2, 3]]
    assert texts(panel.get_xticklabels()) == ["a", "b", "c"]
    assert history(times[:2]) is None


RUN_PLOTS = [plots.phases, plots.memory, plots.samples, plots.speedups, plots.bandwidth]
RUN_PLOTS += [
    plots.roofline,
    lambda r: plots.scaling(r, "n"),
    lambda r: plots.heat_map(r, "v", "n"),
]


@pytest.mark.parametrize("draw", RUN_PLOTS)
def test_a_run_without_times_has_no_plot(draw):
    assert draw(invented(grid(v=["a"], n=1), [[]])) is None


@pytest.mark.parametrize(
    "draw", [*RUN_PLOTS[:4], lambda r: plots.bandwidth(r, "v"), *RUN_PLOTS[6:]]
)
def test_a_label_is_neither_read_as_mathematics_nor_hidden(draw):
    cases = grid(v=["old", r"$\bad{$", "_b"], n=1)
    sizes = dict.fromkeys(["bytes", "peak_bytes", "held_bytes"], (1, 1, 1))
    figure = draw(invented(cases, [[1, 1]] * 3, compare="v", **sizes))
    data, _ = figure._repr_mimebundle_()  # bad mathematics would raise here
    shown = texts(figure.axes[0].get_yticklabels()) + (legend(figure) if figure.legends else [])
    assert {r"\$\bad{\$", " _b"} <= set(shown)
    assert data["text/plain"] == figure.get_suptitle()
