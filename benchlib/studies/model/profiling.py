"""Profiles the model over several rounds, and turns the result into tables and sentences."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from benchlib import api, units
from benchlib.files import subrun_settings
from benchlib.results.explanation import mean_parts
from benchlib.results.records import OUTSIDE_OPERATORS, CallProfile
from benchlib.studies.model.trace import TRACE_FILE

OUTSIDE = "(loss, update and the rest)"
IDLE = "(launching, and an idle GPU)"

# If the modules' times differ from a plain call by a larger share, the report calls them rough.
_MAX_DISTORTION = 0.15

_LEADER_WORDS = {
    "module": "the slowest single module is",
    "operator": "the most time-consuming operator is",
}


@dataclass(frozen=True)
class Profile:
    """The time by module and by operator, the largest first. After a failure, both are empty."""

    modules: pd.DataFrame
    operators: pd.DataFrame
    unprofiled_s: float = 0.0
    failure: str = ""
    # For "module" and "operator": the one that took the longest in every round, if one did.
    leaders: Mapping[str, str] = field(default_factory=dict)

    def module_types(self) -> pd.DataFrame:
        if self.failure:
            return self.modules
        layers = self.modules[~self.modules["module"].isin([OUTSIDE, IDLE])]
        totals = layers.groupby("type", as_index=False)[["own_s", "share"]].sum()
        return totals.sort_values("own_s", ascending=False)

    def sentences(self, case: str) -> list[str]:
        if self.failure:
            return [f"There is no profile of {case}. {self.failure}"]
        parts = [
            f"all {top['type']} modules together take {units.share(top['share'])} of the time"
            for top in self.module_types()[:1].to_dict("records")
        ]
        for rows, what in ((self.modules, "module"), (self.operators, "operator")):
            for top in rows[rows[what] == self.leaders.get(what)].to_dict("records"):
                name = f"{top[what]} ({top['type']})" if what == "module" else top[what]
                parts.append(f"{_LEADER_WORDS[what]} {name}, at {units.share(top['share'])}")
        for share in self._idle_rows()["share"]:
            parts.append(
                f"the GPU is idle for {units.share(share)} of the time, waiting for kernel launches"
            )
        first, *rest = parts or ["the profiler recorded no operator"]
        capitalized = [f"{part[0].upper()}{part[1:]}." for part in rest]
        return [" ".join([f"In {case}, {first}.", *capitalized])]

    def fidelity(self) -> str:
        """Describe how well the modules' times add up to a whole call, and where the trace is."""
        if self.failure:
            return ""
        ratio = self.modules["own_s"].sum() / self.unprofiled_s
        trace = f"To see a timeline, open profile/{TRACE_FILE} from the run's folder in Perfetto."
        if not (idle := self._idle_rows()).empty:
            idle_s = idle["own_s"].sum()
            return (
                f"The modules' kernels take {ratio - idle_s / self.unprofiled_s:.0%} of an "
                f"unprofiled call ({units.duration(self.unprofiled_s)}). For the rest of the "
                f"time, the GPU waits for the CPU to launch them. {trace}"
            )
        doubt = ""
        if abs(ratio - 1) > _MAX_DISTORTION:
            doubt = (
                " The shares are only approximate, because profiling slows small operators most."
            )
        return (
            f"The modules' times add up to {ratio:.0%} of an unprofiled call "
            f"({units.duration(self.unprofiled_s)}).{doubt} {trace}"
        )

    def _idle_rows(self) -> pd.DataFrame:
        """Return the row for the GPU's idle time. On a CPU, the result is empty."""
        return self.modules[self.modules["module"] == IDLE]


def take_profile(setup: Callable[[Path], Any], settings: Mapping[str, Any]) -> Profile:
    """Profile the model in a separate run.

    `setup` takes the folder to write to, and returns a workload from `trace.profiled`.
    """
    options = subrun_settings(
        settings, "profile", rounds=1, seconds=0.1, clock="wall", explain=True
    )
    run = api.measure({"profile": functools.partial(setup, options["out"])}, **options)
    if (result := run.results[0]).status != "ok":
        return Profile(pd.DataFrame(), pd.DataFrame(), failure=result.reason)
    rounds = [each[0] for each in run.history.profiles(0)]
    if not (profiles := [profile for profile in rounds if not profile.failure]):
        return Profile(pd.DataFrame(), pd.DataFrame(), failure=rounds[0].failure)
    parts = pd.DataFrame(map(vars, mean_parts(profiles))).rename(columns={"module_type": "type"})
    parts["module"] = parts["module"].replace("", OUTSIDE)
    if options.get("device", "cpu").startswith("cuda"):
        parts.loc[parts["operator"] == OUTSIDE_OPERATORS, "module"] = IDLE

    def totals(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        table = rows.groupby(keys, as_index=False)[["calls", "own_s"]].sum().round({"calls": 1})
        table["share"] = table["own_s"] / parts["own_s"].sum()
        return table[table["own_s"] > 0].sort_values("own_s", ascending=False, ignore_index=True)

    modules = totals(parts, ["module", "type"])
    modules["calls"] = [profiles[0].module_calls.get(name, 0) for name in modules["module"]]
    operators = totals(parts, ["operator"])
    unprofiled_s = fmean(profile.unprofiled_s for profile in profiles)
    return Profile(modules, operators, unprofiled_s, leaders=_leaders(profiles))


def _leaders(profiles: list[CallProfile]) -> dict[str, str]:
    """Return the value of `Profile.leaders`, given one profile for each round."""
    rounds = [pd.DataFrame(map(vars, mean_parts([profile]))) for profile in profiles]
    leaders = {}
    for what, outside in (("module", ""), ("operator", OUTSIDE_OPERATORS)):
        totals = [rows[rows[what] != outside].groupby(what)["own_s"].sum() for rows in rounds]
        names = {each.idxmax() for each in totals if len(each)}
        if len(names) == 1:
            leaders[what] = names.pop()
    return leaders
