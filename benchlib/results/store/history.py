"""The records of a run in memory."""

from collections import defaultdict
from typing import Literal

from benchlib.results.records import (
    CallProfile,
    Ceilings,
    Pilot,
    Profiles,
    Record,
    Round,
    Status,
    Trial,
)

CaseStatus = Status | Literal["pending"]


class History:
    """Every record so far, indexed by case."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.pilots: dict[int, Pilot] = {}
        self.ceilings: list[Ceilings] = []
        self.all_rounds: list[Round] = []
        self.latest: dict[int, Pilot | Trial] = {}  # each case's last pilot or trial
        self._profiles: dict[int, list[Profiles]] = defaultdict(list)
        self._rounds: dict[int, list[Round]] = defaultdict(list)
        self._good_trials: dict[int, dict[int, Trial]] = defaultdict(dict)

    def add(self, record: Record) -> None:
        self.records.append(record)
        if isinstance(record, Ceilings):
            self.ceilings.append(record)
        elif isinstance(record, Profiles):
            for profile in record.profiles:
                self._profiles[profile.case].append(record)
        elif isinstance(record, Pilot):
            self.pilots[record.case] = self.latest[record.case] = record
        else:
            self.all_rounds.append(record)
            for trial in record.trials:
                self.latest[trial.case] = trial
                self._rounds[trial.case].append(record)
                if trial.status == "ok":
                    self._good_trials[trial.case][record.number] = trial

    def rounds(self, case: int) -> list[Round]:
        """Return the rounds in which the case took part."""
        return self._rounds.get(case, [])

    def profiles(self, case: int) -> list[dict[int, CallProfile]]:
        """Return the rounds of profiling in which the case took part, each as a dict by case."""
        rounds = self._profiles.get(case, [])
        return [{profile.case: profile for profile in stored.profiles} for stored in rounds]

    def good_trials(self, case: int) -> dict[int, Trial]:
        """Return the case's successful trials, by round number."""
        return self._good_trials.get(case, {})

    def status(self, case: int) -> CaseStatus:
        """Return the status of the case's last record, or "pending" if it has no result yet."""
        latest = self.latest.get(case)
        if latest is None or (latest.status == "ok" and not self.good_trials(case)):
            return "pending"
        return latest.status
