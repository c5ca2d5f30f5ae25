"""Notes, for runs whose figures are known."""

import itertools

import pytest
from invented_runs import by_turns

from benchlib.report import summary


def notes(old, new, **options):
    return by_turns(itertools.repeat(old), itertools.repeat(new), **options).results[1].notes


@pytest.mark.parametrize(("faults", "kinds"), [((1026, 0), ["page faults"]), ((1026, 1026), [])])
def test_a_difference_that_page_faults_explain_is_named(faults, kinds):
    found = notes(1.2, 0.2, faults=faults)
    assert [note.kind for note in found] == kinds
    assert all("The baseline has 1,026 page faults in each call" in note.text for note in found)


@pytest.mark.parametrize(
    ("slower", "faster", "words"),
    [
        ({"active_threads": 1}, {"active_threads": 2}, "works on 2 threads, not 1"),
        ({"records_gradients": True}, {}, "Only the slower side records gradients"),
    ],
)
def test_unequal_terms_are_named_only_if_they_favour_the_faster_side(slower, faster, words):
    assert words in notes(2, 1, pilots=(slower, faster))[0].text
    assert not notes(2, 1, pilots=(faster, slower))


def test_a_precision_that_was_missed_is_given_with_what_was_reached():
    (note,) = notes(2, 1, precision=0.0005)
    assert "wider than the precision of 0.05%: it reached ±0.1" in note.text
    assert "stops after 60 s" in note.text
    assert not notes(2, 1, precision=0.01)


def test_a_report_gathers_notes_by_their_kind_whatever_their_words():
    pilots = [{"unchecked": ["the handle"]}, {"unchecked": ["a lock"]}]
    (line,) = summary.warnings(by_turns(itertools.repeat(1), itertools.repeat(1), pilots=pilots))
    assert line.endswith(
        "which it can't compare. This applies to “v = 0”, and with other figures to “v = 1”."
    )


def test_more_rounds_are_not_advised_if_waiting_for_a_core_limits_the_precision():
    found = notes(2, (1, 0.05), precision=0.01)
    (text,) = (note.text for note in found if note.kind == "imprecise")
    assert "More rounds can't narrow it" in text and "waiting for a core" in text


def test_a_baseline_that_has_a_time_is_not_said_to_have_no_result():
    (note,) = notes(2, 1, pilots=({}, {"reference": 1}))
    assert "not checked against the baseline" in note.text
