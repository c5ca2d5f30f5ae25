"""The sentences and tables of a report, for runs whose figures are known."""

import base64
import io
import re

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from invented_runs import invented

from benchlib import grid, notebook
from benchlib.report import summary, tables
from benchlib.sparse import crossover

TWICE = "(95% interval: 2.00x to 2.00x)"


def steady(*times):
    return [[time * wobble for wobble in (1, 1.001, 0.999)] for time in times]


def soup(section):
    return BeautifulSoup(section._repr_html_(), "html.parser")


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ((2, 1), f"b is 2.00x faster than a {TWICE}. It takes 1.00 s a call, against 2.00 s."),
        ((1, 2), f"a is 2.00x faster than b {TWICE}. It takes 1.00 s a call, against 2.00 s."),
        ((1, 1), "a takes 1.00 s a call, and the measurement can't tell it apart from b."),
        ((6, 3, 1), "c is the fastest, at 1.00 s a call. It is 6.00x faster than a (95% interval"),
        ((4, 1, 1), "b takes 1.00 s a call, and the measurement can't tell it apart from c. b is"),
    ],
)
def test_the_fastest_of_one_comparison(times, expected):
    run = invented(grid(v=list("abc")[: len(times)]), steady(*times), compare="v")
    (sentence,) = notebook.fastest(run)
    assert sentence.startswith(expected)


def test_a_lead_within_the_noise_is_no_win_and_a_mismatch_never_leads():
    run = invented(grid(v=list("abcd")), [[9, 9, 9], [1, 2, 1], [2, 1, 2], []], compare="v")
    assert notebook.fastest(run)[0].startswith("b takes 1.33 s a call, and the measurement")


def test_variants_that_tie_for_the_lead_everywhere_have_no_winner():
    run = invented(grid(n=[1, 2], v=list("abc")), steady(4, 1, 1) * 2, compare="v")
    assert notebook.fastest(run) == [
        "The best variant is faster than a in both comparisons. No single variant is clearly the "
        "fastest."
    ]


def test_where_the_winner_changes():
    cases = grid(kernel=["mv", "mm"], density=[0.5, 0.1, 0.04, 0.01], v=["dense", "csr"])
    times = steady(1, 5, 1, 1, 2, 1, 9, 1, *[1, 2] * 4)
    assert notebook.fastest(invented(cases, times, compare="v")) == [
        "dense is the fastest in 5 of the 8 comparisons and csr in 2. "
        "The other comparison has no clear winner.",
        "The winner changes with density (mv): csr wins from density 0.01 to density 0.04, and "
        "dense wins at density 0.5.",
        "With mv, density 0.5, dense is 5.00x faster than csr (95% interval: 5.00x to 5.00x): "
        "1.00 s against 5.00 s.",
        "With mv, density 0.01, csr is 9.00x faster than dense (95% interval: 9.00x to 9.00x): "
        "1.00 s against 9.00 s.",
    ]


def test_a_variant_that_only_fails_at_some_size_has_not_lost_there():
    times = [*steady(3, 1, 2), *steady(3), [], *steady(2)]
    run = invented(grid(n=[1, 2], v=list("abc")), times, compare="v")
    assert "winner changes" not in "".join(notebook.fastest(run))


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ((2, 1), f"b is 2.00x faster than a {TWICE}."),
        ((1, 1), "b is as fast as a, with a speed-up of 1.000x (95% interval: 1.000x to 1.000x)."),
        ((2, 1, 3, 1), "b is faster than a in both cases."),
        ((2, 1, 1, 3, 1, 1), "b is faster than a with n = 0, and slower with n = 1."),
    ],
)
def test_verdicts_read_well_for_one_case_and_for_several(times, expected):
    run = invented(grid(n=range(len(times) // 2), v=["a", "b"]), steady(*times), compare="v")
    assert repr(notebook.findings(run, notebook.verdicts(run, "b", "a"))).startswith(expected)


def test_a_case_beyond_the_limit_is_not_given_as_a_share_of_it():
    run = invented(grid(n=[1, 2]), steady(1, 1), flops=[5e10, 1.4e12], bytes=[1, 1])
    text = notebook.limits(run)
    assert "exceeds what was measured as this machine's peak FLOP rate" in text
    assert "1400%" not in text + notebook.table(run).markup


def test_times_that_vary_together_earn_no_warning_beside_a_sharp_speedup():
    together = invented(grid(v=["a", "b"]), [[2, 6, 4], [1, 3, 2]], compare="v").table()
    apart = invented(grid(v=["a", "b"]), [[2, 6, 4], [6, 2, 4]], compare="v").table()
    alone = invented(grid(v=["a"]), [[2, 6, 4]]).table()
    found = [["varies widely" in text for text in t.warnings] for t in (together, apart, alone)]
    assert found == [[False, False], [False, True], [True]]


def test_a_table_leads_with_the_result_and_says_constants_and_warnings_once():
    cases = grid(dtype="float32", n=[1, 2], v=["a·b", "c"])
    memory = {"peak_bytes": [2**20] * 4, "held_bytes": [2**21, 2**22] * 2}
    run = invented(
        cases, [*steady(2, 1, 2), []], compare="v", stored_warnings=[["Mind it."]] * 4, **memory
    )
    page = soup(notebook.table(run))
    main, whole = page.find_all("table")
    assert [th.text for th in main("th")] == ["case", "speed-up", "verdict", "time", "peak memory"]
    assert [td.text for td in main("tr")[2]("td")][::4] == ["n = 1, c ⚠ 1", "5.00 MiB"]
    assert main("tr")[4]("td")[1].text == "mismatch"
    assert "dtype = float32" in page.select_one(".benchlib-caption").text
    assert page.text.count("Mind it.") == 1
    assert whole.find_parent("details") and "added by a call" in whole.text
    saved = base64.b64decode(page.a["href"].partition(",")[2])
    assert saved.startswith(b"\xef\xbb\xbf") and "a·b" in saved.decode()
    assert "peak_memory_bytes" in saved.decode() and str(5 * 2**20) in saved.decode()


def test_rates_of_different_items_each_carry_their_name():
    run = invented(grid(n=[1, 2]), steady(1, 1), items=[5, 7], item_name=["tokens", "images"])
    cells = {td.span.text for td in soup(notebook.table(run))("td") if td.span}
    assert {"5 tokens/s", "7 images/s"} <= cells


def test_a_single_round_is_not_called_a_tie():
    run = invented(grid(v=["a", "b"]), [[9], [1]], compare="v")
    assert notebook.verdicts(run, "b", "a") == [
        "b is 9.00x as fast as a in a single round, which gives no interval."
    ]
    assert notebook.fastest(run)[0].startswith("A single round gives no interval")


def test_verdicts_say_where_a_variant_wins():
    cases = grid(n=[1, 2], f=["sum", "mean"], v=["a", "b"])
    run = invented(cases, steady(1, 2, 1, 3, 4, 1, 2, 1), "v")
    answer, gain, loss = notebook.verdicts(run, "b", "a")
    assert answer == (
        "b is faster than a in both cases with n = 2, and slower in both cases with n = 1."
    )
    assert '"n = 2, sum". There, b takes 1.00 s instead of 4.00 s, so it is 4.00x faster' in gain
    assert '"n = 1, mean". There, b takes 3.00 s instead of 1.00 s, so it is 3.00x slower' in loss


def test_a_rates_interval_and_a_slowdown_are_in_the_table_and_its_csv():
    run = invented(grid(v=["a", "b"]), [[1, 1.1, 1], [4, 4.4, 4]], compare="v", items=[100, 100])
    page, row = soup(notebook.table(run)), run.table().iloc[1]
    saved = pd.read_csv(io.BytesIO(base64.b64decode(page.a["href"].partition(",")[2]))).iloc[1]
    assert (saved.slowdown, saved.items_per_s_low) == pytest.approx((4, 100 / row.high_s))
    for figure in re.findall(r"[\d.]+", notebook.throughput(row, "items")):
        assert figure in page.text
    assert "4.00x" in page.text


def test_a_table_names_no_limit_that_is_far_away():
    run = invented(grid(n=[1, 2]), steady(1, 1), flops=[5e9, 9e10], bytes=[1, 1])
    assert tables.readable(run)["nearest limit"].tolist() == ["", "compute"]


def test_the_limits_that_a_finding_refers_to_are_in_a_table():
    run = invented(grid(n=[1]), steady(1), flops=[5e9], bytes=[1])
    shown = tables.as_text(tables.readable(None, summary.limits(run)))
    assert "reaches 5" in notebook.limits(run) and "100 GFLOP/s" in shown


def test_a_sparse_variant_is_named_with_those_that_tie_with_it():
    cases = grid(kernel="k", matrix="m", sparsity=0.9, variant=["torch dense", "csr", "coo", "bsr"])
    run = invented(cases, steady(4, 1, 1.001, 2), compare="variant")
    (sentence,) = crossover.findings(run, by="kernel", of="matrix")
    assert "csr is 4.00x faster" in sentence and sentence.endswith(
        "Another variant may be just as fast: coo."
    )


def test_sparse_is_not_said_to_lose_while_a_variant_may_win():
    variants = ["torch dense", "torch csr", "torch coo"]
    cases = grid(kernel="k", matrix="m", sparsity=0.9, variant=variants)
    times = [*steady(1, 1.1), [0.3, 1.6, 0.5]]
    run = invented(cases, times, compare="variant")
    assert run.table().verdict[1:].tolist() == ["slower", "inconclusive"]
    (sentence,) = crossover.findings(run, by="kernel", of="matrix")
    assert "unclear whether sparse wins" in sentence and "torch in COO format" in sentence


def test_a_run_without_axes_has_its_interval_in_the_table_and_names_for_its_rows():
    run = invented([{}], [[1, 1.1, 1]])
    assert "–" in soup(notebook.table(run)).td.small.text
    assert notebook.names(run, run.table()) == ["b"]


def test_a_number_stays_on_one_line_with_its_unit():
    run = invented(grid(n=[1]), steady(1), stored_warnings=[["It holds 3.00 MiB."]])
    sentence = "It takes 12.3 ms for 2 samples, at 1,200 images/s and 1.20 GFLOP/s."
    page = soup(notebook.findings(run, [sentence]))
    unbroken = [span.text for span in page.select("span[style*=nowrap]")]
    assert unbroken == ["12.3 ms", "1,200 images/s", "1.20 GFLOP/s", "3.00 MiB"]
    assert sentence in page.text
    assert soup(notebook.table(run)).select_one(".benchlib-notes span").text == "3.00 MiB"
