"""Says which variant is the fastest, which ones tie with it, and where the winner changes."""

import itertools
from collections import Counter, defaultdict

from benchlib import units
from benchlib.report import claims
from benchlib.report.passes import phase_changes
from benchlib.report.summary import case_name
from benchlib.results.by_size import times_by_size
from benchlib.results.leaders import Lead, find_leads
from benchlib.results.run_data import RunData

# The limit for the variants that a sentence lists, and for the number of sentences of one kind.
_MAX_NAMED = 4


def fastest(run: RunData) -> list[str]:
    """Describe the fastest variant, and where along an axis another one takes over."""
    if not (leads := find_leads(run)):
        return []
    if all(result.speedup_low is None for result in run.results):
        return ["A single round gives no interval, so no variant is called the fastest."]
    if len(leads) == 1:
        return [_one_group(run, leads[0]), *_phases(run, leads[0]), *_winners_by_size(run)]
    changes = _changes_of_winner(run, leads)
    if changes and len(_varying_axes(run, leads)) == 1:
        # With one axis, the changes already say who wins where, so the count of wins is left out.
        return [*changes, *_clearest_wins(run, leads)]
    return [_many_groups(run, leads), *changes, *_clearest_wins(run, leads)]


def fastest_in_each(run: RunData) -> list[str]:
    """Return a sentence for each comparison, with its fastest variant, time and speed-up."""
    leads = find_leads(run)
    axes, cases = _varying_axes(run, leads), run.manifest["cases"]
    if not axes:
        return [_one_group(run, lead) for lead in leads]
    return [f"For {case_name(cases[lead.best], axes)}, {_one_group(run, lead)}" for lead in leads]


def _variant(run: RunData, case: int) -> str:
    axis = run.manifest["settings"]["compare"]
    assert axis is not None
    return case_name(run.manifest["cases"][case], [axis])


def _time(run: RunData, case: int) -> str:
    return units.duration(run.results[case].mean_s)


def _gain(run: RunData, win: claims.Win) -> str:
    """Return a text such as "1.31x faster than NumPy", with its confidence interval."""
    row = run.results[win.row]
    assert row.speedup is not None
    value, low, high = row.speedup, row.speedup_low, row.speedup_high
    if win.row == win.loser and low and high:
        # The winner is the baseline, so the row has the loser's speed-up, which is the inverse.
        value, low, high = 1 / value, 1 / high, 1 / low
    return units.speedup(value, low, high, "faster", _variant(run, win.loser))


def _one_group(run: RunData, lead: Lead) -> str:
    best = _variant(run, lead.best)
    time = _time(run, lead.best)
    win = claims.win_of(run, lead)
    if win and not lead.tied and len(lead.beaten) == 1:
        rivals_time = _time(run, win.loser)
        return f"{best} is {_gain(run, win)}. It takes {time} a call, against {rivals_time}."
    text = f"{best} is the fastest, at {time} a call."
    if lead.tied:
        others = units.listed([_variant(run, case) for case in lead.tied], _MAX_NAMED, "or")
        text = f"{best} takes {time} a call, and the measurement can't tell it apart from {others}."
    if win:
        subject = best if lead.tied else "It"
        text += f" {subject} is {_gain(run, win)}, which takes {_time(run, win.loser)}."
    return text


def _phases(run: RunData, lead: Lead) -> list[str]:
    """Describe how each phase has changed, if there are two variants and several phases."""
    # The baseline has no verdict, so this leaves the variants that were compared with it.
    compared = [case for case in (*lead.leaders, *lead.beaten) if run.results[case].verdict]
    if len(compared) != 1 or not (changes := phase_changes(run.results[compared[0]])):
        return []
    return [f"With {_variant(run, compared[0])}, {changes}."]


def _winners_by_size(run: RunData) -> list[str]:
    """Describe which variant is the fastest at each input size, if the winner changes."""
    sizes = times_by_size(run)
    if len({size.winner for size in sizes} - {None}) < 2:
        return []
    parts = []
    for winner, group in itertools.groupby(sizes, lambda size: size.winner):
        first, *rest = (size.name for size in group)
        where = f"from {first} to {rest[-1]}" if rest else f"at {first}"
        if winner is not None:
            parts.append(f"{_variant(run, winner)} wins {where}")
    return [f"The winner changes with the size of the input: {units.listed(parts, _MAX_NAMED)}."]


def _many_groups(run: RunData, leads: list[Lead]) -> str:
    """Say in how many of the comparisons each variant is clearly the fastest.

    For example: "a is the fastest in 3 of the 5 comparisons and b in 2."
    """
    wins = Counter(_variant(run, lead.best) for lead in leads if not lead.tied)
    if not wins:
        return _without_a_winner(run, leads)
    parts: list[str] = []
    for name, count in wins.most_common(_MAX_NAMED):
        share = f"in {units.part(count, len(leads), 'comparison')}"
        parts.append(f"{name} in {count:,}" if parts else f"{name} is the fastest {share}")
    if rest := sum(count for _, count in wins.most_common()[_MAX_NAMED:]):
        parts.append(f"other variants in {rest:,}")
    ties = len(leads) - wins.total()
    if not ties:
        return f"{units.listed(parts)}."
    others = "The other comparison has" if ties == 1 else f"The other {ties:,} have"
    return f"{units.listed(parts)}. {others} no clear winner."


def _without_a_winner(run: RunData, leads: list[Lead]) -> str:
    """Say that the leaders tie everywhere, and how often they still beat the baseline."""
    tie = "No single variant is clearly the fastest"
    gains = [lead for lead in leads if run.results[lead.best].verdict == "faster"]
    if not gains:
        return f"{tie} in any of the {len(leads):,} comparisons."
    baseline = run.results[gains[0].best].baseline
    assert baseline is not None
    share = units.part(len(gains), len(leads), "comparison")
    return f"The best variant is faster than {_variant(run, baseline)} in {share}. {tie}."


def _varying_axes(run: RunData, leads: list[Lead]) -> list[str]:
    """Return the axes whose values differ between the comparisons."""
    cases, compared = run.manifest["cases"], run.manifest["settings"]["compare"]
    axes = [axis for axis in ("benchmark", *run.axes) if axis != compared]
    return [axis for axis in axes if len({cases[lead.best].get(axis) for lead in leads}) > 1]


def _clearest_wins(run: RunData, leads: list[Lead]) -> list[str]:
    """Describe each winner's clearest win, the one whose interval lies furthest from 1."""

    def least_gain(win: claims.Win) -> float:
        """Return the lower end of the interval of the winner's speed-up over the loser."""
        row = run.results[win.row]
        return (row.speedup_low or 0) if win.row == win.winner else 1 / (row.speedup_high or 1)

    wins: dict[str, list[claims.Win]] = defaultdict(list)
    for lead in leads:
        if not lead.tied and (win := claims.win_of(run, lead)):
            wins[_variant(run, lead.best)].append(win)
    sentences = []
    axes = _varying_axes(run, leads)
    most_wins_first = sorted(wins, key=lambda name: -len(wins[name]))
    for name in most_wins_first[:_MAX_NAMED]:
        win = max(wins[name], key=least_gain)
        sentences.append(
            f"With {case_name(run.manifest['cases'][win.winner], axes)}, {name} is "
            f"{_gain(run, win)}: {_time(run, win.winner)} against {_time(run, win.loser)}."
        )
    return sentences


def _changes_of_winner(run: RunData, leads: list[Lead]) -> list[str]:
    """Describe how the winner changes along each numeric axis, with the other axes fixed.

    Settings of the other axes that show the same pattern share a sentence.
    """
    cases, varying = run.manifest["cases"], _varying_axes(run, leads)
    sentences = []
    for axis in varying:
        other_axes = [other for other in varying if other != axis]
        leads_by_setting: dict[str, list[Lead]] = defaultdict(list)
        for lead in leads:
            leads_by_setting[case_name(cases[lead.best], other_axes)].append(lead)
        settings_by_pattern: dict[str, list[str]] = defaultdict(list)
        for setting, leads_on_axis in leads_by_setting.items():
            if stretches := claims.winning_stretches(run, leads_on_axis, axis):
                settings_by_pattern[_who_wins_where(run, stretches, axis)].append(setting)
        most_common_first = sorted(settings_by_pattern.items(), key=lambda item: -len(item[1]))
        for pattern, settings in most_common_first:
            where = ""
            if len(settings) < len(leads_by_setting):
                more = f"; and {len(settings) - 2:,} more" if len(settings) > 2 else ""
                where = f" ({'; '.join(settings[:2])}{more})"
            sentences.append(f"The winner changes with {axis}{where}: {pattern}.")
    if len(sentences) > _MAX_NAMED:
        sentences[_MAX_NAMED:] = ["The winner changes in further places too, as the table shows."]
    return sentences


def _who_wins_where(run: RunData, stretches: list[claims.Stretch], axis: str) -> str:
    """Return a text such as "a wins at n = 8, and b wins from n = 16 to n = 64"."""
    *parts, last = (
        f"{_variant(run, each.cases[0])} wins {_span(each.values, axis)}" for each in stretches
    )
    return f"{', '.join(parts)}, and {last}"


def _span(values: list[float], axis: str) -> str:
    low, high = (case_name({axis: value}, [axis]) for value in (values[0], values[-1]))
    return f"at {low}" if low == high else f"from {low} to {high}"
