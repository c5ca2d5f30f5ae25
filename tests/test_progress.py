import time

from benchlib import progress
from benchlib.progress import Progress


def test_the_first_draw_shows_a_stage_that_has_only_just_begun(monkeypatch, capsys):
    monkeypatch.setenv(progress.OUTLET_VARIABLE, "terminal")
    monkeypatch.setattr(progress, "_DELAY_S", 0.1)
    monkeypatch.setattr(progress, "_REDRAW_S", 1000)  # no later draw can make up for it
    shown, deadline = "", time.monotonic() + 20
    with Progress() as bar:
        bar.begin("Checking", 2)
        while "Checking" not in shown and time.monotonic() < deadline:
            time.sleep(0.01)
            shown += capsys.readouterr().err
        assert "Checking" in shown

        bar.begin("Timing", 2)
        assert "Timing" in capsys.readouterr().err
    assert capsys.readouterr().err.isspace()  # the line is erased


def test_quick_work_shows_nothing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY_S", 1000)
    with Progress() as bar:
        bar.begin("Checking", 2)
        bar.advance()
    assert capsys.readouterr().err == ""


def test_a_log_gets_one_whole_line_for_many_draws(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY_S", 0.001)
    monkeypatch.setattr(progress, "_REDRAW_S", 0.001)
    draws = []
    with Progress() as bar:
        bar.report(lambda: draws.append(1) or "")
        while len(draws) < 20:
            time.sleep(0.01)
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1 and "\r" not in shown
