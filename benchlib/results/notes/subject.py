"""The input to the rules that create notes."""

from collections.abc import Mapping
from dataclasses import dataclass

from benchlib.results.manifest import Manifest, StoredSettings
from benchlib.results.records import Pilot
from benchlib.results.row import CaseResult
from benchlib.results.stats.costs import Trials
from benchlib.results.store.history import History


@dataclass(frozen=True)
class Subject:
    """One case, with its records and the other variants of its group."""

    case: int
    group: Mapping[int, CaseResult]
    manifest: Manifest
    history: History

    @property
    def result(self) -> CaseResult:
        return self.group[self.case]

    @property
    def pilot(self) -> Pilot:
        return self.history.pilots[self.case]

    @property
    def trials(self) -> Trials:
        return self.history.good_trials(self.case)

    @property
    def settings(self) -> StoredSettings:
        return self.manifest["settings"]

    @property
    def variants(self) -> list["Subject"]:
        """All variants of the group that have a pilot, including this one."""
        return [self._other(case) for case in self.group if case in self.history.pilots]

    @property
    def baseline(self) -> "Subject | None":
        """This case's baseline, or None if it has no baseline or the baseline has no time."""
        case = self.result.baseline
        return None if case is None or self.group[case].status != "ok" else self._other(case)

    def _other(self, case: int) -> "Subject":
        return Subject(case, self.group, self.manifest, self.history)
