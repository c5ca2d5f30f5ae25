"""Says which variant is the fastest, which ones tie with it, and where the winner changes."""

import itertools
from collections import Counter, defaultdict

from benchlib.report import claims, units
from benchlib.report.passes import phase_changes
from benchlib.report.summary import case_name
from benchlib.results.by_size import times_by_size
from benchlib.results.leaders import Lead, find_leads
from benchlib.results.run_data import RunData

_MAX_NAMED = 4  # variants in a list, and sentences on a change of the winner


def fastest(run: RunData) -> list[str]:
    """Describe the fastest variant, and where along an axis another one takes over."""
    if not (leads := find_leads(run)):
        return []
    if all(result.speedup_low is None for result in run.results):
        return ["A single round gives no interval, so no variant is called the fastest."]
    if len(leads) == 1:
        return [_one_group(run, leads[0]), *_phases(run, leads[0]), *_winners_by_size(run)]
    changes = _changes_of_winner(run, leads)
    if changes and len(_varying_axes(run, leads)) == 1:  # the count would only repeat it
        return [*changes, *_largest_wins(run, leads)]
    return [_many_groups(run, leads), *changes, *_largest_wins(run, leads)]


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
    row = run.results[win.row]
    assert row.speedup is not None
    value, low, high = row.speedup, row.speedup_low, row.speedup_high
    if win.row == win.loser and low and high:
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
        text = f"{best} takes {time} a call, and is not clearly faster than {others}."
    if win:
        text += f" It is {_gain(run, win)}, which takes {_time(run, win.loser)}."
    return text


def _phases(run: RunData, lead: Lead) -> list[str]:
    """Describe how each phase has changed, if there are two variants and several phases."""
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
    wins = Counter(_variant(run, lead.best) for lead in leads if not lead.tied)
    if not wins:
        return f"No variant is clearly the fastest in any of the {len(leads):,} comparisons."
    parts: list[str] = []
    for name, count in wins.most_common(_MAX_NAMED):
        share = f"in {units.part(count, len(leads), 'comparison')}"
        parts.append(f"{name} in {count:,}" if parts else f"{name} is the fastest {share}")
    if rest := sum(count for _, count in wins.most_common()[_MAX_NAMED:]):
        parts.append(f"other variants in {rest:,}")
    ties = len(leads) - wins.total()
    if not ties:
        return f"{units.listed(parts)}."
    others = "The other one has" if ties == 1 else f"The other {ties:,} have"
    return f"{units.listed(parts)}. {others} no clear winner."


def _varying_axes(run: RunData, leads: list[Lead]) -> list[str]:
    cases, compared = run.manifest["cases"], run.manifest["settings"]["compare"]
    axes = [axis for axis in ("benchmark", *run.axes) if axis != compared]
    return [axis for axis in axes if len({cases[lead.best].get(axis) for lead in leads}) > 1]


def _largest_wins(run: RunData, leads: list[Lead]) -> list[str]:
    """Describe each winner's clearest win, the one whose interval lies furthest from 1."""

    def least_gain(win: claims.Win) -> float:
        row = run.results[win.row]
        return (row.speedup_low or 0) if win.row == win.winner else 1 / (row.speedup_high or 1)

    wins: dict[str, list[claims.Win]] = defaultdict(list)
    for lead in leads:
        if not lead.tied and (win := claims.win_of(run, lead)):
            wins[_variant(run, lead.best)].append(win)
    sentences = []
    axes = _varying_axes(run, leads)
    for name, own in sorted(wins.items(), key=lambda item: -len(item[1]))[:_MAX_NAMED]:
        win = max(own, key=least_gain)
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
        lines: dict[str, list[Lead]] = defaultdict(list)
        for lead in leads:
            lines[case_name(cases[lead.best], [a for a in varying if a != axis])].append(lead)
        courses: dict[str, list[str]] = defaultdict(list)
        for name, own in lines.items():
            if stretches := claims.course(run, own, axis):
                courses[_course(run, stretches, axis)].append(name)
        for course, names in sorted(courses.items(), key=lambda item: -len(item[1])):
            more = f"; and {len(names) - 2:,} more" if len(names) > 2 else ""
            where = "" if len(names) == len(lines) else f" ({'; '.join(names[:2])}{more})"
            sentences.append(f"The winner changes with {axis}{where}: {course}.")
    if len(sentences) > _MAX_NAMED:
        sentences[_MAX_NAMED:] = ["The winner changes in further places too, as the table shows."]
    return sentences


def _course(run: RunData, stretches: list[claims.Stretch], axis: str) -> str:
    *parts, last = (
        f"{_variant(run, each.cases[0])} wins {_span(each.values, axis)}" for each in stretches
    )
    return f"{', '.join(parts)}, and {last}"


def _span(values: list[float], axis: str) -> str:
    low, high = (case_name({axis: value}, [axis]) for value in (values[0], values[-1]))
    return f"at {low}" if low == high else f"from {low} to {high}"
