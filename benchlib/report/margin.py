"""What the gate within one run has found, in words."""

import math
import typing
from collections import Counter
from dataclasses import dataclass

import pandas as pd

from benchlib.report import explanation, summary, tables, units
from benchlib.results.gate import Judgement, Outcome, judge_run
from benchlib.results.row import FIXED_MEMORY_REMEDY
from benchlib.results.run_data import RunData

_BY_URGENCY: tuple[Outcome, ...] = typing.get_args(Outcome)
_WORDS = {"mismatch": "a mismatch", "within": "within the margin"}
_MAX_LISTED = 30  # so that the text fits into a pull request's comment


@dataclass(frozen=True)
class Gate:
    run: RunData
    margin: float
    judgements: list[Judgement]  # the most urgent first

    @classmethod
    def of(cls, run: RunData, margin: float) -> "Gate":
        def urgency(found: Judgement) -> tuple[int, float]:
            return _BY_URGENCY.index(
                found.outcome
            ), found.speedup.value if found.speedup else math.inf

        judgements = judge_run(run.manifest, run.results, margin)
        return cls(run, margin, sorted(judgements, key=urgency))

    @property
    def has_passed(self) -> bool:
        return {found.outcome for found in self.judgements} == {"within"}

    def headline(self) -> str:
        limit, total = f"{100 * self.margin:g}%", units.counted(len(self.judgements), "comparison")
        if self.run.unfinished:
            return f"{self.run.unfinished} {self._verdict(limit, total)}"
        return self._verdict(limit, total)

    def _verdict(self, limit: str, total: str) -> str:
        if not self.judgements:
            return "Failed: no case is supported, so nothing was judged."
        if self.has_passed:
            return f"Passed: no more than {limit} slower, in {total}."
        (first, count), *rest = Counter(found.outcome for found in self.judgements).items()
        share = units.part(count, len(self.judgements), "comparison")
        parts = [f"{_WORDS.get(outcome, outcome)} in {n:,}" for outcome, n in rest]
        tally = units.listed([f"{_WORDS.get(first, first)} in {share}", *parts])
        return f"Failed at a margin of {limit}: {tally}."

    def objections(self, with_causes: bool = True) -> list[str]:
        """A line for each case that does not pass, with its explanation if there is one."""
        failed = [found for found in self.judgements if found.outcome != "within"]
        why = self._causes() if with_causes else {}
        lines = [
            f"{self._name(found)} {self._words(found)} {why.get(found.case, '')}".strip()
            for found in failed[:_MAX_LISTED]
        ]
        return lines + [f"And {len(failed) - _MAX_LISTED:,} more."] * (len(failed) > _MAX_LISTED)

    def table(self) -> pd.DataFrame:
        """As text."""
        rows = [
            {
                "case": self._name(found),
                "gate": found.outcome,
                "change of time": _change(found) if found.speedup else "",
                "rounds": str(self.run.results[found.case].rounds),
            }
            for found in self.judgements[:_MAX_LISTED]
        ]
        return pd.DataFrame(rows)

    def markdown(self, title: str) -> str:
        """Below the table comes only what it lacks: causes, remedies and warnings."""
        why, notes = self._causes(), []
        for found in self.judgements[:_MAX_LISTED]:
            if found.outcome not in ("within", "slower"):
                notes.append(f"{self._name(found)} {self._words(found)}")
            if found.outcome != "within" and found.case in why:
                notes.append(f"Why, for {self._name(found)}: {why[found.case]}")
        if (rest := len(self.judgements) - _MAX_LISTED) > 0:
            notes.append(f"The report has {rest:,} more.")
        notes += summary.warnings(self.run)[:_MAX_LISTED]
        blocks = [
            f"### {tables.markdown_text(title)}",
            f"**{self.headline()}**",
            tables.as_markdown(self.table()) if self.judgements else "",
            "\n".join(f"- {tables.markdown_text(note)}" for note in units.spell_intervals(notes)),
        ]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def _name(self, found: Judgement) -> str:
        return explanation.comparison_name(self.run, found.case)

    def _causes(self) -> dict[int, str]:
        return {e.case: explanation.sentence(e) for e in self.run.explanations if e.has_difference}

    def _words(self, found: Judgement) -> str:
        if found.outcome == "mismatch":
            return f"gives other outputs: {found.reason}."
        if found.outcome == "newly failing":
            return f"newly fails ({found.reason})."
        if found.speedup is None:
            return f"could not be judged. {found.reason}"
        if found.outcome == "slower":
            return f"is slower: its time changed by {_change(found)}."
        return (
            f"could not be judged: its time changed by {_change(found)}, which may lie on "
            f"either side of the margin. {self._remedy(found.case)}{self._crowding(found.case)}"
        )

    def _remedy(self, case: int) -> str:
        settings = self.run.manifest["settings"]
        if self.run.results[case].has_fixed_luck:
            return FIXED_MEMORY_REMEDY
        if settings.get("margin") is None:
            return f"Pass margin='{100 * self.margin:g}%' for more rounds."
        if self.run.results[case].rounds == settings.get("rounds"):
            return "Raise rounds."
        return "Raise margin_timeout for more rounds."

    def _crowding(self, case: int) -> str:
        """A turn needs a free core for every thread, so fewer threads help more than more time."""
        trials = self.run.history.good_trials(case).values()
        crowded = [t for t in trials if t.is_crowded and (t.active_threads or 1) > 1]
        if len(crowded) <= len(trials) / 2:
            return ""
        return " Its threads had to wait for cores: lower threads, to leave some to other work."


def _change(found: Judgement) -> str:
    """The change of the time, which is the inverse of the speed-up."""
    assert found.speedup is not None
    value, low, high = 1 / found.speedup.value, found.speedup.low, found.speedup.high
    interval = f" [{1 / high - 1:+.1%}, {1 / low - 1:+.1%}]" if low and high else " in one round"
    return f"{value - 1:+.1%}{interval}" + f", to {value:.1f} times as long" * (value >= 2)
