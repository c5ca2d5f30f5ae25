"""Describes the result of the regression gate that compares the variants within one run."""

import math
import typing
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from benchlib import units
from benchlib.report import explanation, summary, tables
from benchlib.results.gate import PASSING, Judgement, Outcome, judge_run
from benchlib.results.row import FIXED_MEMORY_REMEDY
from benchlib.results.run_data import RunData

_BY_URGENCY: tuple[Outcome, ...] = typing.get_args(Outcome)
_WORDS = {"mismatch": "a mismatch"}
_MAX_LISTED = 30  # so that the text fits into a pull request's comment


@dataclass(frozen=True)
class Gate:
    run: RunData
    margin: float
    judgements: list[Judgement]  # the most urgent first
    names: Sequence[str] | None = None  # of the cases; by default they come from the axes
    timeout_option: str = "margin_timeout"  # how the user sets the time limit

    @classmethod
    def of(cls, run: RunData, margin: float, names: Sequence[str] | None = None) -> "Gate":
        def urgency(found: Judgement) -> tuple[int, float]:
            speedup = found.speedup.value if found.speedup else math.inf
            return _BY_URGENCY.index(found.outcome), speedup

        judgements = judge_run(run.manifest, run.results, margin)
        return cls(run, margin, sorted(judgements, key=urgency), names)

    @property
    def has_passed(self) -> bool:
        return bool(self.judgements) and all(found.outcome in PASSING for found in self.judgements)

    def headline(self) -> str:
        counts = Counter(found.outcome for found in self.judgements)
        one_sided = []
        for outcome in ("new", "removed"):
            if count := counts.pop(outcome, 0):
                verb = "is" if count == 1 else "are"
                one_sided.append(f"{units.counted(count, 'benchmark')} {verb} {outcome}.")
        return " ".join(filter(None, [self.run.unfinished, self._verdict(counts), *one_sided]))

    def _verdict(self, counts: Counter[Outcome]) -> str:
        """Say whether the gate passed. `counts` has the outcomes of the cases on both sides."""
        limit, total = f"{100 * self.margin:g}%", counts.total()
        if not self.judgements:
            return "Failed: no case is supported, so nothing was judged."
        if not counts:
            return "Passed, but the two sides have no benchmark in common."
        if self.has_passed:
            return f"Passed: no more than {limit} slower, in {units.counted(total, 'comparison')}."
        parts: list[str] = []
        for outcome, count in counts.items():
            if outcome not in PASSING:
                how_many = f"{count:,}" if parts else units.part(count, total, "comparison")
                parts.append(f"{_WORDS.get(outcome, outcome)} in {how_many}")
        return f"Failed at a margin of {limit}: {units.listed(parts)}."

    def objections(self, with_causes: bool = True) -> list[str]:
        """Return a line for each case that does not pass, with its explanation if it has one."""
        failed = [found for found in self.judgements if found.outcome not in PASSING]
        why = self._causes() if with_causes else {}
        lines = [
            f"{self._name(found)} {self._objection(found)} {why.get(found.case, '')}".strip()
            for found in failed[:_MAX_LISTED]
        ]
        if len(failed) > _MAX_LISTED:
            lines.append(f"And {len(failed) - _MAX_LISTED:,} more.")
        return lines

    def table(self, limit: int | None = _MAX_LISTED) -> pd.DataFrame:
        """Return a row of text for each case, the most urgent first."""
        rows = []
        results = self.run.results
        for found in self.judgements[:limit]:
            result = results[found.case]
            before = None if result.baseline is None else results[result.baseline].mean_s
            rows.append(
                {
                    "case": self._name(found),
                    "gate": found.outcome,
                    "before": units.duration(before),
                    "after": units.duration(result.mean_s),
                    "change of time": _change(found) if found.speedup else "",
                    "rounds": str(result.rounds or ""),
                }
            )
        return pd.DataFrame(rows)

    def notes(self) -> list[str]:
        """Return the causes and remedies that the table does not show."""
        why = self._causes()
        notes = []
        for found in self.judgements[:_MAX_LISTED]:
            if found.outcome not in (*PASSING, "slower"):
                notes.append(f"{self._name(found)} {self._objection(found)}")
            if found.outcome not in PASSING and found.case in why:
                notes.append(f"Why, for {self._name(found)}: {why[found.case]}")
        return notes

    def markdown(self, title: str, headline: str = "", notes: Sequence[str] | None = None) -> str:
        if notes is None:
            notes = [*self.notes(), *summary.warnings(self.run)[:_MAX_LISTED]]
        rest = len(self.judgements) - _MAX_LISTED
        blocks = [
            f"### {tables.markdown_text(title)}",
            f"**{tables.markdown_text(headline or self.headline())}**",
            tables.as_markdown(self.table()) if self.judgements else "",
            f"The table leaves out the {rest:,} least urgent cases." if rest > 0 else "",
            "\n".join(f"- {tables.markdown_text(note)}" for note in notes),
        ]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def _name(self, found: Judgement) -> str:
        if self.names is not None:
            return self.names[found.case]
        return explanation.comparison_name(self.run, found.case)

    def _causes(self) -> dict[int, str]:
        return {e.case: explanation.sentence(e) for e in self.run.explanations if e.has_difference}

    def _objection(self, found: Judgement) -> str:
        """Say why a case does not pass, in words that follow its name."""
        if found.outcome == "mismatch":
            return f"gives other outputs: {found.reason.rstrip('.')}."
        if found.outcome == "newly failing":
            return f"newly fails ({found.reason})."
        if found.speedup is None:
            return f"could not be judged. {found.reason}"
        if found.outcome == "slower":
            return f"is slower: its time changed by {_change(found)}."
        remedy = self._remedy(found.case) + self._thread_advice(found.case)
        return (
            f"could not be judged: its time changed by {_change(found)}, which may lie on "
            f"either side of the margin. {remedy}"
        )

    def _remedy(self, case: int) -> str:
        settings = self.run.manifest["settings"]
        if self.run.results[case].has_fixed_luck:
            return FIXED_MEMORY_REMEDY
        if settings.get("margin") is None:
            return f"Pass margin='{100 * self.margin:g}%' for more rounds."
        if self.run.results[case].rounds == settings.get("rounds"):
            return "Raise rounds."
        return f"Raise {self.timeout_option} for more rounds."

    def _thread_advice(self, case: int) -> str:
        """Return advice to use fewer threads, if they had to wait for cores in most rounds.

        A turn needs a free core for every thread, so fewer threads help more than a longer run.
        """
        trials = self.run.history.good_trials(case).values()
        crowded = [t for t in trials if t.is_crowded and (t.active_threads or 1) > 1]
        if len(crowded) <= len(trials) / 2:
            return ""
        return " Its threads had to wait for cores: lower threads, to leave some to other work."


def _change(found: Judgement) -> str:
    """Format the relative change of the time, which is the inverse of the speed-up."""
    assert found.speedup is not None
    ratio, low, high = 1 / found.speedup.value, found.speedup.low, found.speedup.high
    text = f"{ratio - 1:+.1%} in one round"
    if low and high:
        ends = f"{1 / high - 1:+.1%}", f"{1 / low - 1:+.1%}"
        text = f"{ratio - 1:+.1%} {units.interval(*ends)}"
    return f"{text}, so it takes {ratio:.1f} times as long" if ratio >= 2 else text
