"""Whether what was read from a run's files is what benchlib writes there."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from benchlib.spec.records import FAILURES, Ceilings, Pilot, Record, Round, Trial

_LEAST, _MOST = 1e-15, 1e30  # of any time or rate
_KINDS: dict[str, TypeAdapter[Any]] = {
    kind.__name__.lower(): TypeAdapter(kind) for kind in (Pilot, Round, Ceilings)
}


class _Settings(BaseModel, strict=True):
    compare: str | None
    threads: int | None
    check: bool
    precision: float | None = None


class _Manifest(BaseModel, strict=True):
    created: str
    git_commit: str | None
    settings: _Settings
    environment: dict[str, dict[str, Any]]
    environments: dict[str, dict[str, dict[str, Any]]] = {}
    warnings: list[str]
    fingerprints: dict[str, str]
    cases: Annotated[list[Annotated[dict[str, Any], Field(min_length=1)]], Field(min_length=1)]


def _cause(error: ValidationError) -> ValueError:
    first = error.errors()[0]
    return ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}")


def check_manifest(manifest: Any) -> None:
    """Raises ValueError or TypeError."""
    try:
        _Manifest.model_validate(manifest)
    except ValidationError as error:
        raise _cause(error) from None
    for case in manifest["cases"]:
        threads = case.get("threads", manifest["settings"]["threads"])
        if not ("imported_from" in manifest or 1 <= float(threads) <= 1024):
            raise ValueError(f"{case} has no thread count")
        if "benchmark" not in case or any(isinstance(v, list | dict) for v in case.values()):
            raise ValueError(f"{case} is no case")


def as_record(fields: Any, cases: int) -> Record:
    """Raises ValueError, TypeError or KeyError."""
    try:
        record: Record = _KINDS[fields["kind"]].validate_python(fields)
    except ValidationError as error:
        raise _cause(error) from None
    if isinstance(record, Ceilings):
        pairs = [number for pair in record.bytes_per_s for number in pair]
        _check_positive(pairs, [record.call_s, *record.flops_per_s.values()])
        if record.flops_per_s.keys() != record.kernels.keys():
            raise ValueError("its kernels and their rates do not match")
        return record
    for outcome in record.trials if isinstance(record, Round) else [record]:
        if not 0 <= outcome.case < cases:
            raise ValueError(f"the manifest has no case {outcome.case}")
        if outcome.status not in ("ok", "unsupported", *FAILURES):
            raise ValueError(f"{outcome.status!r} is no status")
        if isinstance(outcome, Trial) and outcome.status == "ok":
            _check_samples(outcome)
    if isinstance(record, Round) and record.copy_s is not None:
        _check_positive([record.copy_s])
    return record


def _check_samples(trial: Trial) -> None:
    series = [trial.seconds, *trial.phases.values()]
    _check_positive(*series, [1 if trial.pace_s is None else trial.pace_s])
    if any(len(times) != len(trial.turns) for times in series) or trial.turns[0] != 0:
        raise ValueError("its samples and their turns do not match")


def _check_positive(*series: list[float]) -> None:
    for numbers in series:
        if not (numbers and min(numbers) >= _LEAST and sum(numbers) <= _MOST):
            raise ValueError("a time or a rate is missing or out of range")
