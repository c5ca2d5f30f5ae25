"""The model notebook's profile, as tables and sentences."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

import benchlib
from benchlib.notebook.sections import NothingMeasured, results
from benchlib.own_model.profile import BREAKDOWN, OUTSIDE, TRACE
from benchlib.report import units
from benchlib.spec.paths import expanded

_FAITHFUL = 0.15


def beside(settings: Mapping[str, Any], name: str, **changes: Any) -> dict[str, Any]:
    """Settings for a further run, in a folder inside the main one's."""
    kept = {key: value for key, value in settings.items() if key != "only"}
    return kept | {"out": expanded(settings["out"]).absolute() / name} | changes


@dataclass(frozen=True)
class Profile:
    """Both tables are in falling order of `own_s`. With a `failure`, they are empty."""

    modules: pd.DataFrame
    operators: pd.DataFrame
    unprofiled_s: float = 0.0
    failure: str = ""

    def sentences(self, case: str) -> list[str]:
        if self.failure:
            return [f"There is no profile of {case}. {self.failure}"]
        layers = self.modules[self.modules["module"] != OUTSIDE]
        kinds = layers.groupby("type")["share"].sum()
        parts = [f"{kind} modules take {units.share(s)}" for kind, s in kinds.nlargest(1).items()]
        for rows, what in ((layers, "module"), (self.operators, "operator")):
            for top in rows.head(1).to_dict("records"):
                parts.append(f"the dearest {what} is {top[what]}, at {units.share(top['share'])}")
        return [f"In {case}, {'; '.join(parts)}."]

    def fidelity(self) -> str:
        """How far the parts are from the whole, and where the trace is."""
        if self.failure:
            return ""
        ratio = self.modules["own_s"].sum() / self.unprofiled_s
        doubt = " So the shares are rough: profiling slows small operators most."
        return (
            f"The modules' times add up to {ratio:.0%} of an unprofiled call "
            f"({units.duration(self.unprofiled_s)}).{doubt * bool(abs(ratio - 1) > _FAITHFUL)} "
            f"Perfetto opens profile/{TRACE}, in the run's folder."
        )


def take_profile(setup: Callable[[Path], Any], settings: Mapping[str, Any]) -> Profile:
    """`setup` gets the folder to write to, and returns an `own_model.profiled` workload."""
    options = beside(settings, "profile", rounds=1, seconds=0.1)
    run = benchlib.measure(setup, [{"folder": options["out"]}], **options)
    try:
        results(run)
    except NothingMeasured:
        return Profile(pd.DataFrame(), pd.DataFrame(), failure=run.table()["reason"][0])
    content = json.loads((options["out"] / BREAKDOWN).read_bytes())
    modules = pd.DataFrame(content["modules"])
    operators = pd.DataFrame(content["operators"], columns=["operator", "calls", "own_s"])
    for table in (modules, operators):
        table["share"] = table["own_s"] / modules["own_s"].sum()
    return Profile(modules, operators, content["unprofiled_s"])
