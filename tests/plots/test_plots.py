"""What each plot draws, for invented runs whose figures are known."""

import io
import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from invented_runs import invented
from matplotlib.colors import to_hex
from matplotlib.text import Text

from benchlib import InputError, grid, plots
from benchlib.plots import figure as figure_module
from benchlib.report.sections import NARROW_IMAGE
from benchlib.studies.calibration.plots import planted
from benchlib.studies.compare.plots import by_source, history
from benchlib.studies.model.plots import shares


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
    run = invented(grid(n=["a", "b"]), [[1, 1], [2, 6]], phases={"forward": 0.25, "backward": 0.75})
    figure = plots.phases(run)
    (panel,), table = figure.axes, run.table()
    forward, backward, errors = panel.containers
    assert [bar.get_width() for bar in forward] == pytest.approx([0.25, 1])
    assert [bar.get_x() + bar.get_width() for bar in backward] == pytest.approx([1, 4])
    assert whiskers(errors)[:, :, 0] == pytest.approx(table[["low_s", "high_s"]].to_numpy())
    assert texts(panel.get_yticklabels()) == ["a", "b"]
    assert texts(panel.texts) == ["1.00 s", "4.00 s"]
    assert legend(figure) == ["forward", "backward"]
    assert panel.get_xlim()[0] == 0 and 4 < panel.get_xlim()[1] < 8 < table.high_s.max()
    assert panel.xaxis.get_major_formatter()(0.002, 0) == "2 ms"


def test_memory_stacks_the_peak_on_what_is_held_in_a_panel_for_each_value():
    sizes = {"held_bytes": [2**20, 2**31], "peak_bytes": [3 * 2**20, 2**30]}
    small, large = plots.memory(invented(grid(n=[1, 2]), [[1], [1]], **sizes), by="n").axes
    assert [(bar.get_x(), bar.get_width()) for bar in small.patches] == [(0, 1), (1, 3)]
    assert (small.get_title("left"), small.get_xlabel()) == ("n = 1", "MiB")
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
    run = invented(grid(v=["old", "wins", "wavers"]), [[4, 4], [1, 1], [2, 6]], compare="v")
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
    # That interval spans decades, and must not flatten the rest.
    assert wavers.speedup_low < 0.5 < panel.get_xlim()[0] < 1 < 4 < panel.get_xlim()[1] < 8


def test_the_heat_map_marks_every_kind_of_cell():
    ratios = {"wins": [3, 3], "ties": [1, 1], "wavers": [0.5, 2], "fails": []}
    cases = grid(function=list(ratios), n=10**6, library=["old", "new"])
    times = [side for old in ratios.values() for side in (old or [1, 1], [1] * len(old))]
    figure = plots.heat_map(invented(cases, times, compare="library"), "function", "n")
    panel = figure.axes[0]
    assert texts(panel.texts[:4]) == ["3.0", "=", "1.2?", "×"]
    assert len({(cell.get_facecolor(), cell.get_hatch()) for cell in panel.patches}) == 4
    assert texts(panel.get_yticklabels()) == list(ratios)
    assert texts(panel.get_xticklabels()) == ["n = 1,000,000"]
    assert figure.get_suptitle() == "Speed-up of new over old"


def test_samples_are_relative_to_their_estimate_with_a_colour_for_each_round():
    (panel,) = plots.samples(invented(grid(n=["a"]), [[1, 3]])).axes
    first, second, unity = panel.lines
    assert [line.get_xdata()[0] for line in (first, second, unity)] == pytest.approx([0.5, 1.5, 1])
    assert first.get_color() != second.get_color()


def test_samples_of_a_large_grid_are_those_of_the_widest_intervals():
    figure = plots.samples(invented(grid(n=range(50)), [[1, 1 + n] for n in range(50)]))
    assert texts(figure.axes[0].get_yticklabels()) == [f"n = {n}" for n in range(10, 50)]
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
    common = {"load": "idle", "workload": "compute", "percent": 5}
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


def test_a_variant_keeps_its_colour_whichever_others_a_plot_shows():
    cases = grid(n=[1, 2], v=["a", "b", "c"])
    run = invented(cases, [[1, 1]] * 6, compare="v", flops=[1e9] * 6, bytes=[1e7] * 6)
    figures = [plots.speedups(run), plots.scaling(run, "n", where={"v": ["b", "c"]})]
    figures += [plots.speedups(run, where={"v": ["a", "c"]}), plots.roofline(run, "v")]
    keys = [dict(zip(legend(f), f.legends[0].legend_handles, strict=True)) for f in figures]
    colours = {to_hex(np.ravel(key["c"].get_color())[:3]) for key in keys}
    assert len(colours) == 1 and to_hex(keys[0]["b"].get_color()) not in colours
    assert figures[1].get_suptitle().startswith("Time against n")


LONG = "a_rather_long_name_of_a_variant, with options=(1, 2, 3)"


@pytest.mark.parametrize("width", [3.4, 10.5])
@pytest.mark.parametrize("draw", RUN_PLOTS)
def test_all_text_stays_within_the_figure_at_a_readable_size(draw, width):
    cases = grid(n=[1, 1000, 10**6], v=[LONG, "中文标签", f"{LONG} too"])
    sizes = dict.fromkeys(["flops", "bytes", "peak_bytes", "held_bytes"], (10**6,) * 9)
    run = invented(cases, [[1e-3 * k, 1.1e-3 * k] for k in range(1, 10)], compare="v", **sizes)
    figure = draw(run)._at_width(width)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # as when the layout collapses
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(io.BytesIO(), format="png")
        box = figure.get_tightbbox()
    assert box.x0 > -0.01 and box.x1 < width + 0.01
    assert min(text.get_fontsize() for text in figure.findobj(Text) if text.get_text()) >= 8
    assert all(panel.get_position().width * width > 1.2 for panel in figure.axes)


def test_chinese_labels_have_glyphs_or_are_left_to_the_browser(monkeypatch):
    run = invented(grid(v=["旧", "新"]), [[1, 1], [2, 2]], compare="v")
    if "Noto Sans CJK JP" in figure_module._fonts():
        assert "image/png" in plots.speedups(run)._repr_mimebundle_()[0]
    monkeypatch.setattr(figure_module, "_fonts", lambda: ["DejaVu Sans"])
    assert ">新<" in plots.speedups(run)._repr_mimebundle_()[0]["image/svg+xml"]


def test_a_figure_is_saved_at_a_columns_width(tmp_path):
    figure = plots.phases(invented(grid(n=["旧", "b"]), [[1, 1], [2, 2]]))
    figure.save(tmp_path / "f.PDF")
    figure.save(tmp_path / "f.svg", width=5)
    assert b"/MediaBox [ 0 0 244.8 " in (tmp_path / "f.PDF").read_bytes()
    assert 'width="360pt"' in (tmp_path / "f.svg").read_text(encoding="utf-8")
    for name, width, words in (
        ("f.doc", 3, "pdf"),
        ("f.pdf", 85, "inches"),
        ("a/f.pdf", 3, "write"),
    ):
        with pytest.raises(InputError, match=words):
            figure.save(tmp_path / name, width)


def test_a_figure_that_the_user_has_edited_gets_no_narrow_form_without_the_edit():
    figure = plots.phases(invented(grid(n=[1]), [[1, 1]]))
    assert all(NARROW_IMAGE in figure._repr_mimebundle_()[0] for _ in range(2))
    figure.axes[0].set_xlabel("mine")
    assert not any(NARROW_IMAGE in figure._repr_mimebundle_()[0] for _ in range(2))


def test_a_plot_of_very_many_cases_says_what_it_leaves_out():
    run = invented(grid(x=range(30), y=range(40), v=["a", "b"]), [[1]] * 2400, compare="v")
    assert "48 largest of 2,400" in plots.phases(run).get_suptitle()
    assert "48 largest changes of 1,200" in plots.speedups(run).get_suptitle().replace("\n", " ")
    assert "of 1,200 cases" in plots.heat_map(run, "x", "y").get_suptitle()


def test_a_variant_without_a_time_is_named_in_the_title():
    run = invented(grid(v=["a", "b", "c"]), [[2, 2], [1, 1], []], compare="v")
    for figure in (plots.speedups(run), plots.phases(run)):
        assert "c (mismatch)" in " ".join(figure.get_suptitle().split())


def test_an_interval_that_runs_off_the_axis_ends_in_an_arrow():
    run = invented(grid(v=["a", "b", "c"]), [[2, 2, 2], [1, 1.01, 1], [0.01, 9, 1]], compare="v")
    (panel,) = plots.speedups(run).axes
    arrows = [each for each in panel.collections if not each.get_clip_on()]
    assert [each.get_offsets()[0][0] for each in arrows] == pytest.approx(panel.get_xlim())


def test_the_baseline_is_named_although_where_leaves_it_out():
    run = invented(grid(n=[1, 2], v=list("abc")), [[2, 2], [1, 1], [4, 4]] * 2, compare="v")
    assert plots.speedups(run, where={"v": "b"}).get_suptitle().startswith("Speed-up over a,")
    assert plots.heat_map(run, "v", "n", {"v": "b"}).get_suptitle() == "Speed-up of b over a"


def test_where_takes_a_tuple_of_values():
    run = invented(grid(n=[1, 2, 3]), [[1, 1]] * 3)
    (panel,) = plots.scaling(run, "n", where={"n": (1, 3)}).axes
    assert points(panel.lines[0])[:, 0].tolist() == [1, 3]


def test_an_axis_may_be_called_name_or_x():
    run = invented(grid(name=["p", "q"], v=["a", "b"]), [[2, 2], [1, 1]] * 2, compare="v")
    assert [panel.get_title("left") for panel in plots.speedups(run, by="name").axes] == ["p", "q"]
    run = invented(grid(x=["p", "q"]), [[1, 1]] * 2, flops=[1e9] * 2, bytes=[1e6] * 2)
    for draw in (plots.roofline, plots.bandwidth):
        assert legend(draw(run, colour="x"))[:2] == ["p", "q"]


def test_the_heat_map_does_not_call_a_withheld_speedup_a_failure():
    cases = grid(n=[1], v=["a", "b"])
    run = invented(cases, [[2, 2], [1, 1]], compare="v", is_undecided=[False, True])
    figure = plots.heat_map(run, "v", "n")
    assert legend(figure) == ["? no clear difference"] and "?" in texts(figure.axes[0].texts)


@pytest.mark.parametrize("column", ["median_s", "p95_s"])
def test_scaling_promises_no_intervals_for_a_column_that_has_none(column):
    run = invented(grid(n=[1, 2]), [[1, 2]] * 2, details=[{"p95_s": 3.0}] * 2)
    assert "intervals" not in plots.scaling(run, "n", column).get_suptitle()


def test_scaling_leaves_out_the_cases_that_lack_its_axis():
    cases = [*grid(n=[1, 2], v=["a", "b"]), *grid(v=["a", "b"])]
    run = invented(cases, [[2, 2], [1, 1]] * 3, compare="v")
    (panel,) = plots.scaling(run, "n").axes
    assert points(panel.lines[0]).tolist() == [[1, 2], [2, 2]]


def test_the_largest_cases_by_memory_are_those_with_the_longest_bars():
    memory = {"peak_bytes": [2] * 49 + [1], "held_bytes": [0] * 49 + [2**20]}
    (panel,) = plots.memory(invented(grid(n=range(50)), [[1, 1]] * 50, **memory)).axes
    assert texts(panel.get_yticklabels())[-1] == "n = 49"
