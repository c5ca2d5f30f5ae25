"""When a measurement with `precision` or `margin` has enough rounds."""

from collections.abc import Callable, Mapping

from benchlib.timing.analysis.margin import MarginRule
from benchlib.timing.analysis.precision import PrecisionRule
from benchlib.timing.spec.records import Trial
from benchlib.timing.spec.settings import Settings

_Rule = Callable[[Mapping[int, Trial], Mapping[int, Trial] | None], bool]


def stopping_rule(settings: Settings) -> _Rule | None:
    rules: list[_Rule] = [PrecisionRule(settings.precision)] if settings.precision else []
    if settings.margin is not None:
        rules.append(MarginRule(settings.margin))
    if not rules:
        return None
    return lambda trials, baseline: all(rule(trials, baseline) for rule in rules)
