"""Records in a pilot what its `Workload` declares: the details and the amounts of work."""

import math
from collections.abc import Mapping
from typing import Any

from benchlib.errors import MissingFigure
from benchlib.results.records import Pilot
from benchlib.spec.cases import RESERVED_COLUMNS, label
from benchlib.spec.failures import describe_failure
from benchlib.spec.workload import AMOUNTS, Workload


def record_declared_work(pilot: Pilot, workload: Workload) -> None:
    if workload.details:
        pilot.details = storable(workload.details())
    pilot.work.dtype, pilot.work.item_name = workload.dtype, workload.item_name
    for name in AMOUNTS:
        declared = getattr(workload, name)
        try:
            amount = declared() if callable(declared) else declared
        except MissingFigure as missing:
            pilot.work.uncountable[name] = str(missing)
        except Exception as error:  # the case is still timed if a count fails
            pilot.work.count_errors[name] = describe_failure(error)["reason"]
        else:
            setattr(pilot.work, name, None if amount is None else float(amount))


def finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def storable(details: Mapping[str, Any]) -> dict[str, Any]:
    """Return the details as values that can be stored. Raise ValueError for a reserved name."""
    if taken := RESERVED_COLUMNS & details.keys():
        raise ValueError(
            f"Workload: a detail can't be named {min(taken)!r}, because benchlib has a column of "
            "that name. Choose another name."
        )
    return {
        str(name): finite_or_none(value) if isinstance(value, float) else label(value)
        for name, value in details.items()
    }
