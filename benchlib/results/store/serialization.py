"""Converts records to and from JSON, and validates what is read.

The readers raise ValueError, TypeError or KeyError, and the caller adds the file's name.
"""

import json
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError

from benchlib.results.manifest import Manifest
from benchlib.results.records import Ceilings, Pilot, Profiles, Record, Round, Trial
from benchlib.results.store.migration import from_format_1
from benchlib.spec.settings import MAX_THREADS, first_problem

# Any real time or rate lies between these, and logarithms and ratios of them stay finite.
_SMALLEST_NUMBER = 1e-15
_LARGEST_NUMBER = 1e30

_MANIFEST = TypeAdapter(Manifest)
_RECORDS: dict[str, TypeAdapter[Any]] = {
    kind.__name__.lower(): TypeAdapter(kind) for kind in (Pilot, Round, Ceilings, Profiles)
}


def record_to_json(record: Record) -> bytes:
    fields = {"kind": type(record).__name__.lower(), **vars(record)}
    return json.dumps(fields, default=vars, separators=(",", ":")).encode()


def record_from_json(line: bytes, case_count: int, file_format: int) -> Record:
    fields = json.loads(line)
    if file_format == 1:
        fields = from_format_1(fields)
    try:
        record: Record = _RECORDS[fields["kind"]].validate_python(fields)
    except ValidationError as error:
        raise ValueError(first_problem(error)) from None
    if isinstance(record, Ceilings):
        _check_ceilings(record)
        return record
    if isinstance(record, Profiles):
        for profile in record.profiles:
            if not profile.failure:
                _check_range([profile.unprofiled_s, sum(abs(p.own_s) for p in profile.parts)])
        return record
    for outcome in record.trials if isinstance(record, Round) else [record]:
        if not 0 <= outcome.case < case_count:
            raise ValueError(f"the manifest has no case {outcome.case}")
        if isinstance(outcome, Trial) and outcome.status == "ok":
            _check_samples(outcome)
    return record


def check_manifest(content: Any) -> Manifest:
    """Validate a manifest and return it unchanged, including any unknown keys."""
    try:
        _MANIFEST.validate_python(content, strict=True)
    except ValidationError as error:
        raise ValueError(first_problem(error)) from None
    manifest = cast(Manifest, content)
    if not manifest["cases"]:
        raise ValueError("it lists no case")
    for case in manifest["cases"]:
        threads: Any = case.get("threads", manifest["settings"]["threads"])
        if not ("imported_from" in manifest or 1 <= float(threads) <= MAX_THREADS):
            raise ValueError(f"{case} has no thread count")
        if "benchmark" not in case or any(isinstance(v, list | dict) for v in case.values()):
            raise ValueError(f"{case} is not a valid case")
    return manifest


def _check_ceilings(ceilings: Ceilings) -> None:
    _check_range([number for pair in ceilings.bytes_per_s for number in pair])
    _check_range([ceilings.call_s, *ceilings.flops_per_s.values()])
    if ceilings.flops_per_s.keys() != ceilings.kernels.keys():
        raise ValueError("its kernels and their rates do not match")


def _check_samples(trial: Trial) -> None:
    if not all(0 < share <= 1 for share in trial.disturbed.values()):
        raise ValueError("a share of waiting is out of range")
    if trial.loops < 0 or trial.turns != sorted(trial.turns):
        raise ValueError("its calls or its turns are out of order")
    if trial.retaken and set(trial.retaken) >= set(trial.turns):
        raise ValueError("none of its turns counts")
    if trial.inputs and trial.inputs.count < 1:
        raise ValueError("it has no inputs")
    if trial.pace_s is not None:
        _check_range([trial.pace_s])
    for times in (trial.seconds, *trial.phases.values()):
        _check_range(times)
        if len(times) != len(trial.turns) or trial.turns[0] != 0:
            raise ValueError("its samples and their turns do not match")
    if both := trial.both_clocks:
        for times in (both.wall_s, both.device_s, both.host_s):
            _check_range(times)
            if len(times) != len(both.turns):
                raise ValueError("its samples on both clocks and their turns do not match")
    if trial.gpu and trial.gpu.sm_mhz is not None:
        _check_range([trial.gpu.sm_mhz])


def _check_range(numbers: list[float]) -> None:
    # The sum is used in place of the maximum because it also catches NaN.
    if not (numbers and min(numbers) >= _SMALLEST_NUMBER and sum(numbers) <= _LARGEST_NUMBER):
        raise ValueError("a time or a rate is missing or out of range")
