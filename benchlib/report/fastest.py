"""Which variant is the fastest, which can't be told from it, and where the winner changes."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from benchlib.report import units
from benchlib.report.summary import case_name
from benchlib.timing.results.leaders import Lead, find_leads
from benchlib.timing.results.run_data import RunData
from benchlib.timing.stats.estimate import Estimate

_MAX_NAMED = 4  # variants in a list, and sentences on a change of the winner


def fastest(run: RunData) -> list[str]:
    """Sentences on the fastest variant, and on where along an axis another one takes over."""
    if not (leads := find_leads(run)):
        return []
    if all(gain.low is None for lead in leads for gain in lead.gains.values()):
        return ["A single round gives no interval, so no variant is called the fastest."]
    if len(leads) == 1:
        return [*_one_group(run, leads[0]), *_phases(run, leads[0])]
    return [
        f"{_many_groups(run, leads)} {_size_of_leads(run, leads)}".strip(),
        *_changes_of_winner(run, leads),
    ]


def _variant(run: RunData, case: int) -> str:
    axis = run.manifest["settings"]["compare"]
    assert axis is not None
    return case_name(run.manifest["cases"][case], [axis])


def _gain(estimate: Estimate) -> str:
    return units.speedup(estimate.value, estimate.low, estimate.high, "faster")


def _one_group(run: RunData, lead: Lead) -> list[str]:
    best, time = _variant(run, lead.best), units.duration(run.results[lead.best].mean_s)
    if not lead.tied:
        second = lead.beaten[0]
        rank = "the next, " * (len(lead.beaten) > 1)
        return [
            f"{best} is {_gain(lead.gains[second])} than {rank}{_variant(run, second)}. It takes "
            f"{time} a call, against {units.duration(run.results[second].mean_s)}."
        ]
    names = units.listed([_variant(run, case) for case in lead.leaders], _MAX_NAMED)
    text = f"{names} can't be told apart, at about {time} a call."
    if lead.beaten:
        text = f"{names} are the fastest, and can't be told apart, at about {time} a call."
        slower = lead.beaten[0]
        text += f" {best} is {_gain(lead.gains[slower])} than the next, {_variant(run, slower)}."
    elif highs := [gain.high for gain in lead.gains.values() if gain.high is not None]:
        text += f" {best} is at most {max(highs):.2f}x faster."
    return [text]


def _phases(run: RunData, lead: Lead) -> list[str]:
    """For two variants with several phases: how each phase has changed."""
    compared = [case for case in (lead.best, *lead.gains) if run.results[case].verdict]
    if len(compared) != 1 or len(phases := run.results[compared[0]].phases) < 2:
        return []
    parts = [
        f"{name} is {units.speedup(p.speedup, p.speedup_low, p.speedup_high, p.verdict)}"
        if p.verdict in ("faster", "slower")
        else f"{name} is not clearly different"
        for name, p in phases.items()
        if p.speedup is not None and p.verdict
    ]
    return [f"With {_variant(run, compared[0])}, {units.listed(parts)}."] if parts else []


def _many_groups(run: RunData, leads: list[Lead]) -> str:
    wins = Counter(_variant(run, lead.best) for lead in leads if not lead.tied)
    ties = Counter(tuple(sorted(_variant(run, c) for c in x.leaders)) for x in leads if x.tied)
    total = len(leads)
    parts: list[str] = []
    for name, count in wins.most_common(_MAX_NAMED):
        share = f"in {units.part(count, total, 'comparison')}"
        parts.append(f"{name} in {count:,}" if parts else f"{name} is clearly the fastest {share}")
    if rest := sum(count for _, count in wins.most_common()[_MAX_NAMED:]):
        parts.append(f"other variants in {rest:,}")
    if not ties:
        return f"{units.listed(parts)}."
    who = units.listed(next(iter(ties)), _MAX_NAMED) if len(ties) == 1 else "the fastest variants"
    if len(ties) == 1 and any(lead.tied and lead.beaten for lead in leads):
        who += " are the fastest, and"
    if not wins:
        return f"In {units.part(total, total, 'comparison')}, {who} can't be told apart."
    others = "the other one" if ties.total() == 1 else f"the other {ties.total():,}"
    return f"{units.listed(parts)}. In {others}, {who} can't be told apart."


def _varying_axes(run: RunData, leads: list[Lead]) -> list[str]:
    cases, compared = run.manifest["cases"], run.manifest["settings"]["compare"]
    axes = [axis for axis in ("benchmark", *run.axes) if axis != compared]
    return [axis for axis in axes if len({cases[lead.best].get(axis) for lead in leads}) > 1]


def _size_of_leads(run: RunData, leads: list[Lead]) -> str:
    """For each winner, where it is furthest ahead of the next variant, and by how much."""
    clear, axes, sentences = [x for x in leads if not x.tied], _varying_axes(run, leads), []
    for name, count in Counter(_variant(run, x.best) for x in clear).most_common(_MAX_NAMED):
        own = (lead for lead in clear if _variant(run, lead.best) == name)
        lead = max(own, key=lambda lead: lead.gains[lead.beaten[0]].low or 0)
        where, second = case_name(run.manifest["cases"][lead.best], axes), lead.beaten[0]
        sentences.append(
            f"{name} {'leads most' if count > 1 else 'wins'} with {where}, where it is "
            f"{_gain(lead.gains[second])} than {_variant(run, second)}."
        )
    return " ".join(sentences)


class _Point(NamedTuple):
    value: float
    leaders: frozenset[str]
    beaten: frozenset[str]


def _changes_of_winner(run: RunData, leads: list[Lead]) -> list[str]:
    """Follows each numeric axis while the others stay fixed. Equal courses share a sentence."""
    cases, varying = run.manifest["cases"], _varying_axes(run, leads)
    sentences = []
    for axis in varying:
        fixed = [other for other in varying if other != axis]
        lines: dict[str, list[_Point]] = defaultdict(list)
        for lead in leads:
            value: Any = cases[lead.best].get(axis)
            if type(value) in (int, float):
                sides = (
                    frozenset(_variant(run, c) for c in x) for x in (lead.leaders, lead.beaten)
                )
                lines[case_name(cases[lead.best], fixed)].append(_Point(value, *sides))
        courses: dict[str, list[str]] = defaultdict(list)
        for name, points in lines.items():
            if course := _course(sorted(points, key=lambda point: point.value)):
                courses[course].append(name)
        for course, names in sorted(courses.items(), key=lambda item: -len(item[1])):
            more = f"; and {len(names) - 2:,} more" * (len(names) > 2)
            where = "" if len(names) == len(lines) else f" ({'; '.join(names[:2])}{more})"
            sentences.append(f"The winner changes with {axis}{where}: {course}.")
    if len(sentences) > _MAX_NAMED:
        sentences[_MAX_NAMED:] = ["The winner changes in further places too, as the table shows."]
    return sentences


def _course(points: list[_Point]) -> str:
    """It names only measured values at which one side has clearly beaten the other."""
    stretches: list[tuple[frozenset[str], list[_Point]]] = []
    for point in points:
        if stretches and (still_leading := stretches[-1][0] & point.leaders):
            stretches[-1] = still_leading, [*stretches[-1][1], point]
        else:
            stretches.append((point.leaders, [point]))
    parts: list[str] = []
    for number, (names, own) in enumerate(stretches if len(stretches) > 1 else ()):
        neighbours = [stretches[n][0] for n in (number - 1, number + 1) if 0 <= n < len(stretches)]
        clear = [p.value for p in own if all(rivals <= p.beaten for rivals in neighbours)]
        if not clear:
            return ""  # a variant has only failed there, or the rounds can't decide
        span = _span(clear)
        who = units.listed(sorted(names), _MAX_NAMED, "or")
        parts.append(f"{who} {span}" if parts else f"{who} wins {span}")
    return ", and ".join([", ".join(parts[:-1]), parts[-1]]) if parts else ""


def _span(values: list[float]) -> str:
    low, high = (f"{v:,}" if isinstance(v, int) else f"{v:g}" for v in (values[0], values[-1]))
    return f"at {low}" if low == high else f"from {low} to {high}"
